"""Tells a step that hangs from one that is only long.

vLLM answers a question between two steps, on every rank, and at once when it is idle. So an open
question shows a step that has not ended, also after its requests have left.

Processor time says nothing of that step, since a stuck collective spins. But a compiler, in a
worker or as its child, keeps touching new pages of memory, and a spin touches none. A prefill on a
GPU looks like a spin, so it gets time by its tokens.
"""

import asyncio
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from vllm.v1.engine.exceptions import EngineDeadError

from guiderail.deployments.engine import ticker

SLOWEST_TOKEN_S = {"gpu": 0.0005, "cpu": 0.02}
_PAUSE_S = 1.0
# From one look to the next. A hung engine's other threads still take in requests and aborts.
_LEAST_PAGES = 256


class StepWatch:
    def __init__(self, llm: Any, cores: Iterable[int], prefill_s: Callable[[], float]) -> None:
        """`prefill_s` gives the time that prompts may add to the step that is under way."""
        self._llm = llm
        self._pids = set(cores)
        self._prefill_s = prefill_s
        self._asked_at: float | None = None
        self._signs_of_life = 0
        self._pages: int | None = None
        self._asker = asyncio.create_task(self._ask())

    @property
    def since_step_s(self) -> float:
        """Up to a second short. It stays near 0 while the engine is idle."""
        return 0.0 if self._asked_at is None else time.monotonic() - self._asked_at

    def progress(self) -> int | None:
        """For a `Ticker`: changes with each step, and while a long one shows work."""
        if self._asked_at is None:
            return None
        before, self._pages = self._pages, pages_touched(self._pids)
        compiles = before is not None and self._pages - before >= _LEAST_PAGES
        waited_s = self.since_step_s
        if waited_s < self._prefill_s() or (compiles and waited_s < ticker.STALL_S):
            self._signs_of_life += 1
        return self._signs_of_life

    def stop(self) -> None:
        self._asker.cancel()

    async def _ask(self) -> None:
        with suppress(EngineDeadError):
            # On Ray's executor, workers do not descend from the engine's core.
            workers = await self._answer(self._llm.collective_rpc("whereabouts"))
            self._pids.update(pid for host, pid in workers if host == socket.gethostname())
            while True:
                await asyncio.sleep(_PAUSE_S)
                await self._answer(self._llm.is_sleeping())

    async def _answer(self, question: Any) -> Any:
        self._asked_at = time.monotonic()
        answer = await question
        self._asked_at = self._pages = None
        self._signs_of_life += 1
        return answer


def pages_touched(pids: Iterable[int]) -> int:
    """The page faults of these processes and their descendants, also of those that have ended."""
    family = set(pids)
    for pid in list(family):
        with suppress(psutil.Error):
            family.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    faults = 0
    for pid in family:
        with suppress(OSError):
            after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
            faults += sum(map(int, after_name.split()[7:11]))
    return faults
