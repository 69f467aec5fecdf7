"""What the pool and its child processes say to each other: msgpack, each after its length."""

import socket
import struct
from typing import TypeVar

import msgspec

from guiderail.grammar_cache.constraint import Constraint
from guiderail.grammar_cache.records import Limits
from guiderail.grammar_cache.token_table import TokenTable

LENGTH = struct.Struct("!I")

# The fork server takes one of these bytes at a time, with the socket for the talk that follows.
FORK = b"F"
SET_TABLES = b"T"

Message = TypeVar("Message")


class Tables(msgspec.Struct):
    """Every vocabulary to hold from now on, by digest. None stands for one that is held already."""

    by_digest: dict[str, TokenTable | None]


class Ready(msgspec.Struct):
    pid: int


class Job(msgspec.Struct, frozen=True):
    key: str
    table_digest: str
    constraint: Constraint
    limits: Limits


class Verdict(msgspec.Struct, frozen=True):
    compile_s: float
    """Processor time, as are all of a child's times."""
    refusal: str | None = None
    export_bytes: int = 0
    export_s: float = 0
    """Estimates of what xgrammar would write for this grammar, and how long that would take."""


class ExportOrder(msgspec.Struct):
    """The pool's answer to every verdict."""

    wanted: bool


class Export(msgspec.Struct):
    packed: bytes | None
    """The compiled form, unless it is too large or loads too slowly to be worth keeping."""


def framed(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def receive(channel: socket.socket, kind: type[Message]) -> Message:
    """Blocks. Raises EOFError once the other side has gone."""
    (length,) = LENGTH.unpack(_exactly(channel, LENGTH.size))
    return msgspec.msgpack.decode(_exactly(channel, length), type=kind)


def _exactly(channel: socket.socket, length: int) -> bytearray:
    received = bytearray()
    while len(received) < length:
        if not (part := channel.recv(min(length - len(received), 1 << 20))):
            raise EOFError
        received += part
    return received
