"""The models that a replica knows, each loaded from the files that were applied.

The first replica to read them leaves a copy in Ray's key-value store, for those that start after
the source has changed.
"""

import asyncio
import ctypes
import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import zstandard

from guiderail.deployments.settings import EngineSettings, ModelSettings, Pin
from guiderail.errors import NOT_LOADED, RequestError
from guiderail.parsers.checkpoint.files import SMALL_FILES, CheckpointError, model_folder
from guiderail.parsers.family import Family
from guiderail.parsers.registry import load_family

logger = logging.getLogger("ray.serve")

WEIGHTS = ("*.safetensors", "*.bin", "*.pt")
"""In order of preference: a repository often holds its weights in several formats."""
_SAMPLE_BYTES = 1 << 16


class Catalog:
    """Loads off the event loop. A model whose files are unreadable fails its own requests only."""

    def __init__(self) -> None:
        self.models: Mapping[str, ModelSettings] = {}
        self._loads: dict[object, asyncio.Task[Family]] = {}

    async def update(self, models: Mapping[str, ModelSettings]) -> None:
        loads = {_key(settings): self._load(settings) for settings in models.values()}
        await asyncio.gather(*loads.values(), return_exceptions=True)
        self.models, self._loads = models, loads

    async def family(self, model: str) -> Family:
        if model not in self.models:
            raise RequestError(f"{model!r} is not loaded yet", code=NOT_LOADED, status=503)
        load = self._load(self.models[model])
        try:
            return load.result() if load.done() else await asyncio.shield(load)
        except (CheckpointError, OSError) as error:
            logger.error("Cannot load %s: %s", model, error)
            message = f"The files of {model!r} cannot be read"
            raise RequestError(message, code="unavailable", status=503) from None

    def _load(self, settings: ModelSettings) -> asyncio.Task[Family]:
        load = self._loads.get(key := _key(settings))
        if load is None or (load.done() and load.exception()):
            load = self._loads[key] = asyncio.create_task(asyncio.to_thread(read_family, settings))
        return load


def _key(settings: ModelSettings) -> object:
    return settings.source, settings.family, settings.revision, settings.pin


def read_family(settings: EngineSettings) -> Family:
    family = load_family(str(applied_folder(settings)), settings.family)
    _ = family.vocabulary.table.digest  # hashed here, not on the event loop at the first request
    # glibc would keep what parsing the tokenizer took, which is more than the tokenizer itself.
    ctypes.CDLL(None).malloc_trim(0)
    return family


def applied_folder(settings: EngineSettings) -> Path:
    """Holds the model's small files. Given a pin, it is a copy that never changes."""
    if settings.pin is None:
        return model_folder(settings.source, settings.revision)
    from ray.experimental import internal_kv as store

    key = f"guiderail/{settings.pin.small_files}"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", key)
    in_cluster = store._internal_kv_initialized()
    if in_cluster and (stored := store._internal_kv_get(key)):
        packed = zstandard.decompress(stored)
    else:
        origin = folder if folder.is_dir() else model_folder(settings.source, settings.revision)
        packed = _packed(origin)
        if _digest(packed) != settings.pin.small_files:
            raise CheckpointError(f"{origin} on this node is not what was applied or rendered")
        if in_cluster:
            store._internal_kv_put(key, zstandard.compress(packed))
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            for name, content in msgspec.msgpack.decode(packed).items():
                Path(draft, name).write_bytes(content)
            with suppress(OSError):  # Another replica was first.
                os.rename(draft, folder)
    return folder


def pin_of(settings: EngineSettings) -> Pin:
    """Of the files as they are now. A file of weights is known by its size and 16 samples."""
    folder = model_folder(settings.source, settings.revision)
    if folder != Path(settings.source).expanduser():
        return Pin(small_files=_digest(_packed(folder)), weights=folder.name)
    samples = []
    for path in sorted(path for pattern in WEIGHTS for path in folder.glob(pattern)):
        with path.open("rb") as file:
            size = path.stat().st_size
            read = (os.pread(file.fileno(), _SAMPLE_BYTES, size * n // 16) for n in range(16))
            samples.append(f"{path.name} {size} {_digest(b''.join(read))}")
    return Pin(small_files=_digest(_packed(folder)), weights=_digest(repr(samples).encode()))


def _packed(folder: Path) -> bytes:
    paths = filter(Path.is_file, map(folder.joinpath, SMALL_FILES))
    return msgspec.msgpack.encode({path.name: path.read_bytes() for path in paths})


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
