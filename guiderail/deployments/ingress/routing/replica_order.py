"""Which engine replica a request should try first."""

import hashlib
import random
from collections.abc import Collection, Mapping

# A replica is much busier once it has this many requests, and a quarter, more than the idlest.
_SPARE_REQUESTS = 4
_SPARE_SHARE = 1.25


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
