"""The replies of `/tokenize` and `/detokenize`, written in slices since they may be huge."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from starlette.responses import Response, StreamingResponse

from guiderail.deployments.ingress.contract import Tokenized
from guiderail.parsers.dialects.encoding import to_json

Spell = Callable[[Sequence[int]], Awaitable[list[bytes]]]

_SLICE_IDS = 8192
_JSON = "application/json"


async def tokens_reply(tokenized: Tokenized, spell: Spell | None) -> Response:
    """A TokenizeResponse."""
    token_ids = tokenized.token_ids
    head = to_json({"count": len(token_ids), "max_model_len": tokenized.max_model_len})
    numbers: list[bytes] = []
    strings: list[bytes] = []
    async for some in _slices(token_ids):
        comma = b"," if numbers else b""
        numbers.append(comma + _inside(some))
        if spell:
            strings.append(comma + _inside([s.decode(errors="replace") for s in await spell(some)]))
    spellings = [b"[", *strings, b"]"] if spell else [b"null"]
    pieces = [head[:-1], b',"tokens":[', *numbers, b'],"token_strs":', *spellings, b"}"]
    return _reply(pieces, len(token_ids))


async def text_reply(token_ids: Sequence[int], spell: Spell) -> Response:
    """A DetokenizeResponse."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    text = [_inside(decode(b"".join(await spell(some)))) async for some in _slices(token_ids)]
    return _reply([b'{"prompt":"', *text, _inside(decode(b"", True)), b'"}'], len(token_ids))


async def _slices(token_ids: Sequence[int]) -> AsyncIterator[list[int]]:
    """One at least, so that the model's name is always looked up."""
    for start in range(0, len(token_ids) or 1, _SLICE_IDS):
        if start:
            await asyncio.sleep(0)
        yield list(token_ids[start : start + _SLICE_IDS])


def _inside(value: object) -> bytes:
    """Its JSON without the brackets or quotes."""
    return to_json(value)[1:-1]


def _reply(pieces: list[bytes], ids: int) -> Response:
    if ids <= _SLICE_IDS:
        return Response(b"".join(pieces), media_type=_JSON)
    length = {"content-length": str(sum(map(len, pieces)))}
    return StreamingResponse(pieces, headers=length, media_type=_JSON)
