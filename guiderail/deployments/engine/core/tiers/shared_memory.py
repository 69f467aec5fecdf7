"""The names in /dev/shm through which an engine's workers and scheduler share the host tier.

The kernel frees a file that has no name when its last process ends, however that ends. So the names
go as soon as the scheduler, which comes last, has mapped the files. An engine that is killed before
then leaves them, with a lock that nobody holds any more.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

_FOLDER = Path("/dev/shm")
_LOCK = ".guiderail"


def hold(engine_id: str) -> None:
    """Until this process ends."""
    descriptor = os.open(f"{_region(engine_id)}{_LOCK}", os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def exists(engine_id: str) -> bool:
    return _region(engine_id).exists()


def remove_names(engine_id: str) -> None:
    _remove(_region(engine_id))


def remove_orphans() -> None:
    for lock in _FOLDER.glob(f"{_region('*').name}{_LOCK}"):
        with suppress(BlockingIOError, FileNotFoundError, PermissionError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(lock.with_suffix(""))


def _region(engine_id: str) -> Path:
    return _FOLDER / f"vllm_offload_{engine_id}.mmap"


def _remove(region: Path) -> None:
    """vLLM may split a region into numbered files. The lock sorts after them, and goes last."""
    for path in sorted(_FOLDER.glob(f"{region.name}*")):
        path.unlink(missing_ok=True)
