"""From a model's `speculative` and `grammar_drafts` settings to vLLM's argument."""

from typing import Any

from guiderail.deployments.engine.config_error import EngineConfigError
from guiderail.deployments.engine.speculation.registry import Registered, Registry
from guiderail.deployments.settings import Device, EngineSettings

# vLLM's rejection sampler asserts this, in the middle of a step.
_MOST_DRAFTS = 128
_GRAMMAR_DRAFTS_ALONE = {
    "method": "custom_class",
    "model": "guiderail.deployments.engine.core.grammar_drafts.NoProposer",
    "num_speculative_tokens": 8,
}


def chosen_algorithm(settings: EngineSettings) -> Registered | None:
    if settings.speculative is None:
        return None
    method = settings.speculative.get("method")
    if not isinstance(method, str):
        raise EngineConfigError(("speculative", "method"), "is required, such as mtp or ngram")
    return Registry().find(method)


def speculative_config(settings: EngineSettings, device: Device) -> dict[str, Any] | None:
    if settings.speculative is None and not settings.grammar_drafts:
        return None
    if settings.engine.get("logits_processors"):
        message = "vLLM runs no custom logits processor on a model that speculates"
        raise EngineConfigError(("engine", "logits_processors"), message)
    if settings.grammar_drafts:
        _check_grammar_drafts(settings)
    algorithm = chosen_algorithm(settings)
    if algorithm is None:
        return dict(_GRAMMAR_DRAFTS_ALONE)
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


def _check_grammar_drafts(settings: EngineSettings) -> None:
    if settings.engine.get("async_scheduling"):
        message = "grammar_drafts needs each step's tokens before it schedules the next"
        raise EngineConfigError(("engine", "async_scheduling"), message)
    if settings.pipeline_parallel > 1:
        raise EngineConfigError(("grammar_drafts",), "does not work with pipeline_parallel")


def _check_combination(
    algorithm: Registered, name: str, settings: EngineSettings, device: Device
) -> None:
    key = ("speculative", "method")
    if settings.grammar_drafts and not algorithm.supports_grammar_drafts():
        message = f"needs vLLM's V1 model runner, which does not run {name}"
        raise EngineConfigError(("grammar_drafts",), message)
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
