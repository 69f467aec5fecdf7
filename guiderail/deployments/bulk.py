"""Keeps the work on a large message from pausing the streams of its process.

msgspec copies bytes with the interpreter held, for 1 ms a MiB. NumPy and Ray's object store leave
it free. So what is large stays out of the encoder and the decoder, and the wire format is the same.
"""

import asyncio
import secrets
import sys
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy
from msgspec.structs import astuple, replace

from guiderail import limits
from guiderail.deployments import messages
from guiderail.deployments.messages import EngineRequest, Prepared, Refusal

Payload = bytes | numpy.ndarray
"""Ray hands an array over without a copy, and bytes with one."""

GAP: Any = msgspec.Raw(secrets.token_bytes(16))
"""Holds a place in a message. No client can know it."""

_BIN_32 = b"\xc6"
_SWITCH_INTERVAL_S = 0.0005


class _PreparedInPlace(Prepared, frozen=True, tag=1):
    """Only for decoding, since a struct equals none of another class."""

    images: tuple[memoryview, ...] = ()  # type: ignore[assignment]


class _RequestInPlace(EngineRequest, frozen=True):
    prepared: _PreparedInPlace


_replies_in_place = msgspec.msgpack.Decoder[Prepared | Refusal](_PreparedInPlace | Refusal)
_requests_in_place = msgspec.msgpack.Decoder[EngineRequest](_RequestInPlace)


def favour_the_loop() -> None:
    """After each system call, an event loop would wait 5 ms for a busy thread to give way."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)


async def filled(message: msgspec.Struct, fillings: Sequence[Sequence[bytes]]) -> Payload:
    """The encoded message, with the pieces of a filling in each GAP."""
    head, *tails = messages.encode(message).split(GAP)
    pieces = [head]
    for filling, tail in zip(fillings, tails, strict=True):
        pieces += *filling, tail
    if sum(map(len, pieces)) <= limits.HUGE_BYTES:
        return b"".join(pieces)
    arrays = [numpy.frombuffer(piece, "B") for piece in pieces]
    return await asyncio.to_thread(numpy.concatenate, arrays)


async def encode(message: Prepared | EngineRequest) -> Payload:
    prepared = message if isinstance(message, Prepared) else message.prepared
    if not prepared.images:
        return messages.encode(message)
    hollow = replace(prepared, images=(GAP,) * len(prepared.images))
    files = [(_BIN_32, len(file).to_bytes(4), file) for file in prepared.images]
    return await filled(hollow if message is prepared else replace(message, prepared=hollow), files)


async def decode_reply(payload: Payload) -> Prepared | Refusal:
    """An array's images are views of a copy, as a turn must not keep it in the object store."""
    if isinstance(payload, bytes):
        return messages.prepare_replies.decode(payload)
    reply = _replies_in_place.decode((await asyncio.to_thread(payload.copy)).data)
    return reply if isinstance(reply, Refusal) else Prepared(*astuple(reply))


def decode_request(payload: Payload) -> EngineRequest:
    """An array's images are views of it."""
    if isinstance(payload, bytes):
        return messages.engine_requests.decode(payload)
    request_id, prepared, *rest = astuple(_requests_in_place.decode(payload.data))
    return EngineRequest(request_id, Prepared(*astuple(prepared)), *rest)
