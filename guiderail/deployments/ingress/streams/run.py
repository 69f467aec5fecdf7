"""The choices of one request, generated side by side and read as one stream."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from guiderail import limits
from guiderail.deployments.calls import detached
from guiderail.deployments.ingress.streams.turn import Turn
from guiderail.errors import RequestError
from guiderail.parsers.dialects.generation import ChoiceEvent, Step, Usage

logger = logging.getLogger("ray.serve")

# How much of one request may be on its way to engines, or waiting for places there.
_CHOICES_AT_ONCE = 8
_BYTES_AT_ONCE = 4 * limits.MIB


class EngineRun:
    """Engines never wait for the reader: what it has not taken yet gathers here."""

    def __init__(self, request_id: str, first: Turn, n: int) -> None:
        self.course = first.state.course
        self.turns = [first]
        self.journal = first.journal
        self.first_token_at = self.journal.first_token_at if self.journal else None
        self.last_token_at = 0.0
        self.failure: BaseException | None = None
        self.on_close: Callable[[], None] | None = None
        self._request_id = request_id
        self.n = n
        self._steps: list[Step] = []
        self._changed = asyncio.Event()
        self._unfinished = 0
        self._at_the_door = asyncio.Semaphore()
        self._tasks: list[asyncio.Task[None]] = []
        try:
            first.reserve()  # In a task, a refusal would wait until its whole burst was decoded.
            self._start(0)
        except RequestError as refusal:
            self.failure = refusal

    @property
    def model(self) -> str:
        return self.course.model

    @property
    def replica(self) -> str | None:
        admitted = self.turns[0].admitted
        return admitted.replica if admitted else None

    @property
    def left_out(self) -> tuple[str, ...]:
        """Only a conversation has any, and a request has one conversation at most."""
        return self.turns[0].assignments[0].request.prepared.left_out

    @property
    def counts(self) -> bool:
        """False for a run whose turn goes on, or has gone on, at another ingress."""
        return self.journal is None or self.journal.ends_here

    @property
    def usage(self) -> Usage:
        first, *later = self.turns[:: self.n]
        read = [first, *(turn for turn in later if turn.admitted)]  # all, unless it was cut short
        return Usage(
            prompt_tokens=sum(turn.prompt_tokens for turn in read),
            cached_tokens=sum(turn.cached_tokens for turn in read),
            completion_tokens=sum(turn.choice.completion_tokens for turn in self.turns),
            reasoning_tokens=sum(turn.choice.reasoning_tokens for turn in self.turns),
        )

    async def admission(self) -> None:
        """Returns once the first choice has an engine. The others follow as places come free."""
        try:
            while not self.course.accepted:
                if self.failure:
                    raise self.failure
                self._changed.clear()
                await self._changed.wait()
        except BaseException:
            self.close()
            raise

    async def read(self, timeout: float | None = None) -> list[Step] | None:
        if not self._steps and self._unfinished and not self.failure:
            self._changed.clear()
            loop = asyncio.get_running_loop()
            timer = None if timeout is None else loop.call_later(timeout, self._changed.set)
            try:
                await self._changed.wait()
            finally:
                if timer:
                    timer.cancel()
        if self._steps:
            steps, self._steps = self._steps, []
            return steps
        if self.failure:
            raise self.failure
        return [] if self._unfinished else None

    def close(self) -> None:
        self._cancel_turns()
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()

    def _start(self, index: int) -> None:
        self._unfinished += 1
        self._tasks.append(detached(self._carry(index), self._request_id))
        self._tasks[-1].add_done_callback(self._ended)

    async def _carry(self, index: int) -> None:
        turn = self.turns[index]
        await self._at_the_door.acquire()
        await turn.run(partial(self._emit, index), self._admitted)
        if events := await turn.choice.late_events():
            self._steps.append((index, events))

    def _admitted(self) -> None:
        self._at_the_door.release()
        self._changed.set()
        if len(self.turns) < len(assignments := self.turns[0].assignments):
            self.turns += self.turns[0].siblings()
            largest = max(one.request.prepared.size for one in assignments)
            for index in range(1, len(self.turns)):
                self._start(index)
                if index < _CHOICES_AT_ONCE and index * largest < _BYTES_AT_ONCE:
                    self._at_the_door.release()

    def _emit(self, index: int, events: Sequence[ChoiceEvent]) -> None:
        self.last_token_at = time.monotonic()
        if self.first_token_at is None and self.turns[index].choice.generated:
            self.first_token_at = self.last_token_at
        if events:
            self._steps.append((index, events))
            self._changed.set()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._unfinished -= 1
        self._changed.set()
        error = None if task.cancelled() else task.exception()
        if error is None or self.failure:
            return
        if self.course.accepted and not isinstance(error, RequestError):
            logger.error("Request %s failed", self._request_id, exc_info=error)
            error = RequestError("The server failed", code="internal_error", status=500)
        self.failure = error
        self._cancel_turns()

    def _cancel_turns(self) -> None:
        for task in self._tasks:
            task.cancel()
