"""What is wrong with a cluster that still serves. `/health`, `status` and a metric all show it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from guiderail.deployments.ingress.contract import Troubles
from guiderail.deployments.ingress.routing.view import PoolView, ReplicaView
from guiderail.deployments.metrics import gauge

_PERIOD_S = 1.0
_KINDS = ("missing_models", *Troubles.__annotations__)
_TROUBLE = gauge("trouble", "1 while /health names it.", "kind")


def pools_with(
    trouble: Callable[[ReplicaView, float], bool], pools: Mapping[str, PoolView], now: float
) -> list[str]:
    """Those in which any replica has it."""
    return [
        name
        for name, pool in pools.items()
        if any(trouble(replica, now) for replica in pool.replicas.values())
    ]


async def publish_troubles(look: Callable[[], Awaitable[Mapping[str, object]]]) -> None:
    while True:
        found = await look()
        for kind in _KINDS:
            _TROUBLE.labels(kind).set(kind in found)
        await asyncio.sleep(_PERIOD_S)
