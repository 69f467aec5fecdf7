"""Where a running `guiderail up` leaves its addresses and secrets for the other commands."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from guiderail.cluster.errors import ClusterError
from guiderail.deployments.settings import API_KEYS_VARIABLE

STATE_DIR_VARIABLE = "GUIDERAIL_STATE_DIR"
_RECORD = "cluster.json"
_LOCK = "lock"


@dataclass(frozen=True)
class LocalCluster:
    pid: int
    """Of the launcher. Every process of the cluster descends from it."""
    url: str
    dashboard_url: str
    metrics_url: str
    ray_address: str
    config_path: Path
    """The config last applied."""
    token: str = field(repr=False)
    redis_url: str | None = field(repr=False)
    api_keys: str = field(repr=False)
    """The keys in the cluster's environment, as they are written there."""
    operator_key: str = field(default="", repr=False)
    """Admitted beside the keys of a keys file, as an admin's."""

    def share_api_keys(self) -> None:
        """Makes this process read the same keys as the cluster's ingress."""
        os.environ[API_KEYS_VARIABLE] = self.api_keys

    def save(self) -> None:
        write_private(state_dir() / _RECORD, json.dumps(asdict(self), default=str))


def state_dir() -> Path:
    if chosen := os.environ.get(STATE_DIR_VARIABLE):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "guiderail"


def find_local_cluster(directory: Path | None = None) -> LocalCluster | None:
    directory = directory or state_dir()
    try:
        with (directory / _LOCK).open() as lock:
            if _try_lock(lock.fileno(), fcntl.LOCK_SH):
                return None
        record = json.loads((directory / _RECORD).read_text())
    except FileNotFoundError:
        return None
    return LocalCluster(**record | {"config_path": Path(record["config_path"])})


@contextmanager
def claim_state_dir() -> Iterator[Path]:
    """Holds a lock that the kernel drops with the process, so no record outlives a crash."""
    directory = state_dir()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (directory / _LOCK).open("a") as lock:
        if not _try_lock(lock.fileno(), fcntl.LOCK_EX):
            raise ClusterError(
                "A local cluster is already running. Change it with `guiderail apply`, or set "
                f"{STATE_DIR_VARIABLE} to another folder to run a second one."
            )
        (directory / _RECORD).unlink(missing_ok=True)
        try:
            yield directory
        finally:
            (directory / _RECORD).unlink(missing_ok=True)


def write_private(path: Path, text: str) -> None:
    """Replaces the file in one step. Only its owner can ever read it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    draft.replace(path)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
