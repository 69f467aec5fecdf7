"""The preprocessor's side of the grammar service."""

import asyncio
import time
from contextlib import suppress
from itertools import product
from typing import Any

from cachetools import LRUCache
from ray.serve.exceptions import BackPressureError

from guiderail.deployments.calls import REPLICA_LOST, RETRY_PAUSE_S, call_with_retry, detached
from guiderail.deployments.messages import (
    GrammarReady,
    GrammarRequest,
    Refusal,
    encode,
    grammar_replies,
)
from guiderail.deployments.metrics import counter
from guiderail.deployments.settings import GrammarSettings
from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import Constraint, ConstraintType

NOT_READY = "grammar_service_not_ready"
"""The code of a refusal that passes: Serve reconfigures replicas one by one."""

RECHECK_S = 10.0
REPLACEMENT_WAIT_S = 90.0

_KNOWN_KEYS = 20_000
_MOST_CALLS_BEHIND = 256
_FIRST_STEP_S = 0.1
_LONGEST_CALL_S = 3600.0
_LOOKUPS = counter("grammar_lookups", "By whether the service had to be asked.", "type", "result")


class GrammarClient:
    """No request waits for the service over a key that is known to be good, or a cheap grammar.

    A key in use is still shown to the service now and then, behind the request. That renews its
    lifetime, and puts it back into a Redis that has lost it.
    """

    def __init__(self, handle: Any) -> None:
        self.compile_timeout_s = GrammarSettings().compile_timeout_s
        self._handle = handle
        self._refused: LRUCache[str, None] = LRUCache(_KNOWN_KEYS)
        self._checked_at: LRUCache[str, float] = LRUCache(_KNOWN_KEYS)
        self._quick: LRUCache[str, bool] = LRUCache(_KNOWN_KEYS)
        self._calls: dict[str, asyncio.Task[RequestError | None]] = {}
        for kind, result in product(ConstraintType, ("known", "asked")):
            _LOOKUPS.labels(kind, result)

    async def ensure(
        self, request_id: str, model: str, table_digest: str, constraint: Constraint
    ) -> bool:
        """Returns once the grammar can be counted on to compile, and says if it does so quickly.

        Raises RequestError, without `param`.
        """
        key = constraint.key(table_digest)
        checked_at = self._checked_at.get(key)
        _LOOKUPS.labels(constraint.type, "asked" if checked_at is None else "known").inc()
        if checked_at is not None and time.monotonic() - checked_at < RECHECK_S:
            return self._quick.get(key, False)
        goes_ahead = checked_at is None and self._needs_no_verdict(key, constraint)
        if key not in self._calls:
            request = GrammarRequest(request_id, model, constraint, table_digest)
            self._calls[key] = detached(self._check(key, request, goes_ahead), request_id)
        if goes_ahead:
            return True
        if checked_at is None and (error := await asyncio.shield(self._calls[key])) is not None:
            raise RequestError(error.message, code=error.code, status=error.status)
        return self._quick.get(key, False)

    def _needs_no_verdict(self, key: str, constraint: Constraint) -> bool:
        """The engine must compile such a grammar anyway, so the service can do it later."""
        return (
            constraint.is_cheap(self.compile_timeout_s)
            and key not in self._refused
            and len(self._calls) <= _MOST_CALLS_BEHIND
        )

    async def _check(self, key: str, request: GrammarRequest, later: bool) -> RequestError | None:
        try:
            if later:  # The engine's own compile and first step may need the same cores.
                await asyncio.sleep((request.constraint.estimated_s or 0) + _FIRST_STEP_S)
            self._quick[key] = (await self._ask(request)).quick
        except RequestError as error:
            if error.status == 400:
                self._checked_at.pop(key, None)
                self._refused[key] = None
            elif key in self._checked_at:
                self._checked_at[key] = time.monotonic()
            return error
        finally:
            del self._calls[key]
        self._checked_at[key] = time.monotonic()
        return None

    async def _ask(self, request: GrammarRequest) -> GrammarReady:
        give_up_at = time.monotonic() + REPLACEMENT_WAIT_S
        while isinstance(reply := grammar_replies.decode(await self._call(request)), Refusal):
            if reply.code != NOT_READY or time.monotonic() > give_up_at:
                raise reply.error()
            await asyncio.sleep(RETRY_PAUSE_S)
        return reply

    async def _call(self, request: GrammarRequest) -> bytes:
        """Waits as long as the service shows signs of life, since it bounds its own waits."""
        call = asyncio.create_task(
            call_with_retry(self._handle.compile, encode(request), _LONGEST_CALL_S)
        )
        try:
            while not (await asyncio.wait([call], timeout=REPLACEMENT_WAIT_S / 3))[0]:
                probe = detached(self._probe(), request.request_id)
                done, _ = await asyncio.wait(
                    [call, probe],
                    timeout=REPLACEMENT_WAIT_S * 2 / 3,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                probe.cancel()
                if not done:
                    message = "No replica of the grammar service answered"
                    raise RequestError(message, code="unavailable", status=503)
            return call.result()
        finally:
            call.cancel()

    async def _probe(self) -> None:
        response = self._handle.stats.remote()
        try:
            with suppress(*REPLICA_LOST, BackPressureError):
                await response
        except asyncio.CancelledError:
            response.cancel()
            raise
