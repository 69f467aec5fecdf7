"""Whose a turn is, and how many of a replica's places are owed to it."""

from collections.abc import Mapping

import msgspec

CLAIM_ARGUMENT = "guiderail_claim"
"""Carries a claim to our scheduler, among vLLM's `extra_args`."""


class Claim(msgspec.Struct, frozen=True, array_like=True):
    """The turns of one claim share a part of each pool. As a message, it grows only at its end."""

    tenant: str | None = None
    share: float = 1.0
    is_batch: bool = False


PLAIN = Claim()


def places_owed(claim: Claim, held: Mapping[Claim, int], places: int) -> float:
    """Its part among those that hold any. A claim with fewer is admitted also to a full replica.

    Batch work divides what the rest leaves, and is owed one place so that it cannot starve.
    """
    others = {other: turns for other, turns in held.items() if turns > 0 and other != claim}
    if claim.is_batch:
        places -= sum(turns for other, turns in others.items() if not other.is_batch)
    rivals = sum(other.share for other in others if other.is_batch == claim.is_batch)
    return max(1, places * (claim.share / (claim.share + rivals)))


def has_place(claim: Claim, held: Mapping[Claim, int], places: int) -> bool:
    return sum(held.values()) < places or held.get(claim, 0) < places_owed(claim, held, places)
