"""The Responses API's state: what one API key has stored, and requests that lean on it.

A record holds the whole conversation, so continuing it takes one read, and outlives the expiry
of the responses before it.
"""

from functools import partial
from typing import Any

import msgspec
import zstandard

from guiderail import limits
from guiderail.deployments.ingress.api.bodies import by_size
from guiderail.deployments.ingress.api.response_store import Field, Record, ResponseStore
from guiderail.deployments.ingress.dialects.encoding import Decoded, to_json
from guiderail.deployments.ingress.dialects.fields import quoted, read, required
from guiderail.deployments.ingress.dialects.responses.decoder import (
    ResponsesRequest,
    decode_responses,
)
from guiderail.deployments.ingress.dialects.responses.encoder import (
    ResponseObject,
    response_holding,
)
from guiderail.deployments.ingress.dialects.responses.items import InputItem
from guiderail.errors import RequestError


class _Output(msgspec.Struct):
    output: list[InputItem]


class StoredResponses:
    """Serves one request."""

    def __init__(self, store: ResponseStore, owner: str) -> None:
        self._store = store
        self._owner = owner
        self._size = 0

    async def decode(self, request: ResponsesRequest, body_size: int) -> Decoded:
        self._size = body_size
        history: list[InputItem] = []
        if previous := request.previous_response_id:
            history = await self._load(previous, "items", list[InputItem])
            if history is None:
                raise _not_found("previous_response", previous, "previous_response_id", 400)
        items = request.input = await self._resolved(request.items)
        save = partial(self._save, [*history, *items])
        return await by_size(self._size, partial(decode_responses, request, history, save))

    async def fetch(self, response_id: str) -> bytes:
        packed = await self._store.get(self._owner, response_id, "response")
        if packed is None:
            raise _not_found("response", response_id, None, 404)
        size = zstandard.frame_content_size(packed)
        return await by_size(size, partial(zstandard.decompress, packed))

    async def delete(self, response_id: str) -> None:
        if not await self._store.delete(self._owner, response_id):
            raise _not_found("response", response_id, None, 404)

    async def _resolved(self, items: list[InputItem]) -> list[InputItem]:
        """With each reference replaced by the stored output item that it names."""
        known: dict[str | None, InputItem] = {}
        resolved = list(items)
        for index, item in enumerate(items):
            if item.kind != "item_reference":
                continue
            param = f"input[{index}].id"
            item_id = required(item.id, param)
            if item_id not in known and (response_id := response_holding(item_id)):
                stored = await self._load(response_id, "response", _Output)
                known |= {found.id: found for found in stored.output} if stored else {}
            if item_id not in known:
                raise _not_found("item", item_id, param, 400)
            resolved[index] = known[item_id]
            self._grow(len(to_json(known[item_id])))
        return resolved

    async def _load(self, response_id: str, field: Field, kind: Any) -> Any:
        packed = await self._store.get(self._owner, response_id, field)
        if packed is None:
            return None
        size = zstandard.frame_content_size(packed)
        self._grow(size)
        return await by_size(
            size, lambda: msgspec.json.decode(zstandard.decompress(packed), type=kind)
        )

    def _grow(self, size: int) -> None:
        self._size += size
        limits.enforce(self._size, limits.BODY_BYTES, "bytes, with what it refers to", "input")

    async def _save(self, earlier: list[InputItem], response: ResponseObject) -> bool:
        def record() -> Record:
            items = [*earlier, *read(response["output"], list[InputItem])]
            return {"response": _pack(response), "items": _pack(items)}

        try:
            await self._store.put(self._owner, response["id"], await by_size(self._size, record))
        except RequestError:
            return False
        return True


def _pack(document: object) -> bytes:
    return zstandard.compress(to_json(document), 1)


def _not_found(what: str, given_id: str, param: str | None, status: int) -> RequestError:
    message = f"Nothing is stored as {quoted(given_id)} for this API key. It may have expired."
    return RequestError(message, param=param, code=f"{what}_not_found", status=status)
