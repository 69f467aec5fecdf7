"""One ticker for a replica, in place of a timer for each token.

It wakes readers that have had nothing for a while, so that they can show the ingress that the
replica lives, and notices an engine that no longer makes progress.
"""

import asyncio
from collections.abc import Callable
from typing import Any

TICK_S = 2.5
STALL_S = 600.0
"""The longest that a step may compile kernels, as a GPU's first with a new shape does."""


class Ticker:
    def __init__(self, progress: Callable[[], int | None]) -> None:
        """`progress` gives a number that changes with each step, or None when there is no work."""
        self.stalled = False
        self.stall_s = STALL_S
        self._progress = progress
        # Each waiting reader's event, and whether a tick has passed since it began to wait.
        self._waiting: dict[asyncio.Event, bool] = {}
        self._ticker = asyncio.create_task(self._tick())

    async def next_output(self, collector: Any) -> Any:
        """What vLLM has collected for a request, merged; None after two ticks with nothing."""
        if (output := collector.get_nowait()) is not None:
            return output
        ready = collector.ready
        self._waiting[ready] = False
        try:
            await ready.wait()
        finally:
            del self._waiting[ready]
        ready.clear()
        return collector.get_nowait()

    def stop(self) -> None:
        self._ticker.cancel()

    async def _tick(self) -> None:
        last, still_s = None, 0.0
        while True:
            await asyncio.sleep(TICK_S)
            progress = self._progress()
            still_s = still_s + TICK_S if progress is not None and progress == last else 0.0
            last = progress
            self.stalled |= still_s >= self.stall_s
            for ready, quiet in self._waiting.items():
                if quiet or self.stalled:
                    ready.set()
                self._waiting[ready] = True
