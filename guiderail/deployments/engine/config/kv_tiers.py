"""From a model's `kv_tiers` to vLLM's offloading connector, without importing vLLM."""

import hashlib
import json
import os
import re
from typing import Any

from guiderail.deployments.engine.config.placement import spans_nodes
from guiderail.deployments.engine.config_error import EngineConfigError
from guiderail.deployments.settings import Device, EngineSettings

_OUR_TIERS = "guiderail.deployments.engine.core.tiers"
_CONNECTOR_ARGUMENTS = ("kv_transfer_config", "kv_offloading_size", "kv_offloading_backend")
# Any other argument counts as changing the KV, so that one we do not know costs only a prefill.
_LEAVES_THE_KV_ALONE = re.compile(
    r"max_num_seqs|max_num_batched_tokens|long_prefill_token_threshold|scheduling_policy"
    r"|gpu_memory_utilization|kv_cache_memory_bytes|num_gpu_blocks_override|max_logprobs"
    r"|(override_)?generation_config|served_model_name|download_dir|hf_token|seed"
)


def connector(name: str, role: str, **options: Any) -> dict[str, Any]:
    """Keywords for `KVTransferConfig`, or for one of a `MultiConnector`'s `connectors`."""
    named = {"kv_connector": name, "kv_role": role}
    return named | {"kv_load_failure_policy": "recompute", "kv_connector_extra_config": options}


def tier_connector(settings: EngineSettings) -> dict[str, Any] | None:
    if (tiers := settings.kv_tiers) is None:
        return None
    options: dict[str, Any] = {
        "spec_name": "HostAndDirectory" if tiers.directory else "Host",
        "spec_module_path": f"{_OUR_TIERS}.spec",
        "cpu_bytes_to_use": max(1, tiers.host_bytes // settings.data_parallel),
        # An answer is part of the next turn's prompt, and of its own when it is resumed.
        "offload_prompt_only": False,
    }
    if tiers.directory:
        directory = {
            "type": "DirectoryTier",
            "module_path": f"{_OUR_TIERS}.directory_tier",
            "path": tiers.directory,
            "limit": tiers.directory_bytes,
            "model": {"settings": _digest(settings), "files": _files_to_read(settings)},
        }
        options["secondary_tiers"] = [directory]
    return connector("OffloadingConnector", "kv_both", **options)


def _digest(settings: EngineSettings) -> str:
    shape = {"pin", "tensor_parallel", "speculative", "grammar_drafts", "trust_remote_code"}
    described = settings.model_dump(include=shape) | {
        "engine": {
            k: v for k, v in settings.engine.items() if not _LEAVES_THE_KV_ALONE.fullmatch(k)
        },
        "env": {name: value for name, value in settings.env.items() if name.startswith("VLLM_")},
    }
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()


def _files_to_read(settings: EngineSettings) -> dict[str, Any] | None:
    """A pin says all about a commit on the hub, but a folder may have changed since."""
    if settings.pin and not os.path.isdir(os.path.expanduser(settings.source)):
        return None
    return {"source": settings.source, "engine": {"revision": settings.revision}}


def check_tiers(settings: EngineSettings, device: Device) -> None:
    if (tiers := settings.kv_tiers) is None:
        return
    check_connector(settings, "kv_tiers")
    if settings.engine.get("enable_prefix_caching") is False:
        raise EngineConfigError(("engine", "enable_prefix_caching"), "`kv_tiers` needs it")
    if settings.pipeline_parallel > 1:
        message = "cannot be above 1 with `kv_tiers`: vLLM takes all stages' KV to be of one size"
        raise EngineConfigError(("pipeline_parallel",), message)
    if not tiers.directory:
        return
    if spans_nodes(settings, device):
        message = "vLLM writes it from one node's memory, and this replica spans nodes"
        raise EngineConfigError(("kv_tiers", "directory"), message)
    if "xxhash" in str(settings.engine.get(name := "prefix_caching_hash_algo")):
        message = "must be a sha256 with `kv_tiers.directory`: each engine seeds the others anew"
        raise EngineConfigError(("engine", name), message)


def check_connector(settings: EngineSettings, feature: str) -> None:
    """What vLLM demands of an engine with any connector."""
    for name in filter(settings.engine.__contains__, _CONNECTOR_ARGUMENTS):
        raise EngineConfigError(("engine", name), f"cannot be set beside `{feature}`")
    remaps = "expandable_segments:True" in settings.env.get(name := "PYTORCH_CUDA_ALLOC_CONF", "")
    if remaps and not settings.engine.get("enable_cumem_allocator"):
        message = f"expandable segments move the memory that `{feature}` reads from"
        raise EngineConfigError(("env", name), message)
