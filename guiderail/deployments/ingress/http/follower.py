"""Streams a background response from what is stored, so it is the same at every ingress."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import zstandard
from starlette.types import Send

from guiderail.deployments.ingress.background.ledger import Page
from guiderail.deployments.ingress.background.transcript import FRAME_END
from guiderail.deployments.ingress.contract import Caller
from guiderail.deployments.ingress.http.bodies import by_size
from guiderail.deployments.ingress.http.reply import KEEP_ALIVE_S
from guiderail.deployments.ingress.http.watched import Headers, Watched
from guiderail.errors import RequestError
from guiderail.parsers.dialects.encoding import Encoder
from guiderail.parsers.dialects.responses.background import error_frame, last_frames

POLL_S = 0.1
RETRY_S = 1.0


class Follower(Watched):
    """It waits out a takeover or an outage of Redis. The response goes on without it."""

    def __init__(
        self,
        caller: Caller,
        slow_reader_timeout_s: float,
        read: Callable[[int], Awaitable[Page | None]],
        fetch: Callable[[], Awaitable[bytes]],
        start: int,
        headers: Headers,
    ) -> None:
        super().__init__(caller, slow_reader_timeout_s)
        self._read = read
        self._fetch = fetch
        self._next = start
        self._more_headers = headers

    async def _run(self, send: Send) -> bytes:
        await self._start_stream(send, self._more_headers)
        while True:
            try:
                if (page := await self._read(self._next)) is None:
                    message = "The response was deleted, or Redis has lost it."
                    raise RequestError(message, code="response_not_found", status=404)
                await self._send_page(send, page)
                if page.is_last:
                    response = await self._fetch()
                    last = await by_size(len(response), partial(last_frames, response, page.after))
                    return b"".join(last[self._next - page.after :])
                pause_s = POLL_S
            except RequestError as error:
                if error.status != 503:
                    self._caller.entry.record.fail(error)
                    return error_frame(error, self._next)
                pause_s = RETRY_S
            if self._loop.time() >= self._sent_at + KEEP_ALIVE_S:
                await self._send(send, Encoder.keep_alive)
            await asyncio.sleep(pause_s)

    async def _send_page(self, send: Send, page: Page) -> None:
        size = sum(map(zstandard.frame_content_size, page.batches))
        frames = await by_size(size, partial(_frames, page.batches, self._next - page.first))
        self._next = max(self._next, page.after)
        if frames:
            await self._send(send, frames)


def _frames(batches: list[bytes], skipped: int) -> bytes:
    return b"".join(map(zstandard.decompress, batches)).split(FRAME_END, skipped)[-1]
