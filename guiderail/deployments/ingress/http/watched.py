"""A response whose work ends the moment that its client is gone, or has stopped reading."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from guiderail.deployments.ingress.contract import Caller
from guiderail.deployments.ingress.record import CLIENT_GONE

logger = logging.getLogger(__name__)

Headers = Sequence[tuple[bytes, bytes]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Watched(Response):
    """A stream costs one extra task and one timer, however many tokens it has."""

    def __init__(self, caller: Caller, slow_reader_timeout_s: float) -> None:
        super().__init__()
        self._caller = caller
        self._patience_s = slow_reader_timeout_s
        self._loop = asyncio.get_running_loop()
        self._client_gone = asyncio.timeout(None)
        self._started = False
        self._sent_at = self._loop.time()
        self._sending_since: float | None = None
        """Set for as long as a `send` is awaited."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._client_gone:
                listener = self._loop.create_task(self._listen(receive))
                self._watch_reader()
                try:
                    ending = await self._run(send)
                finally:
                    listener.cancel()
                    self._watchdog.cancel()
        except TimeoutError:
            if not self._client_gone.expired():
                raise
            if not self._started:
                await Response(status_code=CLIENT_GONE)(scope, receive, send)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience_s):
                if isinstance(ending, Response):
                    await ending(scope, receive, send)
                else:
                    await send({"type": "http.response.body", "body": ending})

    async def _run(self, send: Send) -> Response | bytes:
        """Returns what is left to send: a whole response, or the end of a stream."""
        raise NotImplementedError

    async def _start_stream(self, send: Send, headers: Headers) -> None:
        self._started = True
        all_headers = [*_STREAM_HEADERS, *headers]
        await send({"type": "http.response.start", "status": 200, "headers": all_headers})

    async def _send(self, send: Send, frames: bytes) -> None:
        self._sending_since = self._sent_at = self._loop.time()
        await send({"type": "http.response.body", "body": frames, "more_body": True})
        self._sending_since = None

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._give_up()

    def _watch_reader(self) -> None:
        now = self._loop.time()
        deadline = (self._sending_since or now) + self._patience_s
        if deadline <= now:
            logger.warning("Request %s is dropped: it is not being read", self._caller.request_id)
            self._caller.entry.record.cut = "slow_reader"
            self._give_up()
        else:
            self._watchdog = self._loop.call_at(deadline, self._watch_reader)

    def _give_up(self) -> None:
        if self._client_gone.when() is None:
            self._client_gone.reschedule(0)
