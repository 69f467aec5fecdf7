"""Sends one run to a client, streamed or whole, and frees it the moment the client is gone."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Send

from guiderail.deployments.ingress.contract import Caller, Pipeline, Run
from guiderail.deployments.ingress.http.bodies import Packed, by_size
from guiderail.deployments.ingress.http.gate import ARM_HEADER, as_request_error, json_response
from guiderail.deployments.ingress.http.watched import Watched
from guiderail.errors import RequestError
from guiderail.parsers.dialects.encoding import Encoder

KEEP_ALIVE_S = 10.0

_LEFT_OUT_HEADER = b"x-guiderail-left-out"
_REPLICA_HEADER = b"x-guiderail-replica"
_BYTES_A_LOGPROB = 100


class Reply(Watched):
    def __init__(
        self,
        pipeline: Pipeline,
        decoded: Packed,
        caller: Caller,
        slow_reader_timeout_s: float,
        reshape: Callable[[Any], object] = dict,
    ) -> None:
        super().__init__(caller, slow_reader_timeout_s)
        self._pipeline = pipeline
        self._packed = decoded
        self._reshape = reshape

    async def _run(self, send: Send) -> Response | bytes:
        try:
            run = await self._pipeline.open(self._packed.generation, self._caller)
        except RequestError as error:
            as_frames = self._packed.streamed_refusal
            if not (as_frames and (frames := as_frames(error))):
                raise
            self._caller.entry.record.fail(error)
            return Response(frames, media_type="text/event-stream")
        try:
            encoder = self._packed.encoder(run)
            self._caller.entry.record.response_id = encoder.response_id
            if self._packed.stream:
                return await self._stream(run, encoder, send)
            return await self._whole(run, encoder)
        except Exception as failure:
            self._caller.entry.record.fail(failure)
            raise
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
        response.raw_headers += run_headers(run)
        return response

    async def _stream(self, run: Run, encoder: Encoder, send: Send) -> bytes:
        frames = encoder.opening()
        await self._start_stream(send, run_headers(run))
        try:
            while True:
                if frames:
                    await self._send(send, frames)
                steps = await run.read(KEEP_ALIVE_S)
                if steps is None:
                    await encoder.commit()
                    return encoder.closing()
                frames = encoder.frames(steps)
                if not frames and (not steps or self._loop.time() - self._sent_at >= KEEP_ALIVE_S):
                    frames = encoder.keep_alive
        except Exception as failure:
            self._caller.entry.record.fail(failure)
            self._caller.entry.record.cut = "error"
            return encoder.failure(as_request_error(failure, self._caller.request_id))


def _bytes_a_token(alternatives: int | None) -> int:
    return 0 if alternatives is None else (alternatives + 1) * _BYTES_A_LOGPROB


def run_headers(run: Run) -> list[tuple[bytes, bytes]]:
    told = {
        ARM_HEADER: quote(run.model, safe="/:@+ "),
        _REPLICA_HEADER: run.replica,
        _LEFT_OUT_HEADER: ", ".join(run.left_out),
    }
    return [(name, text.encode()) for name, text in told.items() if text]
