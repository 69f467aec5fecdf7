"""From a model's `prefill` to its two pools and vLLM's NIXL connector, without importing vLLM."""

import hashlib
import ipaddress
import json
import os
import sys
from typing import Any

from guiderail.deployments.engine.config.kv_tiers import connector
from guiderail.deployments.settings import (
    Device,
    EngineSettings,
    Handoff,
    ModelSettings,
    prefill_pool,
)

# Prompts are computed one after another, so a larger batch would only be a longer queue.
_PREFILL_BATCH = 4
_TARGET_PREFILLS = 2
_SHAPE_THE_KV = {"source", "pin", "speculative", "grammar_drafts", "engine", "env"}


def pools_of(name: str, model: ModelSettings) -> dict[str, ModelSettings]:
    """The settings of each pool that a model runs, by the pool's name."""
    if (prefill := model.prefill) is None:
        return {name: model}
    shape = json.dumps(model.model_dump(mode="json", include=_SHAPE_THE_KV), sort_keys=True)
    pairing = hashlib.sha256(shape.encode()).hexdigest()[:16]

    def in_role(role: Any, **changes: Any) -> ModelSettings:
        handoff = Handoff(role=role, lease_s=prefill.lease_s, pairing=pairing)
        return model.model_copy(update=changes | {"handoff": handoff, "prefill": None})

    target = prefill.replicas.target_requests or _TARGET_PREFILLS
    own_or_inherited = EngineSettings.model_fields.keys() - {"engine", "env"}
    prefillers = in_role(
        "prefill",
        **prefill.model_dump(include=own_or_inherited, exclude_none=True),
        replicas=prefill.replicas.model_copy(update={"target_requests": target}),
        max_queued=prefill.max_queued,
        engine=model.engine | {"max_num_seqs": _PREFILL_BATCH} | prefill.engine,
        env=model.env | prefill.env,
    )
    return {name: in_role("decode"), prefill_pool(name): prefillers}


def all_pools(models: dict[str, ModelSettings]) -> dict[str, ModelSettings]:
    return {name: pool for pair in models.items() for name, pool in pools_of(*pair).items()}


def nixl_connector(settings: EngineSettings, device: Device) -> dict[str, Any] | None:
    if (handoff := settings.handoff) is None:
        return None
    threads = {"num_threads": 0} if device == "cpu" else {}
    role = "kv_producer" if handoff.role == "prefill" else "kv_consumer"
    return connector("NixlConnector", role, kv_lease_duration=handoff.lease_s, **threads)


def set_nixl_environment(device: Device) -> None:
    # With telemetry disabled outright, vLLM fails every transfer. This one exports nothing.
    os.environ.update(NIXL_TELEMETRY_EXPORTER="NOP", VLLM_SSM_CONV_STATE_LAYOUT="DS")
    os.environ.pop("NIXL_TELEMETRY_ENABLE", None)
    ray = sys.modules.get("ray")
    known_to_ray = ray and ray.is_initialized() and ray.util.get_node_ip_address()
    host = os.environ.get("VLLM_HOST_IP") or known_to_ray or "127.0.0.1"
    os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"] = host
    if ipaddress.ip_address(host).is_loopback:
        # UCX would listen on every interface.
        transports = "tcp" if device == "cpu" else "tcp,cuda_copy,cuda_ipc"
        os.environ.update(UCX_NET_DEVICES="lo", UCX_TLS=transports)
