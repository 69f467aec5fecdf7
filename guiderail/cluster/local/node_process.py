"""The launcher's side of `node.py`: starts that process, and stops all that descends from it."""

import json
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from guiderail.cluster.errors import ClusterError
from guiderail.cluster.local.node import NodePlan
from guiderail.cluster.local.processes import adopt_orphans, stop_descendants

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class NodeProcess:
    def __init__(self, plan: NodePlan, environment: dict[str, str]) -> None:
        self.plan = plan
        self._environment = environment
        self._log = Path(plan.logs_dir, "node.log")

    @contextmanager
    def running(self) -> Iterator[Self]:
        """A stop signal arrives in the block as KeyboardInterrupt."""
        adopt_orphans()
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, _stop_once)
        try:
            self._start()
            yield self
        finally:
            _ignore_stop_signals()
            stop_descendants()
            self.plan.remove_run_dir()

    def _start(self) -> None:
        logs = self._log.parent
        shutil.rmtree(logs, ignore_errors=True)
        logs.mkdir(mode=0o700, exist_ok=True)
        (logs / "ray").symlink_to(self.plan.ray_logs)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", NodePlan.__module__, json.dumps(asdict(self.plan))],
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def check(self) -> None:
        if self._process.poll() is not None:
            raise ClusterError(f"Ray stopped unexpectedly. See {self._log}")

    def wait_until_started(self) -> Any:
        while not self.plan.report.exists():
            self.check()
            time.sleep(0.1)
        return json.loads(self.plan.report.read_text())


def _ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _stop_once(*_: object) -> None:
    _ignore_stop_signals()
    raise KeyboardInterrupt
