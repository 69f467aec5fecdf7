"""The background responses that one ingress runs: its own, and those that it takes over."""

import asyncio
import secrets
import time
from collections.abc import Coroutine
from typing import Any

from guiderail import limits
from guiderail.deployments.calls import detached
from guiderail.deployments.ingress.background import ledger
from guiderail.deployments.ingress.background.ledger import Fields, Job, Ledger
from guiderail.deployments.ingress.background.writer import Reread, Work, Writer
from guiderail.deployments.ingress.contract import Pipeline, Run
from guiderail.errors import RequestError
from guiderail.parsers.dialects.responses.encoder import ResponsesEncoder

LOOK_S = 1.0
# Few at a time, so that a dead ingress's work is shared among the others.
_CLAIMED_AT_ONCE = 8
_HAND_OVER_S = 10.0


class Writers:
    def __init__(self, ledger: Ledger, pipeline: Pipeline, reread: Reread) -> None:
        self._ledger = ledger
        self._pipeline = pipeline
        self._reread = reread
        self._tasks: dict[Writer, asyncio.Task[None]] = {}
        self._beginning: set[Writer] = set()
        self._lookout: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._tasks)

    async def begin(
        self, key: str, job: Job, work: Work, fields: Fields
    ) -> tuple[Run, ResponsesEncoder]:
        held = sum(writer.size for writer in (*self._tasks, *self._beginning))
        if not self._room() or held + work.size > limits.BACKGROUND_BYTES:
            message = "This ingress runs as many background responses as it can"
            raise RequestError(message, param="background", code="overloaded", status=429)
        writer = Writer(self._ledger, self._pipeline, key, _new_name())
        writer.size = work.size
        self._beginning.add(writer)
        try:
            await self._ledger.check()
            begun = await writer.begin(job, work, fields)
        except BaseException:
            self._start(writer, writer.withdraw(), job.caller.request_id)
            raise
        finally:
            self._beginning.remove(writer)
        self._start(writer, writer.write(work), job.caller.request_id)
        return begun

    def look_out(self) -> None:
        """From now on, takes over the responses whose lease has ended."""
        self._lookout = self._lookout or detached(self._look(), "background")

    async def hand_over(self) -> None:
        """For an ingress that stops. What it cannot store now is taken over when its lease ends."""
        if self._lookout:
            self._lookout.cancel()
        for writer in self._tasks:
            writer.release()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_HAND_OVER_S)

    async def _look(self) -> None:
        trusted_from = 0.0
        while True:
            # After an outage every lease has ended, and their writers get the time to renew them.
            is_trusted, name = time.monotonic() >= trusted_from, _new_name()
            most = min(self._room(), _CLAIMED_AT_ONCE) if is_trusted else 0
            try:
                claimed = await self._ledger.claim(name, most)
            except RequestError:
                claimed, trusted_from = {}, time.monotonic() + LOOK_S + ledger.LEASE_S
            for key, takeovers in claimed.items():
                writer = Writer(self._ledger, self._pipeline, key, name)
                self._start(writer, writer.take_over(takeovers, self._reread), "background")
            await asyncio.sleep(LOOK_S / 20 if claimed else LOOK_S)

    def _room(self) -> int:
        return max(0, limits.BACKGROUND_RESPONSES - len(self._tasks) - len(self._beginning))

    def _start(self, writer: Writer, writing: Coroutine[Any, Any, None], request_id: str) -> None:
        self._tasks[writer] = task = detached(writing, request_id)
        task.add_done_callback(lambda _: self._tasks.pop(writer))


def _new_name() -> str:
    """For each claim, since an ingress that stalled may take a response over from itself."""
    return secrets.token_hex(8)
