"""Guiderail and `vllm serve`, on the same model and the same engine arguments."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import psutil

from benchmarks.figures import alternate
from benchmarks.load import Endpoint
from guiderail.cluster.local.ports import free_ports
from guiderail.cluster.loopback import LOOPBACK, loopback_environment
from guiderail.deployments.engine.config.vllm_arguments import engine_arguments, set_environment
from guiderail.deployments.settings import Device, ModelSettings
from guiderail.parsers.registry import load_family
from tests.support.cluster import Cluster

_START_TIMEOUT_S = 3600
_PARSERS = {
    "glm47": {"tool_call_parser": "glm47", "reasoning_parser": "glm45"},
    "kimi_k3": {"tool_call_parser": "kimi_k3", "reasoning_parser": "kimi_k3"},
    "chatml": {"tool_call_parser": "hermes"},
}
_PEERS_BEST = {
    "enable_auto_tool_choice": True,
    "disable_log_stats": True,
    "disable_uvicorn_access_log": True,
    "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
}
# The `vllm` command looks for a package of its own name, which the CPU build is not.
_VLLM = """
from vllm.entrypoints.cli.serve import FlexibleArgumentParser, ServeSubcommand
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
ServeSubcommand.cmd(parser.parse_args())
"""


@dataclass(frozen=True)
class Pair:
    cluster: Cluster
    ours: Endpoint
    peer: Endpoint
    rounds: int

    def alternate(self, measure: Callable[[Endpoint], float]) -> list[list[float]]:
        return alternate(self.rounds, lambda: measure(self.ours), lambda: measure(self.peer))


def endpoint(cluster: Cluster, model: str) -> Endpoint:
    return Endpoint(httpx.URL(cluster.url).port or 80, model, cluster.api_key, cluster.local.pid)


@contextmanager
def vllm_serve(
    name: str,
    settings: ModelSettings,
    device: Device,
    gpus: str | None,
    meanwhile: Callable[[], AbstractContextManager[Any]] = nullcontext,
    *,
    rust: bool = False,
) -> Iterator[tuple[Endpoint, Any]]:
    """`meanwhile` is entered while the server loads, and its value is yielded too."""
    settings = settings.model_copy(update={"grammar_drafts": False})
    port = next(free_ports())
    options = engine_arguments(settings, device) | _PEERS_BEST
    options |= _PARSERS[load_family(settings.source, settings.family).name]
    options |= {"host": LOOPBACK, "port": port, "served_model_name": name, "scheduler_cls": None}
    with tempfile.TemporaryDirectory() as home:
        with patch.dict(os.environ):
            set_environment(settings, device)
            environment = os.environ | loopback_environment(Path(home))
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        log = Path(home) / "vllm.log"
        if rust:
            program = _rust_front_end(device)
            environment |= {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": program}
        serve = [sys.executable, "-c", _VLLM, "serve", options.pop("model")]
        command = [*serve, *_flags(options)]
        with log.open("wb") as output:
            server = psutil.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            with meanwhile() as other:
                _wait_until_healthy(server, port, log)
                yield Endpoint(port, name, pid=server.pid), other
        finally:
            _stop(server)


def _rust_front_end(device: Device) -> str:
    """The CPU build has none, but can use that of the official wheel of its version."""
    if device == "gpu":
        return "auto"
    root = Path(__file__).parents[1]
    subprocess.run([root / "scripts/on-gpu-path", "0.32", "true"], check=True)
    return str(root / ".tools/vllm-0.32/vllm/vllm-rs")


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _wait_until_healthy(server: psutil.Popen, port: int, log: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://{LOOPBACK}:{port}/health", trust_env=False).is_success:
                return
        time.sleep(1)
    raise RuntimeError(f"vllm serve did not start:\n{log.read_text()[-4000:]}")


def _stop(server: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        processes = [server, *server.children(recursive=True)]
        server.terminate()
        for process in psutil.wait_procs(processes, timeout=15)[1]:
            process.kill()
