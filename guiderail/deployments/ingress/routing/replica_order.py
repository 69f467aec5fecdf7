"""Which engine replica a turn goes to: filter, score, pick. Nothing here changes the view."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from guiderail.deployments.claims import PLAIN, Claim
from guiderail.deployments.ingress.routing.placement import cheapest
from guiderail.deployments.ingress.routing.view import Outline, PoolView, ReplicaView

# A replica is much busier once it has this many requests, and a quarter, more than the idlest.
_SPARE_REQUESTS = 4
_SPARE_SHARE = 1.25


class Need(NamedTuple):
    """All that filters and scores know of a turn."""

    now: float
    conversation: str
    table_digest: str
    resumed: bool = False
    spared: str | None = None
    failed: Collection[str] = ()
    declined: Mapping[str, str] = {}
    """The reasons that replicas gave just now, which are newer than the view."""
    prompt: Outline = Outline()
    claim: Claim = PLAIN


def _is_full(replica: ReplicaView, need: Need) -> bool:
    return not (need.resumed or replica.room(need.now) or replica.owed(need.claim))


FILTERS: dict[str, Callable[[ReplicaView, Need], bool]] = {
    "down": lambda replica, need: not replica.is_up(need.now),
    "stalled": lambda replica, need: replica.is_stalled(need.now),
    "stale": lambda replica, need: not replica.has_files(need.table_digest),
    "spared": lambda replica, need: replica.name == need.spared,
    "full": _is_full,
}
"""The first that holds is the reason why a replica cannot take the turn."""

REASONS_TO_MOVE = (*FILTERS, "busy", "gone")

SCORES: list[Callable[[ReplicaView, Need], float]] = [
    lambda replica, need: not replica.is_fresh(need.now),
    lambda replica, need: replica.name in need.failed,
    lambda replica, need: need.resumed and replica.would_queue(need.claim),
]
"""Lower is better, and each only breaks the ties of those before it. Cost comes last."""


def pick(replicas: Iterable[ReplicaView], need: Need) -> ReplicaView | set[str]:
    """The best replica, or else the reasons why none can take the turn."""
    reasons: set[str] = set()
    by_score: dict[tuple[float, ...], list[ReplicaView]] = {}
    for replica in replicas:
        if reason := _reason_against(replica, need):
            reasons.add(reason)
        else:
            scores = tuple(score(replica, need) for score in SCORES)
            by_score.setdefault(scores, []).append(replica)
    if not by_score:
        return reasons
    cheap = cheapest(by_score[min(by_score)], need.prompt, need.now, need.claim)
    too_busy = much_busier(one.load for one in cheap)
    ranked = sorted(
        cheap, key=lambda one: tie_rank(one.name, one.load, need.conversation, too_busy)
    )
    homes = (one for one in ranked if one.is_home_of(need.prompt, need.now))
    return next((one for one in homes if one.load < too_busy), ranked[0])


def reason_for_move(pool: PoolView, chosen: ReplicaView, need: Need) -> str | None:
    """Why a conversation leaves the replica that holds it. None if it stays, or is new."""
    if chosen.is_home_of(need.prompt, need.now):
        return None
    if homes := pool.homes_of(need.prompt, need.now):
        return _reason_against(homes[0], need) or "busy"
    has_lost_home = any(one.is_home_of(need.prompt, need.now) for one in pool.departed)
    return "gone" if has_lost_home else None


def _reason_against(replica: ReplicaView, need: Need) -> str | None:
    against = (reason for reason, holds in FILTERS.items() if holds(replica, need))
    return next(against, need.declined.get(replica.name))


def much_busier(loads: Iterable[int]) -> float:
    return min(loads, default=0) * _SPARE_SHARE + _SPARE_REQUESTS


def tie_rank(replica: str, load: int, conversation: str, too_busy: float) -> tuple[int, bytes]:
    """Breaks ties in cost: by a hash, but the much busier later.

    Every ingress ranks replicas alike for one conversation (rendezvous hashing), with no state
    to share, and a replica that comes or goes moves only its own share.
    """
    draw = hashlib.blake2b(f"{conversation}\n{replica}".encode(), digest_size=8).digest()
    return load if load >= too_busy else 0, draw
