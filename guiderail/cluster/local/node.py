"""The process that holds a local cluster's Ray and Redis.

It and the launcher each clean up after the other. The launcher stops all its descendants when it
ends, and this process does the same when its stdin closes, as it does even after SIGKILL.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from guiderail.cluster.client.local_state import write_private
from guiderail.cluster.local.processes import adopt_orphans, reap_children, stop_descendants

# Requests travel over gRPC, so Ray's default of a third of the memory would stay empty.
_OBJECT_STORE_BYTES = 512 << 20


@dataclass(frozen=True)
class NodePlan:
    run_dir: str
    """Ray's sockets go here, so the path must be short."""
    logs_dir: str
    cpus: int
    dashboard_port: int
    metrics_port: int
    redis_command: list[str] | None

    @property
    def report(self) -> Path:
        """Appears once Ray runs."""
        return Path(self.run_dir, "started.json")

    @property
    def ray_logs(self) -> Path:
        return Path(self.run_dir, "session_latest/logs")

    def remove_run_dir(self) -> None:
        """Keeps Ray's logs, in place of the link to them."""
        kept = Path(self.logs_dir, "ray")
        if kept.is_symlink():
            kept.unlink()
            if self.ray_logs.exists():
                shutil.move(self.ray_logs.resolve(), kept)
        shutil.rmtree(self.run_dir, ignore_errors=True)


def _clean_up_after_the_launcher(plan: NodePlan) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    stop_descendants()
    plan.remove_run_dir()
    os._exit(0)


def _start_redis(plan: NodePlan) -> subprocess.Popen[bytes] | None:
    command = plan.redis_command
    return subprocess.Popen(command, stdin=subprocess.DEVNULL) if command else None


def _start_ray(plan: NodePlan) -> None:
    import ray

    context = ray.init(
        address="local",
        num_cpus=plan.cpus,
        # Where Ray finds a TPU, it asks the cloud's metadata service about it.
        resources={"TPU": 0},
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=True,
        dashboard_port=plan.dashboard_port,
        log_to_driver=False,
        _metrics_export_port=plan.metrics_port,
        _temp_dir=plan.run_dir,
    )
    gpus = ray.cluster_resources().get("GPU", 0)
    report = {"address": context.address_info["gcs_address"], "gpus": gpus}
    write_private(plan.report, json.dumps(report))


def _main() -> None:
    plan = NodePlan(**json.loads(sys.argv[1]))
    adopt_orphans()
    guard = threading.Thread(target=_clean_up_after_the_launcher, args=[plan], daemon=True)
    guard.start()
    try:
        redis = _start_redis(plan)
        _start_ray(plan)
        vital = [p for p in psutil.Process().children() if p.name() in ("gcs_server", "raylet")]
        while all(process.is_running() for process in vital):
            if redis and redis.poll() is not None:
                redis = _start_redis(plan)
            time.sleep(1)
            reap_children()
    finally:
        stop_descendants()
    guard.join(timeout=2)


if __name__ == "__main__":
    _main()
