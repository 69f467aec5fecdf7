"""From a model's settings to vLLM's arguments and environment, without importing vLLM."""

import os
import sys
from typing import Any

from guiderail.deployments.engine.config.checkpoint_checks import (
    check_against_checkpoint,
    is_known_to_have_experts,
)
from guiderail.deployments.engine.config.kv_tiers import check_tiers, connector, tier_connector
from guiderail.deployments.engine.config.placement import executor_backend, spans_nodes, workers
from guiderail.deployments.engine.config.prefill import nixl_connector, set_nixl_environment
from guiderail.deployments.engine.config_error import EngineConfigError
from guiderail.deployments.engine.speculation.selection import speculation
from guiderail.deployments.engine.vllm_fields import checked_values, engine_fields
from guiderail.deployments.settings import Device, EngineSettings

_MAX_RUNNING = {"cpu": 16, "gpu": 256}
_FIT_TO_CACHE = -1
# A later stage gets its input buffers in a warm-up run, which an eager CPU worker skips. Under
# this mode it warms up, and still compiles nothing.
_CPU_PIPELINE = {"enforce_eager": False, "compilation_config": {"mode": "STOCK_TORCH_COMPILE"}}

_OURS = "Guiderail sets it"
_NOT_HERE = {
    "model": "set `source` on the model",
    "tensor_parallel_size": "set `tensor_parallel` on the model",
    "pipeline_parallel_size": "set `pipeline_parallel` on the model",
    "enable_expert_parallel": "set `expert_parallel` on the model",
    "trust_remote_code": "set `trust_remote_code` on the model",
    "speculative_config": "set `speculative` on the model",
    "data_parallel_size": "set `data_parallel` or `replicas` on the model",
    "nnodes": "set `gpus_per_node` on the model",
    "max_num_queued_reqs": "set `max_queued` on the model",
    "reasoning_parser": "the model's `family` parses reasoning",
    "structured_outputs_config": _OURS,
    "scheduler_cls": _OURS,
    "distributed_executor_backend": _OURS,
}
_POSITIVE = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "max_model_len")


def check_engine_settings(settings: EngineSettings, device: Device) -> None:
    """Raises EngineConfigError for what vLLM would refuse only once the model is loading."""
    engine_arguments(settings, device)
    check_against_checkpoint(settings)
    check_tiers(settings, device)
    if settings.data_parallel > 1 and spans_nodes(settings, device):
        message = "a replica's ranks must fit on one node: use more `replicas`"
        raise EngineConfigError(("data_parallel",), message)
    splits_experts = settings.tensor_parallel * settings.data_parallel > 1
    if settings.expert_parallel and splits_experts and device == "cpu":
        message = "needs GPUs: vLLM's CPU workers crash when experts are split between them"
        raise EngineConfigError(("expert_parallel",), message)
    if settings.data_parallel > 1 and device == "cpu" and is_known_to_have_experts(settings):
        message = "needs GPUs for a model with experts, which CPU ranks crash on: use `replicas`"
        raise EngineConfigError(("data_parallel",), message)


def max_running(settings: EngineSettings, device: Device) -> int:
    """Over all of a replica's data-parallel ranks."""
    return int(settings.engine.get("max_num_seqs") or _MAX_RUNNING[device]) * settings.data_parallel


def engine_arguments(
    settings: EngineSettings, device: Device, *, on_v1: bool = False
) -> dict[str, Any]:
    """Keywords for `AsyncEngineArgs`."""
    given = _given_arguments(settings)
    running = max_running(settings, device) // settings.data_parallel
    drafting = speculation(settings, device, on_v1=on_v1)
    # A resumed turn goes before those that have not begun.
    defaults: dict[str, Any] = {"scheduling_policy": "priority"}
    if device == "cpu":
        defaults |= {"enforce_eager": True, "dtype": "float32", "max_model_len": _FIT_TO_CACHE}
        if given.get("enable_chunked_prefill") is not False:
            # Every stream waits while a chunk of a long prompt is read.
            defaults["max_num_batched_tokens"] = max(512, 16 * running)
        if settings.pipeline_parallel > 1:
            defaults |= _CPU_PIPELINE
    ours: dict[str, Any] = {
        "model": os.path.expanduser(settings.source),
        "trust_remote_code": settings.trust_remote_code,
        "tensor_parallel_size": settings.tensor_parallel,
        "pipeline_parallel_size": settings.pipeline_parallel,
        "data_parallel_size": settings.data_parallel,
        "enable_expert_parallel": settings.expert_parallel,
        "distributed_executor_backend": executor_backend(settings, device),
        "max_num_seqs": running,
        "scheduler_cls": "guiderail.deployments.engine.core.scheduler.create_scheduler",
        "speculative_config": drafting.config,
    }
    if drafting.is_synchronous:
        ours["async_scheduling"] = False
    nixl, tiers = nixl_connector(settings, device), tier_connector(settings)
    if nixl and tiers:  # The first that has any of a prompt loads it, and a lease has all of it.
        ours["kv_transfer_config"] = connector(
            "MultiConnector", "kv_both", connectors=[nixl, tiers]
        )
    elif nixl or tiers:
        ours["kv_transfer_config"] = nixl or tiers
    return defaults | given | ours


def set_environment(settings: EngineSettings, device: Device) -> None:
    """Call it before vLLM is imported. A variable that the operator has set mostly stays."""
    defaults = {"VLLM_ENGINE_READY_TIMEOUT_S": "3600", "VLLM_NO_USAGE_STATS": "1"}
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        # Without it, the spawned engine core may start a Ray cluster of its own.
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    if device == "cpu":
        cores = len(os.sched_getaffinity(0)) // 2  # Half are left to the rest of the cluster.
        # Ray has set this one already, to the replica's logical CPUs.
        os.environ["OMP_NUM_THREADS"] = str(max(1, min(8, cores // workers(settings))))
        defaults |= {
            # Binding gives every engine on a host the same cores, and refuses two workers.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # Keeps a lone worker inside the engine's process.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "NUMBA_NUM_THREADS": "1",
        }
        if _given_arguments(settings).get("enforce_eager", True):
            # Even eager mode compiles a few helpers, for many seconds, in the first request.
            defaults["TORCHDYNAMO_DISABLE"] = "1"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if settings.handoff:
        set_nixl_environment(device)
    os.environ.update(settings.env)


def _given_arguments(settings: EngineSettings) -> dict[str, Any]:
    if not settings.engine:
        return {}
    for name in settings.engine.keys() & _NOT_HERE.keys():
        raise EngineConfigError(("engine", name), f"cannot be set here: {_NOT_HERE[name]}")
    given = checked_values(settings.engine, engine_fields(), "engine")
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
    for name, value in numbers.items():
        if name in _POSITIVE and value < 1 and (name, value) != ("max_model_len", _FIT_TO_CACHE):
            raise EngineConfigError(("engine", name), "must be at least 1")
        if name == "gpu_memory_utilization" and not 0 < value <= 1:
            raise EngineConfigError(("engine", name), "must be above 0 and at most 1")
    if numbers.get("max_num_batched_tokens", float("inf")) < numbers.get("max_num_seqs", 0):
        raise EngineConfigError(("engine", "max_num_batched_tokens"), "is below max_num_seqs")
    return given
