"""Carries one choice from its first token to its last, by taking the steps that its state gives."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from guiderail.deployments.ingress.journal import Journal
from guiderail.deployments.ingress.routing.handover import Prefill, WakePrefillers
from guiderail.deployments.ingress.routing.turn_state import Prepare, Send, TurnState, Wait
from guiderail.deployments.ingress.routing.view import Outline, ReplicaView
from guiderail.deployments.ingress.streams.choice import Choice
from guiderail.deployments.ingress.streams.timeline import Timeline
from guiderail.deployments.messages import (
    Admitted,
    Declined,
    Delta,
    EngineReply,
    EngineRequest,
    count_ids,
)
from guiderail.deployments.settings import prefill_pool
from guiderail.errors import RequestError
from guiderail.parsers.dialects.generation import ChoiceEvent

if TYPE_CHECKING:
    from guiderail.deployments.ingress.routing.pools import Pools

logger = logging.getLogger("ray.serve")

_LOOK_S = 0.25
_REPLAYED_AT_ONCE = 256

Emit = Callable[[Sequence[ChoiceEvent]], None]


class Assignment(NamedTuple):
    request: EngineRequest
    choice: Choice
    prompt: Outline


@dataclass
class Turn:
    state: TurnState
    pools: "Pools"
    prepare: Callable[[str], Awaitable[Sequence[Assignment]]]
    """Gives a model's assignments for all choices, or none while its files are being changed."""
    assignments: Sequence[Assignment] = ()
    """Its own is the first."""
    admitted: Admitted | None = None
    cached_tokens: int = 0
    sources: dict[str, int] | None = None
    """As in `TurnFacts`, of its first attempt."""
    pauses: int = 0
    moves: list[str] = field(default_factory=list)
    """Why it left the replica that held its conversation, each time that it did."""
    journal: Journal | None = None
    timeline: Timeline = field(default_factory=Timeline)
    _quiet_s: float = 0
    _backlog: int = 0

    @property
    def choice(self) -> Choice:
        return self.assignments[0].choice

    @property
    def prompt_tokens(self) -> int:
        prompt = self.assignments[0].request.prepared.prompt
        return self.admitted.prompt_tokens if self.admitted else count_ids(prompt)

    def siblings(self) -> list["Turn"]:
        """The request's other turns, which start once this one has settled the arm."""
        course, digest = self.state.course, self.state.table_digest
        if (rest := self.assignments[1:]) and self.admitted:
            # Side by side, they could kill every engine before the first loss is known.
            course.spare_one(self.admitted.replica, time.monotonic())
        return [
            Turn(TurnState(course, digest, one.prompt), self.pools, self.prepare, [one])
            for one in rest
        ]

    def reserve(self) -> None:
        """Raises for a full pool. Else it holds a place until a task that is made next starts."""
        self.state.next(time.monotonic())
        pool, claim = self.state.course.pool, self.state.course.claim
        pool.prepare(claim, 1)
        asyncio.get_running_loop().call_soon(pool.prepare, claim, -1)

    async def run(self, emit: Emit, on_admitted: Callable[[], None]) -> None:
        while not (self.assignments and self.choice.finished):
            match self.state.next(time.monotonic()):
                case Prepare(model):
                    self.timeline.begin("preparation", time.monotonic())
                    await self._prepare(model)
                    if self.journal and self.assignments:
                        await self._replay(self.journal, emit)
                        self.state.course.accepted = True
                        on_admitted()
                case Prefill() as prefill:
                    self.timeline.begin("prefill", time.monotonic(), prefill.replica.name)
                    await self._prefill(prefill)
                case WakePrefillers(most_s):
                    self.pools.wake(prefill_pool(self.state.course.model), most_s)
                case Send() as step:
                    self.timeline.begin("queue", time.monotonic(), step.replica.name)
                    await self._send(step, emit, on_admitted)
                case Wait(most_s):
                    self.timeline.begin("queue", time.monotonic())
                    await self._wait(most_s)
        self.timeline.end(time.monotonic())

    async def _prepare(self, model: str) -> None:
        course = self.state.course
        if model != course.own_arm:
            self.pools.wake(course.own_arm, course.settings.models[course.own_arm].wake_timeout_s)
        course.pool.prepare(course.claim, 1)
        try:
            self.assignments = made = await self.prepare(model)
            if made:
                self.state.prompt = made[0].prompt
                if compile_s := made[0].request.prepared.compile_s:
                    self.timeline.begin("compile", time.monotonic() - compile_s)
                await self.pools.homes.recall(model, course.pool, made[0].prompt)
        finally:
            course.pool.prepare(course.claim, -1)
        digest = made[0].request.prepared.table_digest if made else None
        self.state.prepared(digest, time.monotonic())

    async def _replay(self, journal: Journal, emit: Emit) -> None:
        if journal.arm and journal.arm.table_digest != self.state.table_digest:
            message = f"The tokenizer of {journal.arm.model!r} has changed since the turn began"
            raise RequestError(message, code="model_changed", status=409)
        for count, reply in enumerate(journal.replies, 1):
            if isinstance(reply, Admitted):
                self.admitted, self.timeline.replicas[reply.replica] = reply, None
            else:
                self.cached_tokens = self.cached_tokens or reply.cached_tokens
                emit(self.choice.feed(reply))
            if not count % _REPLAYED_AT_ONCE:
                await asyncio.sleep(0)

    async def _wait(self, most_s: float) -> None:
        course = self.state.course
        ahead = course.accepted or self.state.resumed
        if not course.pool.replicas and not ahead:
            await self.pools.wait_in_line(course.model, most_s)
            return
        if not course.pool.replicas:
            self.pools.wake(course.model, most_s)
        await course.pool.changed(min(most_s, 4 * _LOOK_S), ahead=ahead)

    async def _prefill(self, step: Prefill) -> None:
        course, (request, choice, _) = self.state.course, self.assignments[0]
        request, decoders = replace(request, generated=tuple(choice.generated)), course.pool
        replies = self.pools.generate(prefill_pool(course.model), step.replica.name, request)
        heard: list[EngineReply] = []
        decoders.prepare(course.claim, 1)
        try:
            attempt = self._attempt(step.replica, step.new_tokens, partial(step.gives_up, heard))
            async with attempt, aclosing(replies):
                async for reply in replies:
                    self._quiet_s = 0
                    heard.append(reply)
        finally:
            decoders.prepare(course.claim, -1)
        self.state.prefilled(step, heard, time.monotonic())

    async def _send(self, step: Send, emit: Emit, on_admitted: Callable[[], None]) -> None:
        state, course, (request, choice, _) = self.state, self.state.course, self.assignments[0]
        replica, so_far = step.replica, tuple(choice.generated)
        request = replace(request, generated=so_far, resumed=state.resumed, on_trial=state.on_trial)
        lease, read_by = state.handover.offer(replica)
        request = replace(request, lease=lease, read_by=read_by)
        replies = self.pools.generate(course.model, replica.name, request)
        ending = Declined(replica.name, "silent")
        attempt = self._attempt(replica, step.new_tokens, partial(state.gives_up, replica))
        async with attempt, aclosing(replies):
            async for reply in replies:
                self._quiet_s = 0
                if isinstance(reply, Delta):
                    if self._backlog and reply.token_ids:
                        self._end_backlog(replica)
                    self._take(reply, emit)
                elif isinstance(reply, Admitted):
                    self.admitted = reply
                    if self.journal:
                        self.journal.replies.append(reply)
                    self._settle(step)
                    if replica.report:
                        choice.room = replica.report.max_model_len - reply.prompt_tokens
                elif isinstance(reply, Declined):
                    ending = reply
                    break
                else:
                    raise reply.error()
                if state.served(by_delta=isinstance(reply, Delta)):
                    on_admitted()
                if choice.finished:
                    return
            else:
                ending = Declined(replica.name, "lost")
        if state.is_held or ending.reason == "lost":
            logger.warning(
                "Request %s lost replica %s of %s after %d tokens: %s",
                *(request.request_id, replica.name, course.model, choice.completion_tokens),
                "crashed" if ending.crashed else ending.reason,
            )
        state.declined(replica, ending, choice.completion_tokens, time.monotonic())

    def _settle(self, step: Send) -> None:
        course, prompt = self.state.course, self.state.prompt
        if step.moves_for:
            self.moves.append(step.moves_for)
        if prompt.conversation not in step.replica.marks:
            step.replica.expect(prompt.conversation, prompt.tokens, time.monotonic())
            if len(course.pool.replicas) > 1:
                self.pools.homes.announce(course.model, step.replica.name, prompt)

    def _end_backlog(self, replica: ReplicaView) -> None:
        replica.backlog.own -= self._backlog
        self._backlog = 0

    def _take(self, delta: Delta, emit: Emit) -> None:
        if delta.finish_reason == "error":
            message = "The engine ended this request; its grammar may be too costly to follow"
            raise RequestError(message, code="engine_error", status=500)
        if delta.token_ids and self.timeline.phase != "decode":
            self.timeline.first_token(time.monotonic(), delta.facts.prefill_s if delta.facts else 0)
        if facts := delta.facts:
            self.pauses = facts.pauses
            if not (self.state.resumed or self.choice.generated):
                self.sources = facts.sources
        if delta.cached_tokens and not self.state.resumed:
            self.cached_tokens = delta.cached_tokens
        if self.journal and (delta.token_ids or delta.finish_reason):
            self.journal.replies.append(replace(delta, cached_tokens=self.cached_tokens))
        emit(self.choice.feed(delta))

    @asynccontextmanager
    async def _attempt(
        self, replica: ReplicaView, new_tokens: int, gives_up: Callable[[float, float], bool]
    ) -> AsyncIterator[None]:
        """Holds a place in the view, and breaks the attempt off when the state gives up on it."""
        self._backlog = new_tokens

        async def watch() -> None:
            while not gives_up(self._quiet_s, time.monotonic()):
                await asyncio.sleep(_LOOK_S)
                self._quiet_s += _LOOK_S
            limit.reschedule(0)

        self._quiet_s, watcher = 0, asyncio.create_task(watch())
        replica.begin_turn(new_tokens, self.state.course.claim)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as limit:
                    yield
        finally:
            watcher.cancel()
            replica.end_turn(self.state.course.claim)
            self._end_backlog(replica)
            if self.state.is_held:
                self.state.course.pool.notify()
