"""From a model's `kv_tiers` to vLLM's offloading connector, without importing vLLM."""

from typing import Any

from guiderail.deployments.engine.config.placement import spans_nodes
from guiderail.deployments.engine.config_error import EngineConfigError
from guiderail.deployments.settings import Device, EngineSettings

_OUR_TIERS = "guiderail.deployments.engine.core.tiers"
_RIVAL_ARGUMENTS = ("kv_transfer_config", "kv_offloading_size", "kv_offloading_backend")


def tier_connector(settings: EngineSettings) -> dict[str, Any] | None:
    """Keywords for `KVTransferConfig`, or for one of a `MultiConnector`'s `connectors`."""
    if (tiers := settings.kv_tiers) is None:
        return None
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "spec_name": "Tiers",
            "spec_module_path": f"{_OUR_TIERS}.spec",
            "cpu_bytes_to_use": tiers.host_bytes // settings.data_parallel,
        },
    }


def check_tiers(settings: EngineSettings, device: Device) -> None:
    if settings.kv_tiers is None:
        return
    for name in settings.engine.keys() & _RIVAL_ARGUMENTS:
        raise EngineConfigError(("engine", name), "cannot be set beside `kv_tiers`")
    if settings.engine.get("enable_prefix_caching") is False:
        raise EngineConfigError(("engine", "enable_prefix_caching"), "`kv_tiers` needs it")
    if settings.kv_tiers.directory and spans_nodes(settings, device):
        message = "vLLM writes it from one node's memory, and this replica spans nodes"
        raise EngineConfigError(("kv_tiers", "directory"), message)
