"""Marks: short names for the openings of a prompt, by which an ingress finds them in caches.

A mark is a count of blocks above a checksum of the ids so far, so the greatest mark that two
prompts share says how much they have in common. A collision costs a prefill, never an answer.
"""

import zlib
from array import array
from collections.abc import Iterable, Sequence

BLOCK_TOKENS = 128
_BLOCK_BYTES = BLOCK_TOKENS * array("I").itemsize
CHECKSUM_BITS = 32


def marks_of(packed_ids: bytes, salt: str | None, known: Sequence[int] = ()) -> list[int]:
    """One for each whole block. `known` are those of an opening of the same ids."""
    ids, marks = memoryview(packed_ids), list(known)
    checksum = marks[-1] % (1 << CHECKSUM_BITS) if marks else zlib.crc32((salt or "").encode())
    for blocks in range(len(marks) + 1, len(ids) // _BLOCK_BYTES + 1):
        checksum = zlib.crc32(ids[(blocks - 1) * _BLOCK_BYTES : blocks * _BLOCK_BYTES], checksum)
        marks.append(blocks << CHECKSUM_BITS | checksum)
    return marks


def conversation_mark(name: str, opening: str, salt: str | None) -> int:
    """It counts no block. The opening parts an agent from its subagents, which share its name."""
    return zlib.crc32(repr((name, opening, salt)).encode())


def tokens_up_to(mark: int) -> int:
    return (mark >> CHECKSUM_BITS) * BLOCK_TOKENS


def pack_marks(marks: Iterable[int]) -> bytes:
    return array("Q", marks).tobytes()


def unpack_marks(packed: bytes) -> frozenset[int]:
    return frozenset(array("Q", packed))
