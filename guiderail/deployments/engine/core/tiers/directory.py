"""Blocks of KV as files, in a folder that replicas share.

A file's name is a hash of what computed the block and of the prompt up to its end. The file holds
the block, and then a checksum of the name and the block. So neither a damaged file nor another's
passes for it.
"""

import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from blake3 import blake3

from guiderail.deployments.engine.core.tiers.budget import Budget, on_disk

logger = logging.getLogger(__name__)

OWN_FOLDER = "guiderail-kv"
"""Nothing outside it is counted or removed."""
_FORMAT = b"1"
_CHECKSUM_BYTES = 32
_TRUST_S = 300
_LEAST_BLOCKS = 4


class Directory:
    """Its methods wait for the file system, and any thread may call them."""

    def __init__(self, path: str, limit: int, identity: bytes, block_bytes: int) -> None:
        self._root = Path(path, OWN_FOLDER)
        self._identity = blake3(_FORMAT + identity).digest()
        self._block_bytes = block_bytes
        self._file_bytes = on_disk(block_bytes + _CHECKSUM_BYTES)
        if limit < _LEAST_BLOCKS * self._file_bytes:
            message = f"must hold {_LEAST_BLOCKS} blocks of KV, of {self._file_bytes:,} bytes each"
            raise ValueError(f"kv_tiers.directory_gb {message}")
        self._blocks_at_once = max(1, limit // 16 // self._file_bytes)
        self._budget = Budget(self._root, limit)
        self._marked: tuple[object, set[bytes]] = self._budget.epoch(), set()

    def has(self, key: bytes) -> bool:
        return os.path.isfile(self._path(key))

    def read(self, key: bytes) -> memoryview | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                content = memoryview(file.read(self._block_bytes + _CHECKSUM_BYTES + 1))
        except FileNotFoundError:
            return None
        block = content[: self._block_bytes]
        if content[self._block_bytes :] == _checksum(path, block):
            return block
        logger.warning("%s is damaged. It is removed, and its KV is computed again.", path)
        path.unlink(missing_ok=True)
        self._marked[1].discard(key)
        return None

    def keep(self, keys: Sequence[bytes], block_of: Callable[[bytes], memoryview]) -> None:
        """Marks the blocks that are here as used, and writes the others."""
        # Each turn offers its whole prompt. Once between two sweeps is enough to mark a block.
        period = self._budget.epoch(), time.monotonic() // _TRUST_S
        if self._marked[0] != period:
            self._marked = period, set()
        marked = self._marked[1]
        missing = [key for key in keys if key not in marked and not self._mark(key)]
        marked.update(set(keys).difference(missing))
        for start in range(0, len(missing), self._blocks_at_once):
            some = missing[start : start + self._blocks_at_once]
            with self._budget.room(len(some) * self._file_bytes) as drafts:
                for key in some:
                    _write(self._path(key), block_of(key), drafts)
            marked.update(some)

    def _mark(self, key: bytes) -> bool:
        try:
            os.utime(self._path(key))
        except FileNotFoundError:
            return False
        return True

    def _path(self, key: bytes) -> Path:
        name = blake3(self._identity + key).hexdigest()
        return self._root.joinpath(name[0], f"{name}.kv")


def _write(path: Path, block: memoryview, drafts: Path) -> None:
    with (drafts / path.name).open("wb") as draft:
        draft.write(block)
        draft.write(_checksum(path, block))
    path.parent.mkdir(exist_ok=True)
    os.replace(draft.name, path)


def _checksum(path: Path, block: memoryview) -> bytes:
    return blake3(path.name.encode()).update(block).digest()
