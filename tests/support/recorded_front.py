"""Two ingresses in this process, for tests of records. `route` has the arms `m` and `next`."""

import asyncio
import itertools
import json
import logging
from contextlib import asynccontextmanager

from guiderail.deployments.ingress.routing.arms import order_arms
from guiderail.deployments.settings import FrontSettings
from tests.support.tenant_ingresses import two_ingresses


def sessions_on(arm, count, prefix="s"):
    names = (f"{prefix}{number}" for number in itertools.count())
    drawn = (name for name in names if order_arms("route", {"m": 1, "next": 1}, name)[0] == arm)
    return list(itertools.islice(drawn, count))


class RecordedFront(logging.Handler):
    """Each request goes to the next ingress in turn."""

    def __init__(self, front):
        super().__init__()
        self.front, self.engines, self.lines = front, front.engines, []
        self._serials = itertools.count()

    def emit(self, record):
        self.lines += record.getMessage().splitlines()

    @property
    def ingress(self):
        return self.front.ingresses[next(self._serials) % len(self.front.ingresses)]

    async def apply(self, **changes):
        given = self.front.settings.model_dump() | changes | {"applied": str(next(self._serials))}
        self.front.settings = FrontSettings(**given)
        for ingress in self.front.ingresses:
            await ingress.pipeline.configure(self.front.settings)

    async def ask(self, session=None, tenant="a", *, named=None, pin=None, headers=(), **fields):
        given = {"x-session-id": session, "x-request-id": named, "x-guiderail-arm": pin}
        headers = {name: value for name, value in given.items() if value} | dict(headers)
        return await self.ingress.ask(tenant, headers=headers, **{"model": "route"} | fields)

    async def score(self, score, tenant="a", **named):
        return await self.ingress.ask(tenant, "/v1/feedback", score=score, **named)

    async def get(self, path, tenant="ops"):
        await self.settled()
        return await self.ingress.get(tenant, path)

    async def explain(self, given_id, tenant="ops"):
        return (await self.get(f"/records/{given_id}", tenant)).raise_for_status().json()

    async def compare(self):
        return (await self.get("/compare/route")).raise_for_status().json()

    async def logged(self):
        await self.settled()
        return [json.loads(line) for line in self.lines if line.startswith("{")]

    async def settled(self):
        for ingress in self.front.ingresses:
            accounts = ingress.pipeline.accounts
            accounts._flush()
            if writer := accounts._ledger._writer:
                await asyncio.wait([writer], timeout=20)

    def take_down(self, model):
        for ingress in self.front.ingresses:
            ingress.pipeline._pools.view(model).update({}, 0)


@asynccontextmanager
async def recorded_front(folder, redis_url):
    logger = logging.getLogger("ray.serve")
    async with two_ingresses(
        folder, redis_url, a={}, b={}, few={"limits": {"requests_per_minute": 1}}
    ) as front:
        logger.addHandler(recorded := RecordedFront(front))
        try:
            yield recorded
        finally:
            logger.removeHandler(recorded)
