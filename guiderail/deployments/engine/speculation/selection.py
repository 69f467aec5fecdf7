"""From a model's `speculative` and `grammar_drafts` settings to vLLM's argument."""

from typing import Any, NamedTuple

from guiderail.deployments.engine.config_error import EngineConfigError
from guiderail.deployments.engine.speculation.algorithms import BuiltIn, NgramGpu
from guiderail.deployments.engine.speculation.registry import Registered, Registry
from guiderail.deployments.engine.vllm_version import has_v1_runner, prefers_v2_runner
from guiderail.deployments.settings import Device, EngineSettings

# vLLM's rejection sampler asserts this, in the middle of a step.
_MOST_DRAFTS = 128
_GRAMMAR_DRAFTS = 8
_ANY_BATCH = 1 << 20
# vLLM checks drafts only where some drafter is configured. Our worker never calls this one.
_NO_DRAFTER_ON_V2 = {"method": "ngram_gpu"}
_NO_DRAFTER_ON_V1 = {
    "method": "custom_class",
    "model": "guiderail.deployments.engine.core.grammar_drafts.NoProposer",
    "num_speculative_tokens": _GRAMMAR_DRAFTS,
}


class Speculation(NamedTuple):
    config: dict[str, Any] | None
    """vLLM's `speculative_config`."""
    own_drafts: int | None = None
    """What the drafter makes in a step, where grammar drafts have more room than that."""
    is_synchronous: bool = False


def chosen_algorithm(settings: EngineSettings) -> Registered | None:
    if settings.speculative is None:
        return None
    method = settings.speculative.get("method")
    if not isinstance(method, str):
        raise EngineConfigError(("speculative", "method"), "is required, such as mtp or ngram")
    return Registry().find(method)


def speculation(settings: EngineSettings, device: Device, *, on_v1: bool = False) -> Speculation:
    """`on_v1` says that vLLM is known to take its V1 runner."""
    algorithm = chosen_algorithm(settings)
    config = _config_of(algorithm, settings, device) if algorithm else None
    if config and config.get("method") == "custom_class":
        if not has_v1_runner():
            message = "this plugin's custom_class needs vLLM 0.32: install the extra `gpu`"
            raise EngineConfigError(("speculative", "method"), message)
        on_v1 = True
    on_v1 = on_v1 or not prefers_v2_runner(settings, device)
    if on_v1 and device == "cpu" and isinstance(algorithm, NgramGpu):
        raise EngineConfigError(("speculative", "method"), "ngram_gpu needs a GPU")
    if on_v1 and (config or settings.grammar_drafts) and settings.engine.get("logits_processors"):
        message = "vLLM's V1 model runner runs no custom logits processor beside speculation"
        raise EngineConfigError(("engine", "logits_processors"), message)
    if not settings.grammar_drafts:
        return Speculation(config)
    if settings.pipeline_parallel > 1:
        raise EngineConfigError(("grammar_drafts",), "does not work with pipeline_parallel")
    if on_v1:
        if settings.engine.get("async_scheduling"):
            message = "on vLLM's V1 model runner, grammar_drafts needs each step's tokens first"
            raise EngineConfigError(("engine", "async_scheduling"), message)
        return Speculation(config or dict(_NO_DRAFTER_ON_V1), is_synchronous=True)
    if config is None:
        return _with_room_for_grammar_drafts(_NO_DRAFTER_ON_V2, 0)
    if isinstance(algorithm, BuiltIn) and algorithm.can_stop_early:
        return _with_room_for_grammar_drafts(config, config["num_speculative_tokens"])
    return Speculation(config)


def _with_room_for_grammar_drafts(config: dict[str, Any], own: int) -> Speculation:
    if own >= _GRAMMAR_DRAFTS:
        return Speculation(config)
    # vLLM captures its CUDA graphs for the widths in this schedule, and most steps have this one.
    usual = {"num_speculative_tokens_per_batch_size": [(1, _ANY_BATCH, own)]}
    return Speculation(usual | config | {"num_speculative_tokens": _GRAMMAR_DRAFTS}, own)


def _config_of(algorithm: Registered, settings: EngineSettings, device: Device) -> dict[str, Any]:
    options = dict(settings.speculative or {})
    _check_combination(algorithm, options.pop("method"), settings, device)
    try:
        config = algorithm.speculative_config(options)
    except EngineConfigError:
        raise
    except ValueError as error:
        raise EngineConfigError(("speculative",), str(error)) from error
    _check_values(config, settings)
    return config


def _check_combination(
    algorithm: Registered, name: str, settings: EngineSettings, device: Device
) -> None:
    key = ("speculative", "method")
    if settings.grammar_drafts and not algorithm.supports_grammar_drafts():
        raise EngineConfigError(("grammar_drafts",), f"does not work with {name}")
    if device == "cpu" and not algorithm.supports_cpu():
        raise EngineConfigError(key, f"{name} needs a GPU")
    if settings.pipeline_parallel > 1 and not algorithm.supports_pipeline_parallel():
        raise EngineConfigError(key, f"{name} does not work with pipeline_parallel")
    if settings.pipeline_parallel > 1 and device == "cpu":
        raise EngineConfigError(key, "speculation with pipeline_parallel needs a GPU")
    if settings.engine.get("async_scheduling") and not algorithm.supports_async_scheduling():
        message = f"vLLM cannot schedule asynchronously with {name}"
        raise EngineConfigError(("engine", "async_scheduling"), message)


def _check_values(config: dict[str, Any], settings: EngineSettings) -> None:
    def refuse(name: str, message: str) -> EngineConfigError:
        return EngineConfigError(("speculative", name), message)

    drafts = config.get("num_speculative_tokens", 1)
    if not isinstance(drafts, int) or not 1 <= drafts <= _MOST_DRAFTS:
        raise refuse("num_speculative_tokens", f"must be from 1 to {_MOST_DRAFTS}")
    if "tensor_parallel_size" in config:
        raise refuse("tensor_parallel_size", "is called draft_tensor_parallel_size here")
    draft_workers = config.get("draft_tensor_parallel_size") or settings.tensor_parallel
    if draft_workers not in (1, settings.tensor_parallel):
        raise refuse("draft_tensor_parallel_size", "must be 1 or equal to tensor_parallel")
    if draft_workers != settings.tensor_parallel and config.get("method") == "draft_model":
        raise refuse("draft_tensor_parallel_size", "must equal tensor_parallel for a draft model")
    if settings.grammar_drafts and config.get("draft_sample_method", "greedy") != "greedy":
        message = "must be greedy with grammar_drafts: a forced token has no draft probability"
        raise refuse("draft_sample_method", message)
