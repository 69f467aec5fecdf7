"""The Responses API's state: what one API key has stored, and requests that lean on it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import msgspec
import zstandard

from guiderail import limits
from guiderail.deployments.ingress.http.bodies import Body, Packed, by_size, pack, short
from guiderail.deployments.ingress.http.response_store import History, Record, ResponseStore
from guiderail.errors import RequestError
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import to_json
from guiderail.parsers.dialects.fields import quoted, read, required
from guiderail.parsers.dialects.responses.decoder import decode_responses, read_responses_request
from guiderail.parsers.dialects.responses.encoder import ResponseObject, response_holding
from guiderail.parsers.dialects.responses.items import InputItem
from guiderail.parsers.dialects.responses.side_routes import ItemQuery, item_page

T = TypeVar("T")
Items = list[InputItem]

# Unpacking a turn, however short, takes about as long as decoding this many bytes.
_BYTES_A_TURN = 1000


class _Output(msgspec.Struct):
    output: list[InputItem]


@dataclass(frozen=True)
class _Needs:
    """The stored responses that a request leans on."""

    previous: str | None
    referred: Counter[str]
    """Each with how many of its items are referred to."""


@dataclass(frozen=True)
class _Fetched:
    """What a request needs, still packed."""

    history: History | None
    responses: list[bytes]
    size: int
    """Unpacked, and with the body."""


class StoredResponses:
    def __init__(self, store: ResponseStore, owner: str) -> None:
        self._store = store
        self._owner = owner

    async def decode(self, body: Body, edit: Callable[[Json], Json] = dict) -> Packed:
        fetched = None
        done = await body.decode(partial(_decode, edit, fetched))
        if isinstance(done, _Needs):
            fetched, most = await self._fetch_all(done, body.size)
            body = replace(body, size=most)
            done = await body.decode(partial(_decode, edit, fetched))
        assert not isinstance(done, _Needs)
        packed, items = done
        save = items and partial(self._save, fetched.history if fetched else None, items, body.size)
        return replace(packed, encoder=partial(cast(Any, packed.encoder), save=save))

    async def fetch(self, response_id: str) -> bytes:
        packed = await self._store.get(self._owner, response_id, "response")
        if packed is None:
            raise _not_found("response", response_id, None, 404)
        size = zstandard.frame_content_size(packed)
        return await by_size(size, partial(zstandard.decompress, packed))

    async def input_items(self, response_id: str, query: ItemQuery) -> bytes:
        history = await self._store.history(self._owner, response_id)
        response = await self._store.get(self._owner, response_id, "response")
        if history is None or response is None:
            raise _not_found("response", response_id, None, 404)
        pieces = [*history.turns, response]
        size = sum(zstandard.frame_content_size(piece) + _BYTES_A_TURN for piece in pieces)
        return await Body(pieces, size, False).decode(partial(_input_page, query))

    async def delete(self, response_id: str) -> None:
        if not await self._store.delete(self._owner, response_id):
            raise _not_found("response", response_id, None, 404)

    async def _fetch_all(self, needs: _Needs, size: int) -> tuple[_Fetched, int]:
        """Also gives the size that decoding it may cost, as references may repeat."""
        history, responses, extra = None, [], 0
        if needs.previous:
            history = await self._store.history(self._owner, needs.previous)
            if history is None:
                raise _not_found("previous_response", needs.previous, "previous_response_id", 400)
            size = _grown(size, sum(map(zstandard.frame_content_size, history.turns)))
            extra = len(history.turns) * _BYTES_A_TURN
        for response_id, count in needs.referred.items():
            if (packed := await self._store.get(self._owner, response_id, "response")) is None:
                break  # `_decode` names the item.
            responses.append(packed)
            size = _grown(size, more := zstandard.frame_content_size(packed))
            extra += count * more
        return _Fetched(history, responses, size), size + extra

    async def _save(
        self, after: History | None, items: bytes, size: int, response: ResponseObject
    ) -> bool:
        try:
            record = await by_size(size, partial(_record, items, response))
            await self._store.put(self._owner, response["id"], record, after)
        except RequestError:
            return False
        return True


def _decode(
    edit: Callable[[Json], Json], fetched: _Fetched | None, body: Body
) -> _Needs | tuple[Packed, bytes | None]:
    """Also gives the items to store with the response, if it is to be stored."""
    request = read_responses_request(edit(body.json()))
    items, previous = request.items, request.previous_response_id
    references = {at: item for at, item in enumerate(items) if item.kind == "item_reference"}
    if fetched is None and (previous or references):
        holders = (response_holding(item.id or "") for item in references.values())
        return _Needs(previous and short(previous), Counter(filter(None, holders)))
    fetched = fetched or _Fetched(None, [], body.size)
    history = _items(fetched.history.turns, InputItem) if fetched.history else []
    known = {item.id: item for one in fetched.responses for item in _unpack(one, _Output).output}
    size = fetched.size
    for index, reference in references.items():
        param = f"input[{index}].id"
        if (item_id := required(reference.id, param)) not in known:
            raise _not_found("item", item_id, param, 400)
        items[index] = known[item_id]
        size = _grown(size, len(to_json(known[item_id])))
    request.input = items
    if request.metadata:  # It is only echoed, which as text costs no more than a copy.
        request.metadata = cast(Any, msgspec.Raw(to_json(request.metadata)))
    packed = pack(decode_responses(request, history), body.huge)
    return packed, None if request.store is False else to_json(items)


def _input_page(query: ItemQuery, stored: Body) -> bytes:
    *turns, response = stored.pieces
    items = _items(turns, Json)
    return to_json(item_page(items[: len(items) - len(_unpack(response, _Output).output)], query))


def _record(earlier: bytes, response: ResponseObject) -> Record:
    """The two lists are joined as text, which other threads need not wait for."""
    later = to_json(read(response["output"], Items))
    comma = b"," if earlier != b"[]" != later else b""
    packer = zstandard.ZstdCompressor(1).compressobj(len(earlier) + len(comma) + len(later) - 2)
    pieces = packer.compress(memoryview(earlier)[:-1]), packer.compress(comma + later[1:])
    return {"response": _pack(response), "turn": b"".join([*pieces, packer.flush()])}


def _items(turns: list[bytes], kind: Any) -> list[Any]:
    return [item for turn in turns for item in _unpack(turn, list[kind])]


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
