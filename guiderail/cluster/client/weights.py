"""Fetches weights ahead of a local cluster, where progress shows and a failure is one message."""

from pathlib import Path
from typing import Any

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import Key, SettingError

# In order of preference: a repository often holds its weights in several formats.
_FORMATS = ("*.safetensors", "*.bin", "*.pt")
_NOT_FROM_THESE_FILES = ("dummy", "gguf", "tensorizer", "runai_streamer")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.py")


def fetch_weights(config: Config) -> None:
    for name, model in config.models.items():
        if model.engine.get("load_format") in _NOT_FROM_THESE_FILES:
            continue
        cache_dir = model.engine.get("download_dir")
        _fetch(("models", name, "source"), model.source, model.engine.get("revision"), cache_dir)
        drafter: dict[str, Any] = model.speculative or {}
        if drafter.get("model") and drafter.get("method") != "custom_class":
            key = ("models", name, "speculative", "model")
            _fetch(key, drafter["model"], drafter.get("revision"), cache_dir)


def _fetch(key: Key, source: str, revision: str | None, cache_dir: str | None) -> None:
    for pattern in _FORMATS:
        folder = Path(source)
        if not folder.is_absolute():
            folder = _download(key, source, pattern, revision, cache_dir)
        if any(folder.glob(pattern)):
            return
    raise SettingError(key, f"{source} has no weights ({', '.join(_FORMATS)})")


def _download(
    key: Key, source: str, pattern: str, revision: str | None, cache_dir: str | None
) -> Path:
    import httpx
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            source,
            revision=revision,
            cache_dir=cache_dir,
            allow_patterns=[pattern, *_SMALL_FILES],
            ignore_patterns=["*/*"],
        )
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise SettingError(key, f"cannot fetch {source}: {str(error).splitlines()[0]}") from None
    return Path(folder)
