"""Settings that a checkpoint's own `config.json` rules out."""

import json
from pathlib import Path
from typing import Any

from guiderail.deployments.engine.config_error import EngineConfigError
from guiderail.deployments.engine.speculation.selection import chosen_algorithm
from guiderail.deployments.settings import EngineSettings

# The names under which vLLM looks for their number.
_EXPERTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")


def check_against_checkpoint(settings: EngineSettings) -> None:
    """Looks only at what is on this machine. vLLM makes the same checks when it starts."""
    if (config := _config_in_force(settings)) is None:
        return
    heads, layers = config.get("num_attention_heads"), config.get("num_hidden_layers")
    if isinstance(heads, int) and heads % settings.tensor_parallel:
        message = f"must divide the model's {heads} attention heads"
        raise EngineConfigError(("tensor_parallel",), message)
    if isinstance(layers, int) and layers < settings.pipeline_parallel:
        raise EngineConfigError(("pipeline_parallel",), f"is above the model's {layers} layers")
    if settings.expert_parallel and not _has(config, "experts"):
        raise EngineConfigError(("expert_parallel",), "the model has no experts")
    algorithm = chosen_algorithm(settings)
    in_checkpoint = algorithm and algorithm.is_mtp() and "model" not in (settings.speculative or {})
    if in_checkpoint and not _has(config, "nextn", "mtp"):
        raise EngineConfigError(("speculative", "method"), "the checkpoint has no MTP layer")


def is_known_to_have_experts(settings: EngineSettings) -> bool:
    return any(map((_config_in_force(settings) or {}).get, _EXPERTS))


def _config_in_force(settings: EngineSettings) -> dict[str, Any] | None:
    is_overridden = settings.engine.keys() & {"hf_overrides", "hf_config_path"}
    return None if is_overridden else local_config(settings)


def _has(config: dict[str, Any], *words: str) -> bool:
    """Each architecture has its own name for a count, such as `n_routed_experts`."""
    return any(value and word in name for name, value in config.items() for word in words)


def local_config(settings: EngineSettings) -> dict[str, Any] | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = Path(settings.source, "config.json").expanduser()
        if not path.parent.is_dir():
            cached = try_to_load_from_cache(settings.source, path.name, revision=settings.revision)
            path = Path(str(cached))
        config = json.loads(path.read_bytes())
        return {**config, **(config.get("text_config") or {})}
    except (OSError, ValueError, TypeError):
        return None
