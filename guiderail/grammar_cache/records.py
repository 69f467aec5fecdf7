"""The values kept in the cache.

A value is a format mark and one checksummed zstd frame of msgpack. Releases share a Redis during
an upgrade, so a record grows only at its end, by fields with defaults.
"""

from typing import TypeVar

import msgspec
import zstandard

from guiderail.grammar_cache.constraint import Constraint

MAX_PACKED_BYTES = 16 << 20
MAX_UNPACKED_BYTES = 256 << 20

_MARK = b"GRG1"


class Limits(msgspec.Struct, frozen=True, array_like=True):
    """What one compile may take."""

    timeout_s: float
    memory_mb: int


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """The verdict on a constraint, with its source and its cost."""

    key: str
    constraint: Constraint
    limits: Limits
    compile_s: float = 0
    refusal: str | None = None
    has_compiled_form: bool = False


class CompiledForm(msgspec.Struct, frozen=True, array_like=True):
    """Stored apart from its entry, so that reading a verdict never moves megabytes."""

    key: str
    json: str


Record = TypeVar("Record", Entry, CompiledForm)


def pack(record: Entry | CompiledForm) -> bytes | None:
    """None for a record that is too large to keep."""
    plain = msgspec.msgpack.encode(record)
    if len(plain) > MAX_UNPACKED_BYTES:
        return None
    packed = _MARK + zstandard.ZstdCompressor(write_checksum=True).compress(plain)
    return packed if len(packed) <= MAX_PACKED_BYTES else None


def unpack(kind: type[Record], key: str, packed: bytes | None) -> Record | None:
    """None for a value that is absent, damaged, of another format, or written for another key."""
    if packed is None or not packed.startswith(_MARK):
        return None
    frame = packed[len(_MARK) :]
    try:
        header = zstandard.get_frame_parameters(frame)
        if not header.has_checksum or header.content_size > MAX_UNPACKED_BYTES:
            return None
        record = msgspec.msgpack.decode(zstandard.decompress(frame), type=kind)
    except (zstandard.ZstdError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    return record if record.key == key else None
