"""Takes in a request's body, and works on a large one away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from guiderail import limits
from guiderail.deployments.ingress.child import in_child
from guiderail.errors import RequestError
from guiderail.parsers.dialects.client_json import Json, parse_body

T = TypeVar("T")
Light = TypeVar("Light")

_INLINE_BYTES = 1 << 17
HUGE_BYTES = 8 * limits.MIB
# Stands for the number of values, those in a call's arguments included.
_HUGE_COMMAS = 200_000

# Each further thread would take the interpreter from the loop, and add no speed. Huge bodies
# have a thread of their own so that an agent's ordinary turn never queues behind one.
_large_lane = ThreadPoolExecutor(1, "large-bodies")
_huge_lane = ThreadPoolExecutor(1, "huge-bodies")


async def by_size(size: int, work: Callable[[], T]) -> T:
    """Does work whose cost goes with `size` bytes: at once if that is small."""
    if size <= _INLINE_BYTES:
        return work()
    lane = _huge_lane if size > HUGE_BYTES else _large_lane
    return await asyncio.get_running_loop().run_in_executor(lane, work)


async def _receive(request: Request) -> tuple[list[bytes], int]:
    """The pieces of the body, and their size."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise RequestError("Content-Encoding is not supported: send plain JSON.", status=415)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _enforce_size(int(declared[:20]))
    pieces, size = [], 0
    async for piece in request.stream():
        size += len(piece)
        _enforce_size(size)
        pieces.append(piece)
    return pieces, size


async def decode_sized_body(
    request: Request, decode: Callable[[Json], T], seal: Callable[[T], Light] | None = None
) -> tuple[T | Light, int]:
    """With `seal`, a huge body is decoded in a child process, and comes back as that leaves it."""
    pieces, size = await _receive(request)
    if seal and (size > HUGE_BYTES or _has_many_values(pieces, size)):
        return await in_child(_sealed, pieces, decode, seal), size
    return await by_size(size, lambda: decode(parse_body(b"".join(pieces)))), size


async def decode_body(
    request: Request, decode: Callable[[Json], T], seal: Callable[[T], T] | None = None
) -> T:
    return (await decode_sized_body(request, decode, seal))[0]


def _has_many_values(pieces: list[bytes], size: int) -> bool:
    return size > _HUGE_COMMAS and sum(piece.count(b",") for piece in pieces) > _HUGE_COMMAS


def _sealed(pieces: list[bytes], decode: Callable[[Json], T], seal: Callable[[T], Light]) -> Light:
    raw = b"".join(pieces)
    pieces.clear()
    return seal(decode(parse_body(raw)))


def _enforce_size(size: int) -> None:
    limits.enforce(size, limits.BODY_BYTES, "bytes", None, status=413)
