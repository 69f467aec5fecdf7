"""Points vLLM at the files that were applied."""

import os
from contextlib import suppress
from typing import Any

from guiderail.deployments.catalog import WEIGHTS, applied_folder, pin_of
from guiderail.deployments.engine.config.placement import spans_nodes
from guiderail.deployments.settings import Device, EngineSettings
from guiderail.parsers.checkpoint.files import CheckpointError, from_hub

BESIDE_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]


def file_arguments(settings: EngineSettings, device: Device) -> dict[str, Any]:
    """Keywords for `AsyncEngineArgs`, which override the others."""
    folder, pin = applied_folder(settings), settings.pin
    arguments: dict[str, Any] = {}
    is_elsewhere = settings.engine.keys() & {"generation_config", "hf_config_path"}
    if (folder / "generation_config.json").is_file() and not is_elsewhere:
        arguments["generation_config"] = str(folder)
    if os.path.isdir(os.path.expanduser(settings.source)):
        if pin and not set(pin) & set(pin_of(settings)):
            raise CheckpointError(f"{settings.source} holds another model now: apply it again")
        return arguments
    commit = pin.weights if pin else folder.name
    # Given a name, vLLM asks the hub. Other nodes need the name, for caches of their own.
    with suppress(CheckpointError):
        cache = {"cache_dir": settings.engine.get("download_dir"), "local_files_only": True}
        whole = from_hub(settings.source, commit, [WEIGHTS[0], *BESIDE_WEIGHTS], **cache)
        if any(whole.glob(WEIGHTS[0])) and not spans_nodes(settings, device):
            return arguments | {"model": str(whole)}
    return arguments | {"revision": commit}
