"""Starts vLLM for a model's settings."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import TypeAdapter
from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor import Executor

from guiderail.deployments.catalog import applied_folder
from guiderail.deployments.engine.config.applied_files import file_arguments
from guiderail.deployments.engine.config.vllm_arguments import engine_arguments
from guiderail.deployments.engine.core.process import CoreSetup, guarded
from guiderail.deployments.engine.core.tiers import shared_memory
from guiderail.deployments.engine.speculation.selection import speculation
from guiderail.deployments.engine.vllm_version import uses_v2_runner
from guiderail.deployments.settings import REDIS_URL_VARIABLE, Device, EngineSettings

_OUR_WORKER = "guiderail.deployments.engine.core.worker"
_LEAST_CPU_CACHE = 256 << 20
_MOST_CPU_CACHE = 4 << 30


def vllm_arguments(
    settings: EngineSettings, device: Device, *, on_v1: bool = False, **overrides: Any
) -> AsyncEngineArgs:
    arguments = engine_arguments(settings, device, on_v1=on_v1) | overrides
    # vLLM's command line turns JSON into its config classes; its argument class does so for few.
    for field in dataclasses.fields(AsyncEngineArgs):
        kinds = get_args(field.type) or (field.type,)
        config_class: Any = next(filter(dataclasses.is_dataclass, kinds), None)
        if config_class and isinstance(arguments.get(field.name), dict):
            arguments[field.name] = TypeAdapter(config_class).validate_python(arguments[field.name])
    return AsyncEngineArgs(
        **arguments, structured_outputs_config=StructuredOutputsConfig(backend="xgrammar")
    )


def start_vllm(
    model: str,
    settings: EngineSettings,
    device: Device,
    *,
    redis_url: str | None,
    warm_keys: int,
    stat_loggers: Sequence[Any],
) -> AsyncLLM:
    """Returns once the weights are loaded and the grammar cache is warm."""
    # The environment, unlike vLLM's config, is neither logged nor part of its compile cache's key.
    os.environ[REDIS_URL_VARIABLE] = redis_url or ""

    config = vllm_config(model, settings, device, warm_keys)
    try:
        return AsyncLLM(
            config,
            executor_class=guarded(Executor.get_class(config)),
            log_stats=False,
            log_requests=False,
            stat_loggers=list(stat_loggers),
        )
    finally:
        shared_memory.remove_orphans()


def vllm_config(
    model: str, settings: EngineSettings, device: Device, warm_keys: int, *, on_v1: bool = False
) -> VllmConfig:
    arguments = vllm_arguments(settings, device, on_v1=on_v1, **file_arguments(settings, device))
    arguments.served_model_name = arguments.served_model_name or model
    drafting = speculation(settings, device, on_v1=on_v1)
    setup = CoreSetup(
        str(applied_folder(settings)),
        settings.family,
        settings.grammar_drafts,
        warm_keys,
        settings.speculative,
        drafting.own_drafts,
        hands_off=settings.handoff is not None,
    )
    arguments.additional_config = setup.added_to(arguments.additional_config)
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if settings.grammar_drafts and not (drafting.is_synchronous or uses_v2_runner(config)):
        return vllm_config(model, settings, device, warm_keys, on_v1=True)
    parallel = config.parallel_config
    parallel.worker_cls = f"{_OUR_WORKER}.{parallel.worker_cls.replace('.', '/')}"
    if "skip_tokenizer_init" not in settings.engine:
        # Engines see token ids. Only the expansion of image slots needs vLLM's tokenizer.
        config.model_config.skip_tokenizer_init = not config.model_config.is_multimodal_model
    if device == "cpu" and config.cache_config.kv_cache_memory_bytes is None:
        config.cache_config.kv_cache_memory_bytes = _cpu_cache_bytes(config, settings)
    return config


def _cpu_cache_bytes(config: VllmConfig, settings: EngineSettings) -> int:
    """Room for two full contexts. Left alone, vLLM takes nearly all of the host's memory."""
    model, parallel = config.model_config, config.parallel_config
    values = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    values *= 2 * model.get_head_size() * model.max_model_len
    context_bytes: int = values * model.dtype.itemsize
    wanted = max(_LEAST_CPU_CACHE, 2 * context_bytes)
    return wanted if "max_model_len" in settings.engine else min(wanted, _MOST_CPU_CACHE)
