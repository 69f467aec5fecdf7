"""Marks: short names for the openings of a prompt, by which an ingress finds them in caches.

A mark is a count of blocks above a checksum of the ids so far, so the greatest mark that two
prompts share says how much they have in common. A collision costs a prefill, never an answer.
"""

import hashlib
import zlib
from array import array
from collections.abc import Iterable

import numpy as np

BLOCK_TOKENS = 128
CHECKSUM_BITS = 32


def marks_of(packed_ids: bytes, salt: str | None) -> list[int]:
    """One for each whole block. The checksum weighs each id by its place and by the salt."""
    ids = np.frombuffer(packed_ids, np.uint32)
    if not (count := len(ids) // BLOCK_TOKENS):
        return []
    drawn = hashlib.shake_128((salt or "").encode()).digest(BLOCK_TOKENS * ids.itemsize)
    weights, blocks = np.frombuffer(drawn, np.uint32) | 1, np.arange(1, count + 1, dtype=np.uint32)
    sums = np.einsum("bt,t->b", ids[: count * BLOCK_TOKENS].reshape(count, -1), weights)
    checksums = np.cumsum(sums * (2 * blocks + 1), dtype=np.uint32) + weights[0]
    marks: list[int] = (blocks.astype(np.uint64) << CHECKSUM_BITS | checksums).tolist()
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
