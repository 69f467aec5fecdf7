"""The Responses API's state: what one API key has stored, and requests that lean on it.

A record holds the whole conversation, so continuing it takes one read, and outlives the expiry
of the responses before it.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import msgspec
import zstandard

from guiderail import limits
from guiderail.deployments.ingress.child import Sealed, in_child
from guiderail.deployments.ingress.http.bodies import HUGE_BYTES, by_size
from guiderail.deployments.ingress.http.response_store import Field, Record, ResponseStore
from guiderail.deployments.ingress.http.sealing import seal_decoded, short
from guiderail.errors import RequestError
from guiderail.parsers.dialects.encoding import Decoded, to_json
from guiderail.parsers.dialects.fields import quoted, read, required
from guiderail.parsers.dialects.responses.decoder import (
    ResponsesRequest,
    decode_responses,
)
from guiderail.parsers.dialects.responses.encoder import (
    ResponseObject,
    response_holding,
)
from guiderail.parsers.dialects.responses.items import InputItem

T = TypeVar("T")
Items = list[InputItem]


class _Output(msgspec.Struct):
    output: list[InputItem]


@dataclass(frozen=True)
class SealedRequest:
    """A huge request, with the ids of the stored responses that it leans on."""

    request: Sealed[ResponsesRequest]
    previous: str | None
    referred: list[str]

    @classmethod
    def of(cls, request: ResponsesRequest) -> "SealedRequest":
        return cls(Sealed(request), *_leans_on(request))


@dataclass(frozen=True)
class _Fetched:
    """What a request leans on, still packed."""

    history: bytes | None
    responses: list[bytes]
    size: int
    """Unpacked, and with the body."""


class StoredResponses:
    """Serves one request."""

    def __init__(self, store: ResponseStore, owner: str, seals: bool = False) -> None:
        self._store = store
        self._owner = owner
        self._seals = seals
        self._size = 0

    async def decode(self, request: ResponsesRequest | SealedRequest, body_size: int) -> Decoded:
        self._size = body_size
        if isinstance(request, SealedRequest):
            fetched = await self._fetch_all(request.previous, request.referred)
            return await self._decode_huge(request.request, fetched)
        fetched = await self._fetch_all(*_leans_on(request))
        if self._seals and fetched.size > HUGE_BYTES:
            return await self._decode_huge(request, fetched)
        history, items, self._size = await by_size(fetched.size, partial(_expand, request, fetched))
        if self._seals and self._size > HUGE_BYTES:
            return await self._decode_huge(request, fetched)
        request.input = items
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

    async def _fetch_all(self, previous: str | None, referred: list[str]) -> _Fetched:
        history = await self._load(previous, "items") if previous else None
        if previous and history is None:
            raise _not_found("previous_response", previous, "previous_response_id", 400)
        responses = []
        for response_id in referred:
            if (packed := await self._load(response_id, "response")) is None:
                break  # `_expand` names the item.
            responses.append(packed)
        return _Fetched(history, responses, self._size)

    async def _load(self, response_id: str, field: Field) -> bytes | None:
        packed = await self._store.get(self._owner, response_id, field)
        if packed is not None:
            self._size = _grown(self._size, zstandard.frame_content_size(packed))
        return packed

    async def _decode_huge(
        self, request: ResponsesRequest | Sealed[ResponsesRequest], fetched: _Fetched
    ) -> Decoded:
        decoded, to_save = await in_child(_decode_sealed, request, fetched)
        encoder: Any = decoded.encoder
        save = to_save and partial(self._save, to_save)
        return replace(decoded, encoder=partial(encoder, save=save))

    async def _save(self, earlier: Items | Sealed[Items], response: ResponseObject) -> bool:
        make = partial(_record, earlier, response)
        try:
            record = await (
                in_child(make) if isinstance(earlier, Sealed) else by_size(self._size, make)
            )
            await self._store.put(self._owner, response["id"], record)
        except (RequestError, ChildProcessError):
            return False
        return True


def _leans_on(request: ResponsesRequest) -> tuple[str | None, list[str]]:
    """The previous response, and those that hold the items that it refers to."""
    references = (item.id for item in request.items if item.kind == "item_reference" and item.id)
    previous = request.previous_response_id
    referred = dict.fromkeys(filter(None, map(response_holding, references)))
    return previous and short(previous), list(referred)


def _expand(request: ResponsesRequest, fetched: _Fetched) -> tuple[Items, Items, int]:
    """The history, the input with each reference replaced by its item, and the size of it all."""
    history = _unpack(fetched.history, Items) if fetched.history else []
    outputs = (_unpack(packed, _Output).output for packed in fetched.responses)
    known = {item.id: item for output in outputs for item in output}
    items, size = list(request.items), fetched.size
    for index, item in enumerate(items):
        if item.kind == "item_reference":
            param = f"input[{index}].id"
            item_id = required(item.id, param)
            if item_id not in known:
                raise _not_found("item", item_id, param, 400)
            items[index] = known[item_id]
            size = _grown(size, len(to_json(known[item_id])))
    return history, items, size


def _decode_sealed(
    sent: ResponsesRequest | Sealed[ResponsesRequest], fetched: _Fetched
) -> tuple[Decoded, Sealed[Items] | None]:
    """Also returns the items to store with the response, if it is to be stored."""
    request = sent.open() if isinstance(sent, Sealed) else sent
    history, items, _ = _expand(request, fetched)
    request.input = items
    if request.metadata:  # It is only echoed, which as text costs no more than a copy.
        request.metadata = cast(Any, msgspec.Raw(to_json(request.metadata)))
    decoded = seal_decoded(decode_responses(request, history))
    return decoded, None if request.store is False else Sealed([*history, *items])


def _record(earlier: Items | Sealed[Items], response: ResponseObject) -> Record:
    items = earlier.open() if isinstance(earlier, Sealed) else earlier
    return {"response": _pack(response), "items": _pack([*items, *read(response["output"], Items)])}


def _grown(size: int, more: int) -> int:
    limits.enforce(size + more, limits.BODY_BYTES, "bytes, with what it refers to", "input")
    return size + more


def _unpack(packed: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(zstandard.decompress(packed), type=kind)


def _pack(document: object) -> bytes:
    return zstandard.compress(to_json(document), 1)


def _not_found(what: str, given_id: str, param: str | None, status: int) -> RequestError:
    message = f"Nothing is stored as {quoted(given_id)} for this API key. It may have expired."
    return RequestError(message, param=param, code=f"{what}_not_found", status=status)
