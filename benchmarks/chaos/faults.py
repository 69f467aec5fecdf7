"""What is done to a server. Signals go only to processes that descend from it."""

import asyncio
import re
import resource
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.chaos.client import BROKEN, Client, Failed
from benchmarks.load import Endpoint, chat, session
from guiderail import limits
from tests.support.cluster import Cluster

FOR_GOOD_S = 90
"""A freeze that the server is expected to end by itself is undone after this."""
FOR_A_WHILE_S = 12
STALLED_CONNECTIONS = 4200
_AMBIGUOUS = "root ::= s\ns ::= s s | [a-z ]"

KINDS = {
    "engine": r"VLLM::EngineCore",
    "engine replica": r"ray::ServeReplica:\S*:Engine",
    "ingress": r"ray::ServeReplica:\S*:Ingress",
    "preprocessor": r"ray::ServeReplica:\S*:Preprocessor",
    "grammar service": r"ray::ServeReplica:\S*:GrammarService",
    "compiler": r"\S* -P -m \S*fork_server",
    "HAProxy": r"\S*haproxy ",
    "proxy manager": r"ray::HAProxyManager",
    "controller": r"ray::ServeController",
    "Redis": r"\S*redis-server",
    "GCS": r"\S*gcs_server ",
    "raylet": r"\S*raylet ",
}
"""By the start of the command line."""


@dataclass(frozen=True)
class Server:
    to: Endpoint
    cluster: Cluster | None = None
    """None for `vllm serve`."""

    def processes(self) -> dict[str, list[psutil.Process]]:
        """By kind, oldest first."""
        found: dict[str, list[psutil.Process]] = {}
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.to.pid)
            found["other" if self.cluster else "ingress"] = [root]
            for process in root.children(recursive=True):
                with suppress(psutil.Error):
                    if line := " ".join(process.cmdline()):
                        kinds = (kind for kind, start in KINDS.items() if re.match(start, line))
                        found.setdefault(next(kinds, "other"), []).append(process)
        return {kind: sorted(some, key=lambda one: one.pid) for kind, some in found.items()}


class Fault(NamedTuple):
    name: str
    strike: Callable[[Server], Awaitable[None]]
    """Returns once nothing more is done to the server."""
    cuts: str | None = None
    """`ingress` or `proxy`: plain streams through the one that it ends are lost."""
    may_refuse: bool = False
    """Whether a client may have to ask again."""
    most_pause_s: float | None = None
    applies_to_vllm: bool = False


def is_gone(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


async def _victim(kind: str, server: Server) -> psutil.Process:
    """The busiest of its kind."""

    def cpu_s(process: psutil.Process) -> float:
        with suppress(psutil.NoSuchProcess):
            return float(sum(process.cpu_times()[:2]))
        return 0.0

    before = {one: cpu_s(one) for one in reversed(server.processes()[kind])}
    await asyncio.sleep(0.3)
    return max(before, key=lambda one: cpu_s(one) - before[one])


async def _kill(kind: str, server: Server) -> None:
    (await _victim(kind, server)).kill()


async def _freeze(kind: str, most_s: float, server: Server) -> None:
    victim = await _victim(kind, server)
    victim.send_signal(signal.SIGSTOP)
    try:
        until = time.monotonic() + most_s
        while time.monotonic() < until and not is_gone(victim):  # noqa: ASYNC110
            await asyncio.sleep(0.25)
    finally:
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGCONT)


async def _drain(server: Server) -> None:
    """Halves the engines and each part of the front, and then restores them."""
    cluster = server.cluster
    assert cluster
    whole, half = cluster.config, cluster.config
    front = (half[name] for name in ("ingress", "preprocessor", "grammar_service"))
    for part in (*half["models"].values(), *front):
        part["replicas"] = {"min": 1}
    for config in (half, whole):
        await asyncio.to_thread(cluster.apply, config)


async def _stall_connections(server: Server) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        for _ in range(STALLED_CONNECTIONS):
            _, writer = await asyncio.open_connection("127.0.0.1", server.to.port)
            stack.enter_context(closing(writer)).write(b"POST /v1/chat/comp")
        await asyncio.sleep(2 * limits.HEADERS_S)


async def _ambiguous_grammar(server: Server) -> None:
    """Its own request may fail, and is not counted."""
    body = chat("Go.", structured_outputs={"grammar": _AMBIGUOUS}, min_tokens=200, max_tokens=200)
    async with session() as http:
        with suppress(Failed, *BROKEN):
            async with asyncio.timeout(FOR_A_WHILE_S):
                async for _ in Client(http, server.to).stream("/v1/chat/completions", body):
                    pass


def _killed(kind: str, **terms: object) -> Fault:
    return Fault(f"kill {kind}", partial(_kill, kind), **terms)


def _frozen(kind: str, most_s: float = FOR_GOOD_S, **terms: object) -> Fault:
    return Fault(f"freeze {kind}", partial(_freeze, kind, most_s), **terms)


# Killing the GCS or the raylet of the only node ends the cluster.
FAULTS = [
    Fault("ambiguous grammar", _ambiguous_grammar, applies_to_vllm=True),
    Fault("stalled connections", _stall_connections, applies_to_vllm=True),
    _frozen("engine", most_pause_s=35, applies_to_vllm=True),
    _frozen("ingress", cuts="ingress", may_refuse=True, applies_to_vllm=True),
    _killed("engine", applies_to_vllm=True),
    _killed("ingress", cuts="ingress", may_refuse=True, applies_to_vllm=True),
    *(
        make(kind)
        for kind in ("engine replica", "preprocessor", "grammar service")
        for make in (_killed, _frozen)
    ),
    _killed("compiler"),
    *(_killed(kind, cuts="proxy", may_refuse=True) for kind in ("HAProxy", "proxy manager")),
    _killed("controller", most_pause_s=5),
    _killed("Redis", may_refuse=True),
    _frozen("Redis", FOR_A_WHILE_S, may_refuse=True),
    *(
        _frozen(kind, FOR_A_WHILE_S)
        for kind in ("compiler", "HAProxy", "proxy manager", "controller", "GCS", "raylet")
    ),
    Fault("drain", _drain),
]
