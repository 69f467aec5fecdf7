"""What `kv_tiers` needs beyond one model's settings."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import Finding
from guiderail.deployments.engine.config.prefill import pools_of


def directory_conflicts(config: Config) -> Iterator[Finding]:
    limits: dict[str, tuple[str, float | None]] = {}
    for name, model in config.models.items():
        if (tiers := model.kv_tiers) and tiers.directory:
            first, limit = limits.setdefault(tiers.directory, (name, tiers.directory_gb))
            if limit != tiers.directory_gb:
                message = f"must be {limit:g}, as for {first}, which has the same directory"
                yield Finding(("models", name, "kv_tiers", "directory_gb"), message)


def machine_faults(config: Config) -> Iterator[Finding]:
    """For engines that will all run on this machine."""
    shared_bytes = 0
    for name, model in config.models.items():
        if (tiers := model.kv_tiers) is None:
            continue
        key = ("models", name, "kv_tiers")
        if tiers.directory and (fault := _directory_fault(Path(tiers.directory))):
            yield Finding((*key, "directory"), fault)
        replicas = sum(max(1, pool.replicas.min) for pool in pools_of(name, model).values())
        shared_bytes += replicas * tiers.host_bytes
        if shared_bytes > (size := shutil.disk_usage("/dev/shm").total):
            needs = f"the replicas need {shared_bytes / 1e9:g} GB of /dev/shm"
            yield Finding((*key, "host_memory_gb"), f"{needs}, which has {size / 1e9:.3g}")


def _directory_fault(directory: Path) -> str | None:
    nearest = next(filter(os.path.lexists, (directory, *directory.parents)))
    if not os.path.isdir(nearest):
        return f"{nearest} is not a folder"
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"cannot write in {nearest}"
