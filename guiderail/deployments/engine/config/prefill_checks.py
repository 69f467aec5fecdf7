"""What vLLM cannot do between a prefiller and a decoder.

It finds most of these only at the first transfer, and then recomputes every prompt in silence.
"""

import re

from guiderail.deployments.engine.config.checkpoint_checks import local_config
from guiderail.deployments.engine.config.kv_tiers import check_connector
from guiderail.deployments.engine.config.prefill import pools_of
from guiderail.deployments.engine.config.vllm_arguments import check_engine_settings
from guiderail.deployments.engine.config_error import EngineConfigError
from guiderail.deployments.settings import Device, ModelSettings

_SAME_IN_BOTH_POOLS = re.compile(
    r"(.*_)?dtype.*|.*block_size|(code_)?revision|hf_.*|quantization.*|model_impl"
    r"|attention_backend|mamba_cache_mode|disable_sliding_window|disable_hybrid_kv_cache_manager"
    r"|mm_processor_kwargs|media_io_kwargs|language_model_only"
)
_SET_FOR_NIXL = re.compile(
    r"VLLM_NIXL_SIDE_CHANNEL_.*|NIXL_TELEMETRY_ENABLE|VLLM_SSM_CONV_STATE_LAYOUT"
)
_DCP, _PCP = "decode_context_parallel_size", "prefill_context_parallel_size"


def check_prefill(model: ModelSettings, device: Device) -> None:
    """Call it once the model's own settings have passed `check_engine_settings`."""
    if (prefill := model.prefill) is None:
        return
    decoders, prefillers = pools_of("", model).values()
    config = local_config(model) or {}
    is_k3 = not config and model.family == "kimi_k3"
    is_latent = is_k3 or "kv_lora_rank" in config
    is_recurrent = is_k3 or any(name.startswith(("linear_", "mamba_")) for name in config)

    _check_pool(decoders, is_latent)
    if _size(decoders, _PCP) > 1:
        raise EngineConfigError(("engine", _PCP), "is for prefillers: move it under `prefill`")
    try:
        for name in filter(_SAME_IN_BOTH_POOLS.fullmatch, prefill.engine):
            message = "must be the same in both pools, which share KV: set it on the model"
            raise EngineConfigError(("engine", name), message)
        check_engine_settings(prefillers, device)
        _check_pool(prefillers, is_latent)
        kv_heads = None if is_latent else config.get("num_key_value_heads")
        _check_pair(decoders, prefillers, kv_heads, is_recurrent)
    except EngineConfigError as error:
        raise EngineConfigError(("prefill", *error.key), error.message) from None


def _check_pool(pool: ModelSettings, is_latent: bool) -> None:
    if pool.pipeline_parallel > 1:
        message = "cannot be above 1 with `prefill`: KV is not handed to or from a pipeline"
        raise EngineConfigError(("pipeline_parallel",), message)
    check_connector(pool, "prefill")
    for name in filter(_SET_FOR_NIXL.fullmatch, pool.env):
        raise EngineConfigError(("env", name), "Guiderail sets it for `prefill`")
    ranks = max(pool.tensor_parallel, _size(pool, _PCP))
    if _size(pool, _DCP) not in (1, ranks if is_latent else 1):
        message = f"with `prefill` it must be 1, or {ranks} on a model with latent attention"
        raise EngineConfigError(("engine", _DCP), message)


def _check_pair(
    decoders: ModelSettings, prefillers: ModelSettings, kv_heads: int | None, is_recurrent: bool
) -> None:
    own, theirs = prefillers.tensor_parallel, decoders.tensor_parallel
    fault = None
    if own % theirs and theirs % own:
        fault = f"must divide the model's {theirs}, or be a multiple of it"
    elif is_recurrent and own != theirs:
        fault = f"must be the model's {theirs}, on which the size of its state's blocks depends"
    elif kv_heads and own > max(theirs, kv_heads):
        fault = f"may be above the model's only up to its {kv_heads} KV heads"
    if fault:
        raise EngineConfigError(("tensor_parallel",), fault)
    if is_recurrent and _size(prefillers, _DCP) != _size(decoders, _DCP):
        raise EngineConfigError(("engine", _DCP), "must be the model's, as it has recurrent layers")
    if _size(prefillers, _PCP) > 1 and _size(prefillers, _DCP) == 1 < _size(decoders, _DCP):
        raise EngineConfigError(("engine", _PCP), f"cannot feed decoders that set {_DCP}")


def _size(pool: ModelSettings, name: str) -> int:
    return int(pool.engine.get(name) or 1)
