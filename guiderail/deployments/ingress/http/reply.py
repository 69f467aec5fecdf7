"""Sends one run to a client, streamed or whole, and frees it the moment the client is gone."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from guiderail.deployments.ingress.contract import Caller, Pipeline, Run
from guiderail.deployments.ingress.http.bodies import Packed, by_size
from guiderail.deployments.ingress.http.gate import (
    ARM_HEADER,
    CLIENT_GONE,
    as_request_error,
    json_response,
)
from guiderail.errors import RequestError
from guiderail.parsers.dialects.encoding import Encoder

logger = logging.getLogger(__name__)

KEEP_ALIVE_S = 10.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LEFT_OUT_HEADER = b"x-guiderail-left-out"
_REPLICA_HEADER = b"x-guiderail-replica"
_BYTES_A_LOGPROB = 100


class Reply(Response):
    """A stream costs one extra task and one timer, however many tokens it has."""

    def __init__(
        self,
        pipeline: Pipeline,
        decoded: Packed,
        caller: Caller,
        slow_reader_timeout_s: float,
        reshape: Callable[[Any], object] = dict,
    ) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._packed = decoded
        self._caller = caller
        self._patience_s = slow_reader_timeout_s
        self._reshape = reshape
        self._loop = asyncio.get_running_loop()
        self._client_gone = asyncio.timeout(None)
        self._started = False
        self._sending_since: float | None = None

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
        """Returns what is left to send once the run is closed."""
        try:
            run = await self._pipeline.open(self._packed.generation, self._caller)
        except RequestError as error:
            as_frames = self._packed.streamed_refusal
            if not (as_frames and (frames := as_frames(error))):
                raise
            return Response(frames, media_type="text/event-stream")
        try:
            encoder = self._packed.encoder(run)
            if self._packed.stream:
                return await self._stream(run, encoder, send)
            return await self._whole(run, encoder)
        finally:
            run.close()

    async def _whole(self, run: Run, encoder: Encoder) -> Response:
        while (steps := await run.read()) is not None:
            encoder.absorb(steps)
        await encoder.commit()
        asked, usage = self._packed.generation, run.usage
        size = usage.completion_tokens * _bytes_a_token(asked.sampling.logprobs)
        if asked.with_tokens:
            each = _bytes_a_token(asked.sampling.prompt_logprobs or 0)
            size += asked.n * usage.prompt_tokens * each
        response = await by_size(size, lambda: json_response(self._reshape(encoder.whole())))
        response.raw_headers += _run_headers(run)
        return response

    async def _stream(self, run: Run, encoder: Encoder, send: Send) -> bytes:
        frames = encoder.opening()
        self._started = True
        headers = [*_STREAM_HEADERS, *_run_headers(run)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        now = self._loop.time
        last_sent = now()
        try:
            while True:
                if frames:
                    self._sending_since = last_sent = now()
                    await send({"type": "http.response.body", "body": frames, "more_body": True})
                    self._sending_since = None
                steps = await run.read(KEEP_ALIVE_S)
                if steps is None:
                    await encoder.commit()
                    return encoder.closing()
                frames = encoder.frames(steps)
                if not frames and (not steps or now() - last_sent >= KEEP_ALIVE_S):
                    frames = encoder.keep_alive
        except Exception as failure:
            return encoder.failure(as_request_error(failure, self._caller.request_id))

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._give_up()

    def _watch_reader(self) -> None:
        now = self._loop.time()
        deadline = (self._sending_since or now) + self._patience_s
        if deadline <= now:
            logger.warning("Request %s is dropped: it is not being read", self._caller.request_id)
            self._give_up()
        else:
            self._watchdog = self._loop.call_at(deadline, self._watch_reader)

    def _give_up(self) -> None:
        if self._client_gone.when() is None:
            self._client_gone.reschedule(0)


def _bytes_a_token(alternatives: int | None) -> int:
    return 0 if alternatives is None else (alternatives + 1) * _BYTES_A_LOGPROB


def _run_headers(run: Run) -> list[tuple[bytes, bytes]]:
    told = {
        ARM_HEADER: quote(run.model, safe="/:@+ "),
        _REPLICA_HEADER: run.replica,
        _LEFT_OUT_HEADER: ", ".join(run.left_out),
    }
    return [(name, text.encode()) for name, text in told.items() if text]
