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
from guiderail.parsers.dialects.fields import invalid, quoted, read, required
from guiderail.parsers.dialects.responses.background import FINISHED, as_it_stands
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
    resolved: bytes | None = None
    """The request's items as they were found before, for a request that is read again."""


@dataclass(frozen=True)
class Asked:
    packed: Packed
    items: bytes | None
    """What to store with the response, if it is to be stored."""
    in_background: bool
    after: History | None = None
    size: int = 0

    async def record(self, response: ResponseObject) -> Record:
        assert self.items
        return await by_size(self.size, partial(_record, self.items, response))


class StoredResponses:
    def __init__(self, store: ResponseStore, owner: str) -> None:
        self._store = store
        self._owner = owner

    async def decode(self, body: Body, edit: Callable[[Json], Json] = dict) -> Packed:
        return self.saving(await self.read(body, edit))

    async def read(self, body: Body, edit: Callable[[Json], Json] = dict) -> Asked:
        fetched = None
        done = await body.decode(partial(_decode, edit, fetched))
        if isinstance(done, _Needs):
            fetched, most = await self._fetch_all(done, body.size)
            body = replace(body, size=most)
            done = await body.decode(partial(_decode, edit, fetched))
        assert not isinstance(done, _Needs)
        return replace(done, after=fetched.history if fetched else None, size=body.size)

    async def reread(self, response_id: str, body: Body) -> Asked:
        """The request of an unfinished response, even if those that it leans on are deleted."""
        if (own := await self._store.history(self._owner, response_id)) is None:
            message = "Redis has lost a part of this response's conversation."
            raise RequestError(message, code="internal_error", status=500)
        *earlier, items = own.turns
        body = replace(body, size=body.size + _cost(own.turns))
        fetched = _Fetched(replace(own, turns=earlier), [], 0, items)
        done = await body.decode(partial(_decode, dict, fetched))
        assert not isinstance(done, _Needs)
        return replace(done, size=body.size)

    def saving(self, asked: Asked) -> Packed:
        """With an encoder that stores its response at the end."""
        save = asked.items and partial(self._save, asked)
        return replace(asked.packed, encoder=partial(cast(Any, asked.packed.encoder), save=save))

    async def fetch(self, response_id: str) -> bytes:
        packed, status, error = await self._store.get_all(
            self._owner, response_id, "response", "status", "error"
        )
        if packed is None:
            raise _not_found("response", response_id, None, 404)
        size = zstandard.frame_content_size(packed)
        return await by_size(size, partial(_response, packed, (status or b"").decode(), error))

    async def input_items(self, response_id: str, query: ItemQuery) -> bytes:
        history = await self._store.history(self._owner, response_id)
        response = await self._store.get(self._owner, response_id, "response")
        if history is None or response is None:
            raise _not_found("response", response_id, None, 404)
        pieces = [*history.turns, response]
        page = partial(_input_page, query, history.status is None)
        return await Body(pieces, _cost(pieces), False).decode(page)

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
            if history.status:
                problem = f"names a response that is {history.status}, and so has no output"
                raise invalid("previous_response_id", problem)
            size = _grown(size, sum(map(zstandard.frame_content_size, history.turns)))
            extra = len(history.turns) * _BYTES_A_TURN
        for response_id, count in needs.referred.items():
            if (packed := await self._store.get(self._owner, response_id, "response")) is None:
                break  # `_decode` names the item.
            responses.append(packed)
            size = _grown(size, more := zstandard.frame_content_size(packed))
            extra += count * more
        return _Fetched(history, responses, size), size + extra

    async def _save(self, asked: Asked, response: ResponseObject) -> bool:
        try:
            record = await asked.record(response)
            await self._store.put(self._owner, response["id"], record, asked.after)
        except RequestError:
            return False
        return True


def _decode(edit: Callable[[Json], Json], fetched: _Fetched | None, body: Body) -> _Needs | Asked:
    request = read_responses_request(edit(body.json()))
    items, previous = request.items, request.previous_response_id
    references = {at: item for at, item in enumerate(items) if item.kind == "item_reference"}
    if fetched is None and (previous or references):
        holders = (response_holding(item.id or "") for item in references.values())
        return _Needs(previous and short(previous), Counter(filter(None, holders)))
    fetched = fetched or _Fetched(None, [], body.size)
    history = _items(fetched.history.turns, InputItem) if fetched.history else []
    known = {item.id: item for one in fetched.responses for item in _unpack(one, _Output).output}
    if fetched.resolved and references:
        found = _unpack(fetched.resolved, Items)
        known = {item.id: found[index] for index, item in references.items()}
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
    stored = None if request.store is False else to_json(items)
    return Asked(packed, stored, bool(request.background))


def _response(packed: bytes, status: str, error: bytes | None) -> bytes:
    response = zstandard.decompress(packed)
    return as_it_stands(response, status, error) if status not in ("", *FINISHED) else response


def _input_page(query: ItemQuery, with_output: bool, stored: Body) -> bytes:
    *turns, response = stored.pieces
    items = _items(turns, Json)
    written = len(_unpack(response, _Output).output) if with_output else 0
    return to_json(item_page(items[: len(items) - written], query))


def _record(earlier: bytes, response: ResponseObject) -> Record:
    """The two lists are joined as text, which other threads need not wait for."""
    later = to_json(read(response["output"], Items))
    comma = b"," if earlier != b"[]" != later else b""
    packer = zstandard.ZstdCompressor(1).compressobj(len(earlier) + len(comma) + len(later) - 2)
    pieces = packer.compress(memoryview(earlier)[:-1]), packer.compress(comma + later[1:])
    turn = b"".join([*pieces, packer.flush()])
    return {"response": zstandard.compress(to_json(response), 1), "turn": turn}


def _items(turns: list[bytes], kind: Any) -> list[Any]:
    return [item for turn in turns for item in _unpack(turn, list[kind])]


def _cost(pieces: list[bytes]) -> int:
    return sum(zstandard.frame_content_size(piece) + _BYTES_A_TURN for piece in pieces)


def _grown(size: int, more: int) -> int:
    limits.enforce(size + more, limits.BODY_BYTES, "bytes, with what it refers to", "input")
    return size + more


def _unpack(packed: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(zstandard.decompress(packed), type=kind)


def _not_found(what: str, given_id: str, param: str | None, status: int) -> RequestError:
    message = f"Nothing is stored as {quoted(given_id)} for this API key. It may have expired."
    return RequestError(message, param=param, code=f"{what}_not_found", status=status)
