"""A real cluster for tests: `guiderail up` as a subprocess, with a state folder of its own."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from guiderail.cluster.client.local_state import STATE_DIR_VARIABLE, find_local_cluster
from guiderail.cluster.config.yaml_file import ConfigFile
from guiderail.cluster.local.ports import free_ports
from guiderail.deployments.settings import API_KEYS_VARIABLE, REDIS_URL_VARIABLE

GUIDERAIL = str(Path(sys.executable).with_name("guiderail"))
READY = "Guiderail is ready"


class Cluster:
    def __init__(self, state_dir, command=GUIDERAIL):
        self.state_dir = Path(state_dir)
        self.command = command
        self.local = find_local_cluster(self.state_dir)
        assert self.local, f"no cluster runs in {state_dir}"
        self.url = self.local.url
        """Without /v1."""
        self.api_key = self.local.api_keys.split(",")[0]
        self.redis_url = self.local.redis_url

    @property
    def config(self):
        """A fresh copy of the config last applied, to edit and pass to `apply`."""
        return ConfigFile(find_local_cluster(self.state_dir).config_path).values

    def cli(self, *args, check=True, timeout=600, env=None):
        result = subprocess.run(
            [self.command, *map(str, args)],
            env=environment(self.state_dir) | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def apply(self, config, *args, check=True):
        result = self.cli("apply", write_config(self.state_dir, config), *args, check=check)
        print(result.stdout, result.stderr)  # pytest shows it when a test fails
        return result

    def status(self):
        return json.loads(self.cli("status", "--json").stdout)

    def serve_details(self):
        """Serve's own view. Much cheaper to poll than `status`."""
        return self._get(f"{self.local.dashboard_url}/api/serve/applications/").json()

    def replicas(self, app, deployment):
        """Each has `replica_id`, `state` and `pid`. Serve lists none while it builds an app."""
        deployments = self.serve_details()["applications"][app]["deployments"]
        return deployments[deployment]["replicas"] if deployments else []

    def metrics(self):
        """Prometheus text. A new value takes a few seconds to appear."""
        return self._get(self.local.metrics_url).text

    def processes(self):
        launcher = psutil.Process(self.local.pid)
        return [launcher, *launcher.children(recursive=True)]

    def logs(self):
        paths = [path for top in ("logs", "logs/ray") for path in (self.state_dir / top).rglob("*")]
        files = sorted(set(filter(Path.is_file, [*paths, self.state_dir / "up.log"])))
        return "\n".join(path.read_text(errors="replace") for path in files)

    def record(self, request_id):
        """As an ingress has logged it; None until then."""
        start = f'{{"request_id":"{request_id}"'
        lines = (line for line in self.logs().splitlines() if line.startswith(start))
        return json.loads(next(lines, "null"))

    def _get(self, url):
        headers = {"Authorization": f"Bearer {self.local.token}"}
        return httpx.get(url, headers=headers, timeout=60, trust_env=False).raise_for_status()


def attach(state_dir):
    """A cluster that somebody else started, and will stop."""
    return Cluster(state_dir)


@contextmanager
def running_cluster(config, state_dir=None, *, env=None, command=GUIDERAIL, timeout_s=540):
    """`config` is a dict, or None for the packaged one."""
    with tempfile.TemporaryDirectory(prefix="guiderail-test-") as scratch:
        state_dir = Path(state_dir or scratch)
        with launched(config, state_dir, env=env, command=command) as launcher:
            wait_for_output(launcher, state_dir, READY, timeout_s)
            yield Cluster(state_dir, command)


@contextmanager
def launched(config, state_dir, *, env=None, command=GUIDERAIL):
    """Yields the launcher's process at once. Afterwards, no process of its cluster may be left."""
    state_dir.mkdir(parents=True, exist_ok=True)
    arguments = [] if config is None else [write_config(state_dir, config)]
    key = {API_KEYS_VARIABLE: f"sk-test-{secrets.token_hex(16)}"}
    with (state_dir / "up.log").open("wb") as log:
        launcher = subprocess.Popen(
            [command, "up", *arguments, "--port", str(next(free_ports()))],
            env=environment(state_dir) | key | (env or {}),
            cwd=state_dir,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        yield launcher
    finally:
        known = _descendants(launcher)
        launcher.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(60)
        left = {*filter(_is_alive, known), *processes_of(state_dir)}
        names = [str(process) for process in left]
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert not names, f"processes outlived the cluster: {names}"


def wait_for_output(launcher, state_dir, text, timeout_s=540):
    deadline = time.monotonic() + timeout_s
    while text not in (output := (state_dir / "up.log").read_text()):
        assert launcher.poll() is None, f"guiderail up ended:\n{(state_dir / 'up.log').read_text()}"
        assert time.monotonic() < deadline, f"guiderail up did not print {text!r}:\n{output}"
        time.sleep(0.2)


def processes_of(state_dir):
    """By their environment, which finds them even after their parents have gone."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(STATE_DIR_VARIABLE) == str(state_dir)
    ]


def environment(state_dir):
    foreign = (API_KEYS_VARIABLE, REDIS_URL_VARIABLE)
    inherited = {name: value for name, value in os.environ.items() if name not in foreign}
    return inherited | {STATE_DIR_VARIABLE: str(state_dir)}


def write_config(folder, config):
    path = Path(folder) / f"config-{time.time_ns()}.json"
    path.write_text(json.dumps(config, indent=1, default=str))
    return path


def _descendants(launcher):
    if launcher.poll() is not None:
        return []
    return psutil.Process(launcher.pid).children(recursive=True)


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
