"""Joins links to Serve, which tells callers their addresses and scales and drains by their calls.

Serve's own calls carry what a link should not: a huge payload, a call to a replica of an earlier
release, and everything in a cluster with Ray's TLS.
"""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

import ray

from guiderail.deployments.link import Address, Handler, Link, LinkServer
from guiderail.deployments.pressure import CALLS


class Linked:
    """The hooks of a deployment that takes calls over links."""

    def __init__(self, handler: Handler) -> None:
        self._link = LinkServer(handler)

    async def record_replica_metadata(self) -> dict[str, Any]:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return {}
        return {"link": list(await self._link.listen(ray.util.get_node_ip_address()))}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {CALLS: self._link.mean_calls()}


@cache
def links_to(app: str) -> dict[str, Link]:
    """By replica. One in a process, since Serve makes the router that fills it."""
    return {}


def list_links(app: str, replicas: Iterable[Any], silent_s: float) -> None:
    """A link that leaves the list finishes its calls, and ends with its replica."""
    links, listed = links_to(app), {}
    for replica in replicas:
        name = replica.replica_id.unique_id
        if link := links.get(name):
            listed[name] = link
        elif address := replica.replica_metadata.get("link"):
            listed[name] = Link(Address(*address), silent_s)
    links.clear()
    links.update(listed)
