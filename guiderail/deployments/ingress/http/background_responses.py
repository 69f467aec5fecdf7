"""The routes' part in background responses: beginning one, following it, and cancelling it."""

from collections.abc import Callable
from functools import partial

import zstandard
from starlette.responses import Response

from guiderail.deployments.ingress.background.ledger import Job, Ledger
from guiderail.deployments.ingress.background.writer import Work
from guiderail.deployments.ingress.background.writers import Writers
from guiderail.deployments.ingress.contract import Pipeline
from guiderail.deployments.ingress.http.bodies import Body, by_size
from guiderail.deployments.ingress.http.follower import Follower
from guiderail.deployments.ingress.http.gate import Visitor, json_response
from guiderail.deployments.ingress.http.reply import run_headers
from guiderail.deployments.ingress.http.response_store import ResponseStore, record_key
from guiderail.deployments.ingress.http.stored_responses import Asked, StoredResponses
from guiderail.deployments.ingress.http.watched import Headers
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import RequestError
from guiderail.parsers.dialects.fields import unsupported
from guiderail.parsers.dialects.responses.encoder import Identity

PATH = "/v1/responses"


class BackgroundResponses:
    def __init__(self, pipeline: Pipeline, settings: Callable[[], FrontSettings]) -> None:
        self._settings = settings
        self.store = ResponseStore(settings)
        self._ledger = Ledger(self.store.redis, settings)
        self.writers = Writers(self._ledger, pipeline, self._reread)

    async def begin(self, visitor: Visitor, asked: Asked, body: Body) -> Response:
        assert asked.items
        visitor.caller.entry.record.endpoint = PATH  # The gate notes it too late for an heir.
        stretches, logs = await self.store.log(visitor.owner, asked.after)
        job = Job(visitor.owner, visitor.caller, Identity.new(), body.many_values, logs)
        request, items = await by_size(asked.size, partial(_packed, body.pieces, asked.items))
        fields = {"request": request, "input": items, "stretches": stretches}
        response_id = job.identity.response_id
        key = record_key(visitor.owner, response_id)
        run, encoder = await self.writers.begin(key, job, _work(asked), fields)
        if asked.packed.stream:
            return self._follower(visitor, response_id, 0, run_headers(run))
        response = json_response(encoder.queued())
        response.raw_headers += run_headers(run)
        return response

    async def follow(self, visitor: Visitor, response_id: str, start: int) -> Response:
        if await self.store.get(visitor.owner, response_id, "status") is None:
            await self.stored(visitor.owner).fetch(response_id)
            raise unsupported("stream", "streaming a response that was not made with `background`")
        return self._follower(visitor, response_id, start)

    async def cancel(self, owner: str, response_id: str) -> bytes:
        in_background = await self._ledger.cancel(record_key(owner, response_id))
        response = await self.stored(owner).fetch(response_id)
        if not in_background:
            message = "Only a response that was made with `background` can be cancelled."
            raise RequestError(message, code="not_in_background")
        return response

    async def _reread(self, job: Job, request: bytes) -> Work:
        size = zstandard.frame_content_size(request)
        text = await by_size(size, partial(zstandard.decompress, request))
        body = Body([text], size, job.many_values)
        return _work(await self.stored(job.owner).reread(job.identity.response_id, body))

    def _follower(
        self, visitor: Visitor, response_id: str, start: int, headers: Headers = ()
    ) -> Response:
        read = partial(self._ledger.read, record_key(visitor.owner, response_id))
        fetch = partial(self.stored(visitor.owner).fetch, response_id)
        patience_s = self._settings().slow_reader_timeout_s
        return Follower(visitor.caller, patience_s, read, fetch, start, headers)

    def stored(self, owner: str) -> StoredResponses:
        return StoredResponses(self.store, owner)


def _work(asked: Asked) -> Work:
    return Work(asked.packed.generation, asked.packed.encoder, asked.record, asked.size)


def _packed(body: list[bytes], items: bytes) -> tuple[bytes, bytes]:
    return zstandard.compress(b"".join(body), 1), zstandard.compress(items, 1)
