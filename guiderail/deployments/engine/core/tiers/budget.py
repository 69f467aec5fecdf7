"""Keeps a folder that several machines write under a size.

A writer reserves its bytes in a ledger before it writes them, so the ledger never shows less than
the folder holds, wherever a writer is killed. Only a sweep, which counts the files and removes the
least recently used, gives bytes back.
"""

import errno
import fcntl
import heapq
import json
import logging
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

logger = logging.getLogger(__name__)

_SWEEP_ABOVE, _SWEEP_TO = 0.9, 0.8
_DISK_BLOCK = 4096
_LEDGER_BYTES = 64
_UNCOUNTED = 1 << 62
_DRAFTS = "drafts"


def on_disk(size: int) -> int:
    """With a block to spare, for its name and for the folders."""
    return (size // _DISK_BLOCK + 2) * _DISK_BLOCK


@dataclass
class _Ledger:
    """Both only grow, so a sweep can count without holding the writers up."""

    reserved: int = _UNCOUNTED
    freed: int = 0


class Budget:
    def __init__(self, root: Path, limit: int) -> None:
        self._root, self._limit = root, limit

    def epoch(self) -> int:
        """Changes when files may have been removed."""
        with self._ledger() as ledger:
            return ledger.freed

    @contextmanager
    def room(self, size: int) -> Iterator[Path]:
        """A folder in which to write `size` bytes, and from which to move them to their places.

        Raises OSError if other writers have all the room.
        """
        draft = self._try_room(size)
        if draft is None:
            self._sweep(size)
            draft = self._try_room(size)
        if draft is None:
            raise OSError(errno.ENOSPC, "No room under `directory_gb`")
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _try_room(self, size: int) -> Path | None:
        # Made first, so that a sweep sees each reservation that the ledger has.
        draft = self._root / _DRAFTS / f"{uuid.uuid4().hex}-{size}"
        self._make_root()
        draft.mkdir(parents=True)
        with self._ledger() as ledger:
            used = ledger.reserved - ledger.freed + size
            ledger.reserved += size if used <= self._limit else 0
        if used > self._limit:
            shutil.rmtree(draft, ignore_errors=True)
            return None
        if used > _SWEEP_ABOVE * self._limit:
            threading.Thread(target=self._sweep_aside, name="kv-sweep", daemon=True).start()
        return draft

    def _sweep_aside(self) -> None:
        try:
            self._sweep(0, fcntl.LOCK_NB)
        except BlockingIOError:
            pass  # Another sweep is under way.
        except OSError as error:
            logger.warning("Cannot sweep %s: %s", self._root, error)

    def _sweep(self, wanted: int, lock_flags: int = 0) -> None:
        with self._locked("sweep", lock_flags):
            with self._ledger() as ledger:
                reserved = ledger.reserved
            if reserved - ledger.freed + wanted <= _SWEEP_ABOVE * self._limit:
                return
            entries = list(self._entries())
            heapq.heapify(entries)  # A sort would keep the scheduler from the GIL for a second.
            held = sum(size for _, size, _ in entries)
            while entries and held + wanted > _SWEEP_TO * self._limit:
                _, size, path = heapq.heappop(entries)
                with suppress(FileNotFoundError):
                    # A writer that is still alive fails once its draft is gone.
                    (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
                held -= size
            with self._ledger() as ledger:
                if ledger.reserved >= reserved:  # Otherwise it was lost meanwhile.
                    ledger.freed = max(ledger.freed, reserved - held)

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        """Time of last use, size and path. Drafts come first, since files move out of them."""
        shelves = (one for one in self._root.iterdir() if one.is_dir() and one.name != _DRAFTS)
        for folder in (self._root / _DRAFTS, *shelves):
            with suppress(FileNotFoundError), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        status, promised = entry.stat(), entry.name.partition("-")[2]
                        size = int(promised) if promised.isdecimal() else on_disk(status.st_size)
                        yield status.st_mtime_ns, size, entry.path

    @contextmanager
    def _ledger(self) -> Iterator[_Ledger]:
        """One that is new or damaged reads as full, which brings on a count."""
        with self._locked("ledger") as descriptor:
            try:
                ledger = _Ledger(*map(int, json.loads(os.pread(descriptor, _LEDGER_BYTES, 0))))
            except (ValueError, TypeError):
                ledger = _Ledger()
            before = astuple(ledger)
            yield ledger
            if astuple(ledger) != before:
                os.pwrite(descriptor, json.dumps(astuple(ledger)).encode().ljust(_LEDGER_BYTES), 0)

    @contextmanager
    def _locked(self, name: str, flags: int = 0) -> Iterator[int]:
        self._make_root()
        descriptor = os.open(self._root / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            yield descriptor
        finally:
            os.close(descriptor)

    def _make_root(self) -> None:
        """Also after an operator has removed it. KV tells much about its prompt."""
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
