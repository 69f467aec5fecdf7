"""Fetches weights ahead of a local cluster, where progress shows and a failure is one message."""

import os

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import Key, SettingError
from guiderail.deployments.catalog import WEIGHTS
from guiderail.deployments.engine.config.applied_files import BESIDE_WEIGHTS
from guiderail.parsers.checkpoint.files import CheckpointError, from_hub, model_folder

_NOT_FROM_THESE_FILES = ("dummy", "gguf", "tensorizer", "runai_streamer")


def fetch_weights(config: Config, *, download: bool = True) -> None:
    """Without `download`, it only looks into the sources that are folders."""
    for name, model in config.models.items():
        wanted: dict[Key, tuple[str, str | None]] = {("source",): (model.source, model.revision)}
        drafter = model.speculative or {}
        if drafter.get("model") and drafter.get("method") != "custom_class":
            wanted["speculative", "model"] = drafter["model"], drafter.get("revision")
        for key, (source, revision) in wanted.items():
            is_read = model.engine.get("load_format") not in _NOT_FROM_THESE_FILES
            if is_read and (download or os.path.isabs(source)):
                _fetch(("models", name, *key), source, revision, model.engine.get("download_dir"))


def _fetch(key: Key, source: str, revision: str | None, cache_dir: str | None) -> None:
    try:
        folder = model_folder(source, revision)
        for pattern in WEIGHTS:
            if not os.path.isabs(source):
                folder = from_hub(
                    source, folder.name, [pattern, *BESIDE_WEIGHTS], cache_dir=cache_dir
                )
            if any(folder.glob(pattern)):
                return
    except CheckpointError as error:
        raise SettingError(key, str(error)) from None
    raise SettingError(key, f"{source} has no weights ({', '.join(WEIGHTS)})")
