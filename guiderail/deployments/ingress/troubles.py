"""What is wrong with a cluster that still serves. `/health`, `status` and a metric all show it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from guiderail.deployments.ingress.contract import Troubles
from guiderail.deployments.ingress.routing.view import PoolView

_PERIOD_S = 1.0


KINDS = ("missing_models", *Troubles.__annotations__)


def stalled(pools: Mapping[str, PoolView], now: float) -> list[str]:
    """Those with a replica whose step has lasted so long that it gets no new turn."""
    return [
        name
        for name, pool in pools.items()
        if any(one.is_stalled and one.is_fresh(now) for one in pool.replicas.values())
    ]


def silent(pools: Mapping[str, PoolView], now: float) -> list[str]:
    """Those with a replica whose reports have stopped, by its fault or the controller's."""
    return [
        name
        for name, pool in pools.items()
        if any(one.report and not one.is_fresh(now) for one in pool.replicas.values())
    ]


async def publish_troubles(look: Callable[[], Awaitable[Mapping[str, object]]], gauge: Any) -> None:
    while True:
        found = await look()
        for kind in KINDS:
            gauge.set(float(kind in found), tags={"kind": kind})
        await asyncio.sleep(_PERIOD_S)
