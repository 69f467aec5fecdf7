"""The built-in algorithms, and the questions that every algorithm answers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from guiderail.deployments.engine.config_error import EngineConfigError
from guiderail.deployments.engine.vllm_fields import checked_values, speculative_fields


class Algorithm:
    """Default answers that suit a proposer class run by vLLM's `custom_class` method.

    A subclass adds `speculative_config(options)`. That takes the keys of `speculative:` other
    than `method`, returns vLLM's argument of the same name, and raises ValueError to refuse them.
    """

    def is_mtp(self) -> bool:
        """Whether it drafts with a layer of the served checkpoint."""
        return False

    def is_dspark(self) -> bool:
        return False

    def is_eagle(self) -> bool:
        return False

    def is_draft_model(self) -> bool:
        return False

    def is_ngram(self) -> bool:
        return False

    def supports_cpu(self) -> bool:
        return True

    def supports_pipeline_parallel(self) -> bool:
        return False

    def supports_async_scheduling(self) -> bool:
        return False

    def supports_grammar_drafts(self) -> bool:
        """Whether forced tokens may take the place of its drafts."""
        return True


class BuiltIn(Algorithm):
    """An algorithm that vLLM has under the same name, with vLLM's own options."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    default_tokens: ClassVar[int | None] = None
    """None leaves the number of drafts to the draft checkpoint."""
    can_stop_early: ClassVar[bool] = True
    """Whether it can make fewer drafts than a step has room for."""
    is_reserved: ClassVar[bool] = True
    """False for a name that plugins were free to take, and so still are."""

    def speculative_config(self, options: Mapping[str, Any]) -> dict[str, Any]:
        config = checked_values(options, speculative_fields(), "speculative")
        if self.default_tokens is not None:
            config.setdefault("num_speculative_tokens", self.default_tokens)
        if not (self.is_mtp() or self.is_ngram() or config.get("model")):
            message = f"{self.name} needs a draft checkpoint: a hub name or a folder"
            raise EngineConfigError(("speculative", "model"), message)
        return config | {"method": self.name}

    def supports_async_scheduling(self) -> bool:
        return True


def _yes(self: Algorithm) -> bool:
    return True


def _no(self: Algorithm) -> bool:
    return False


class Mtp(BuiltIn):
    name = "mtp"
    aliases = ("nextn",)
    default_tokens = 1
    is_mtp = _yes
    supports_pipeline_parallel = _yes


class DSpark(BuiltIn):
    name = "dspark"
    can_stop_early = False
    is_dspark = _yes
    supports_cpu = _no
    supports_pipeline_parallel = _yes


class DFlash(BuiltIn):
    name = "dflash"
    is_reserved = False
    can_stop_early = False
    supports_cpu = _no


class Eagle(BuiltIn):
    name = "eagle"
    default_tokens = 3
    is_eagle = _yes
    supports_pipeline_parallel = _yes


class Eagle3(Eagle):
    name = "eagle3"


class DraftModel(BuiltIn):
    name = "draft_model"
    aliases = ("standalone",)
    default_tokens = 3
    is_draft_model = _yes


class Ngram(BuiltIn):
    name = "ngram"
    aliases: ClassVar[tuple[str, ...]] = ("prompt_lookup",)
    default_tokens = 4
    is_ngram = _yes
    supports_async_scheduling = _no

    def speculative_config(self, options: Mapping[str, Any]) -> dict[str, Any]:
        config = super().speculative_config(options)
        shortest, longest = config.get("prompt_lookup_min"), config.get("prompt_lookup_max")
        if shortest and longest and shortest > longest:
            message = f"is above prompt_lookup_max ({longest})"
            raise EngineConfigError(("speculative", "prompt_lookup_min"), message)
        return config


class NgramGpu(Ngram):
    name = "ngram_gpu"
    is_reserved = False
    aliases = ()
    supports_async_scheduling = _yes


BUILT_INS: tuple[type[BuiltIn], ...] = (
    Mtp,
    DSpark,
    DFlash,
    Eagle,
    Eagle3,
    DraftModel,
    Ngram,
    NgramGpu,
)
