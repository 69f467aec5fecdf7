"""A prompt goes to the preprocessor that has its history tokenized, unless it is busy."""

import hashlib
from collections.abc import Mapping

from guiderail.deployments.link import Link

_BUSY_CALLS = 4
_SHUNNED_S = 5.0


def preprocessor_for(opening: str, links: Mapping[str, Link], now: float) -> Link | None:
    """Every ingress chooses alike, and a replica that comes or goes moves only its own share."""

    def rank(name: str) -> tuple[int, bytes]:
        crowd = max(0, links[name].calls + 1 - _BUSY_CALLS)
        return crowd, hashlib.blake2b(f"{name} {opening}".encode(), digest_size=8).digest()

    up = [name for name, link in links.items() if now - link.lost_at > _SHUNNED_S]
    return links[min(up, key=rank)] if up else None
