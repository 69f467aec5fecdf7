"""An attempt is the stretch of a turn that one engine replica generates."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from guiderail.deployments import messages
from guiderail.deployments.calls import REPLICA_LOST, RETRY_PAUSE_S
from guiderail.deployments.ingress.routing.pools import Pools, sendable
from guiderail.deployments.messages import Admitted, Declined, Delta, EngineRequest, Refusal
from guiderail.errors import ENGINES_LOST, RequestError

# After the first full replica the router offers the idlest, so when this many are full, all are.
_FULL_REPLICAS_TRIED = 3
_MOST_LOSSES_AT_ADMISSION = 2
# Each try sends the whole prompt to the replica that is being spared.
_SUSPECTS_PAUSE_S = 2.0


class PoolDown(Exception):
    """No replica of the model can serve, and the request has another arm to go to."""


class StalePrompt(Exception):
    """The model was replaced, and the prompt was tokenized for the other version."""


class AttemptLost(Exception):
    """The replica died, stopped or fell silent before the turn ended."""


class EngineCrashed(AttemptLost):
    """The engine failed by itself, so any turn that it held may be the cause."""


def engines_lost(count: int) -> RequestError:
    message = f"{count} engines failed while they served this request"
    return RequestError(message, code=ENGINES_LOST, status=500)


class Attempt:
    def __init__(self, replies: Any, admitted: Admitted) -> None:
        self._replies = replies
        self.admitted = admitted
        self._heard = True

    async def next_delta(self) -> Delta:
        try:
            reply = messages.engine_replies.decode(await anext(self._replies))
        except (StopAsyncIteration, *REPLICA_LOST) as loss:
            raise AttemptLost(type(loss).__name__) from None
        self._heard = True
        if isinstance(reply, Delta) and reply.finish_reason != "abort":
            return reply
        if isinstance(reply, Refusal):
            raise reply.error()
        if isinstance(reply, Declined) and reply.crashed:
            raise EngineCrashed("crashed")
        raise AttemptLost(reply.reason if isinstance(reply, Declined) else "aborted")

    @contextlib.contextmanager
    def watched(self, silence_s: float) -> Iterator[None]:
        """Ends the attempt on the way out, or once it has been silent for `silence_s` at least.

        A node that loses power closes no connection. A live engine sends empty deltas.
        """
        loop = asyncio.get_running_loop()
        timer: asyncio.Handle

        def check() -> None:
            nonlocal timer
            if self._heard:
                self._heard = False
                timer = loop.call_later(silence_s, check)
            else:
                self._replies.cancel()

        timer = loop.call_soon(check)
        try:
            yield
        finally:
            timer.cancel()
            self._replies.cancel()


@dataclass
class AttemptFinder:
    """Finds the replicas for the attempts of one turn, avoiding those that have failed it."""

    pools: Pools
    model: str
    affinity: str
    patience_s: float
    silence_s: float
    has_other_arm: bool = False
    failed: set[str] = field(default_factory=set)
    spares_one: bool = False
    spared: str | None = None

    async def suspect(self) -> None:
        """Keeps the turn from one replica and from other arms, which then outlast any harm."""
        if self.spares_one:
            self.has_other_arm = False
            self.spared = await self.pools.oldest(self.model, besides=self.failed)

    async def start(self, request: EngineRequest) -> Attempt:
        try:
            async with asyncio.timeout(self.patience_s):
                return await self._start(request)
        except TimeoutError:
            message = f"No replica of {self.model!r} was ready within {self.patience_s:g} s"
            raise RequestError(message, code="unavailable", status=503) from None

    async def _start(self, request: EngineRequest) -> Attempt:
        resumed = request.resumed
        may_fall_back = self.has_other_arm and not resumed
        declined: dict[str, str] = {self.spared: "spared"} if self.spared else {}
        losses = 0
        payload = await sendable(messages.encode(replace(request, spared=self.spared)))
        while True:
            if self.spared and await self.pools.size(self.model) == 1:
                self.spared = None  # The pool has shrunk, so no other is coming.
                return await self._start(request)
            affinity = None if "full" in declined.values() else self.affinity
            replies = self.pools.generate(self.model, payload, affinity, {*declined, *self.failed})
            try:
                reply = await self._first_reply(replies, may_fall_back)
            except AttemptLost:
                if (losses := losses + 1) == _MOST_LOSSES_AT_ADMISSION:
                    raise engines_lost(losses) from None
                reply = None
            except BackPressureError:
                if not resumed:
                    raise self._overloaded() from None
                reply = None
            if isinstance(reply, Attempt):
                return reply
            if reply is not None:
                untried_remain = reply.replica not in declined
                declined[reply.replica] = reply.reason
                full = sum(reason == "full" for reason in declined.values())
                if untried_remain and full < _FULL_REPLICAS_TRIED:
                    continue
                if full:
                    raise self._overloaded()
                if "stale" in declined.values() and not resumed:
                    raise StalePrompt
            if may_fall_back:
                raise PoolDown
            await asyncio.sleep(_SUSPECTS_PAUSE_S if self.spared else RETRY_PAUSE_S)

    async def _first_reply(self, replies: Any, may_fall_back: bool) -> Attempt | Declined | None:
        """None when no replica took the request. Raises AttemptLost if one took it and died."""
        try:
            async with asyncio.timeout(self.silence_s):
                first = self._unless_down(replies) if may_fall_back else anext(replies)
                reply = messages.engine_replies.decode(await first)
        except (TimeoutError, DeploymentUnavailableError):
            replies.cancel()
            return None
        except (StopAsyncIteration, *REPLICA_LOST) as loss:
            raise AttemptLost(type(loss).__name__) from None
        except BaseException:
            replies.cancel()
            raise
        if isinstance(reply, Admitted):
            return Attempt(replies, reply)
        replies.cancel()
        if isinstance(reply, Refusal):
            raise reply.error()
        assert isinstance(reply, Declined)
        return reply

    async def _unless_down(self, replies: Any) -> bytes:
        first: asyncio.Future[bytes] = asyncio.ensure_future(anext(replies))
        try:
            while not (await asyncio.wait([first], timeout=RETRY_PAUSE_S))[0]:
                if await self.pools.is_down(self.model):
                    raise PoolDown
            return first.result()
        finally:
            first.cancel()

    def _overloaded(self) -> RequestError:
        return RequestError(f"The queue of {self.model!r} is full", code="overloaded", status=429)
