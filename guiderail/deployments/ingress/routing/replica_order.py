"""Which engine replica a turn goes to: filter, score, pick. Nothing here changes the view."""

import hashlib
import random
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from guiderail.deployments.ingress.routing.view import ReplicaView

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


def _would_queue_a_resumed_turn(replica: ReplicaView, need: Need) -> bool:
    report = replica.report
    return need.resumed and report is not None and replica.load >= report.max_running


FILTERS: dict[str, Callable[[ReplicaView, Need], bool]] = {
    "down": lambda replica, need: not replica.is_up(need.now),
    "stale": lambda replica, need: not replica.has_files(need.table_digest),
    "spared": lambda replica, need: replica.name == need.spared,
    "full": lambda replica, need: not need.resumed and not replica.room(need.now),
}
"""The first that holds is the reason why a replica cannot take the turn."""

SCORES: list[Callable[[ReplicaView, Need], float]] = [
    lambda replica, need: not replica.is_fresh(need.now),
    lambda replica, need: replica.name in need.failed,
    _would_queue_a_resumed_turn,
]
"""Lower is better, and each only breaks the ties of those before it."""


def pick(replicas: Iterable[ReplicaView], need: Need) -> ReplicaView | set[str]:
    """The best replica, or else the reasons why none can take the turn."""
    reasons: set[str] = set()
    by_score: dict[tuple[float, ...], dict[str, ReplicaView]] = {}
    for replica in replicas:
        against = (reason for reason, holds in FILTERS.items() if holds(replica, need))
        if reason := next(against, need.declined.get(replica.name)):
            reasons.add(reason)
        else:
            scores = tuple(score(replica, need) for score in SCORES)
            by_score.setdefault(scores, {})[replica.name] = replica
    if not by_score:
        return reasons
    best = by_score[min(by_score)]
    loads = {name: replica.load for name, replica in best.items()}
    return best[order_replicas(loads, need.conversation, ())[0]]


def order_replicas(
    loads: Mapping[str, int], affinity: str | None, avoid: Collection[str]
) -> list[str]:
    """The conversation's own replica unless it is much busier; replicas to avoid come last.

    Every ingress ranks replicas alike for one conversation (rendezvous hashing), with no state
    to share, and a replica that comes or goes moves only its own share.
    """
    usable = [load for replica, load in loads.items() if replica not in avoid]
    much_busier = min(usable, default=0) * _SPARE_SHARE + _SPARE_REQUESTS

    def rank(replica: str) -> tuple[bool, int, bytes]:
        load = loads[replica]
        if affinity is None:
            return replica in avoid, load, random.randbytes(4)
        draw = hashlib.blake2b(f"{affinity}\n{replica}".encode(), digest_size=8).digest()
        return replica in avoid, load if load >= much_busier else 0, draw

    return sorted(loads, key=rank)
