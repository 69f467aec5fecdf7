"""The models that a replica knows, each with its family loaded."""

import asyncio
import logging
from collections.abc import Mapping

from guiderail.deployments.settings import ModelSettings
from guiderail.errors import NOT_LOADED, RequestError
from guiderail.parsers.checkpoint.files import CheckpointError
from guiderail.parsers.family import Family
from guiderail.parsers.registry import load_family

logger = logging.getLogger("ray.serve")

_Files = tuple[str, str | None]


class Catalog:
    """Loads off the event loop. A model whose files are unreadable fails its own requests only."""

    def __init__(self) -> None:
        self.models: Mapping[str, ModelSettings] = {}
        self._loads: dict[_Files, asyncio.Task[Family]] = {}

    async def update(self, models: Mapping[str, ModelSettings]) -> None:
        wanted = {_files(settings) for settings in models.values()}
        await asyncio.gather(*map(self._load, wanted), return_exceptions=True)
        self.models = models
        self._loads = {files: load for files, load in self._loads.items() if files in wanted}

    async def family(self, model: str) -> Family:
        if model not in self.models:
            raise RequestError(f"{model!r} is not loaded yet", code=NOT_LOADED, status=503)
        load = self._load(_files(self.models[model]))
        try:
            return load.result() if load.done() else await asyncio.shield(load)
        except CheckpointError as error:
            logger.error("Cannot load %s: %s", model, error)
            message = f"The files of {model!r} cannot be read"
            raise RequestError(message, code="unavailable", status=503) from None

    def _load(self, files: _Files) -> asyncio.Task[Family]:
        load = self._loads.get(files)
        if load is None or (load.done() and load.exception()):
            load = self._loads[files] = asyncio.create_task(asyncio.to_thread(_read, files))
        return load


def _files(settings: ModelSettings) -> _Files:
    return settings.source, settings.family


def _read(files: _Files) -> Family:
    family = load_family(*files)
    _ = family.vocabulary.table.digest  # hashed here, not on the event loop at the first request
    return family
