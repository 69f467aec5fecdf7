"""All that two engines must have in common for one to use the other's bytes of KV."""

import json
from typing import Any

import torch
import vllm
from vllm.platforms import current_platform

from guiderail.deployments.catalog import pin_of
from guiderail.deployments.settings import EngineSettings


def identity_of(model: dict[str, Any], offloading: Any) -> bytes:
    """`model` is from `kv_tiers.tier_connector`, and `offloading` is vLLM's view of the cache."""
    files = model["files"] and pin_of(EngineSettings(**model["files"])).model_dump()
    # The attention kernel depends on the device, and the order of a block's bytes on the kernel.
    device = current_platform.get_device_name()
    if current_platform.is_cpu():
        device = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    layout = (
        [(group.tokens_per_block, group.layer_names) for group in offloading.groups],
        offloading.worker_kv_bytes_per_block,
        offloading.model.dtype,
        offloading.kv_cache_layout,
        offloading.replicated_layout,
    )
    return json.dumps([model["settings"], files, vllm.__version__, device, layout]).encode()
