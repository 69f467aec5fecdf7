"""Holds each request to its tenant's quotas, and counts it once when it ends."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from guiderail.deployments.calls import detached
from guiderail.deployments.ingress.record import Entry
from guiderail.deployments.ingress.spare_redis import SpareRedis
from guiderail.deployments.ingress.streams.run import EngineRun
from guiderail.deployments.ingress.streams.turn import Assignment
from guiderail.deployments.ingress.tenants import usage
from guiderail.deployments.ingress.tenants.buckets import Bucket
from guiderail.deployments.ingress.tenants.concurrency import LEASE_S, Concurrency
from guiderail.deployments.ingress.tenants.ledger import Ledger
from guiderail.deployments.ingress.tenants.ray_copies import RayCopies
from guiderail.deployments.settings import NO_TENANT, Quotas, ServingSettings, redis_url_on_node

Prepare = Callable[[str], Awaitable[Sequence[Assignment]]]


@dataclass
class Ticket:
    """What one request holds of its tenant's quotas."""

    tenant: str
    label: str
    turns: int
    limits: Quotas
    taken_over: bool
    """Another ingress has admitted it, and taken its prompt's tokens."""
    tokens_taken: int = 0


class Tenancy:
    _settings: ServingSettings

    def __init__(self, copies: RayCopies, ingresses: Callable[[], int]) -> None:
        self._ingresses = ingresses
        self._redis = SpareRedis("Keeping quotas", wait_s=0.5)
        self._concurrency = Concurrency(self._redis)
        self._bucket = cache(partial(Bucket, self._redis))
        self._ledger = Ledger(copies)
        self._chores: list[asyncio.Task[None]] = []

    def configure(self, settings: ServingSettings) -> None:
        self._settings = settings
        for redis in (self._redis, self._ledger.redis):
            redis.use(redis_url_on_node(settings.redis_url))
        usage.expect(settings)
        if not self._chores:
            self._chores = [detached(one(), "tenancy") for one in (self._ledger.keep, self._renew)]

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await self._ledger.write(is_last=True)

    async def admit(self, tenant: str | None, turns: int, *, taken_over: bool = False) -> Ticket:
        """Raises OverQuota. Whoever gets the ticket must `settle` it."""
        name, limits = tenant or NO_TENANT, self._settings.tenant(tenant).limits
        ticket = Ticket(name, usage.label_of(name, self._settings), turns, limits, taken_over)
        if not taken_over:
            await self._enter(ticket)
        elif limits.concurrent:
            self._concurrency.add(name, turns)
        usage.TURNS.labels(ticket.label).inc(turns)
        return ticket

    def metered(self, ticket: Ticket, prepare: Prepare, n: int) -> Prepare:
        """Takes the prompts' tokens as soon as they are known, before an engine works on them."""
        if not (limit := ticket.limits.tokens_per_minute):
            return prepare
        bucket = self._bucket(ticket.tenant, "tokens_per_minute", limit)

        async def prepare_and_take(model: str) -> Sequence[Assignment]:
            made = await prepare(model)
            if made and not ticket.tokens_taken:
                tokens = max(1, sum(one.prompt.tokens for one in made[::n]))
                if not ticket.taken_over:
                    tokens = await bucket.take(tokens, self._ingresses())
                ticket.tokens_taken = tokens
            return made

        return prepare_and_take

    def settle(self, ticket: Ticket, run: EngineRun) -> None:
        usage.TURNS.labels(ticket.label).dec(ticket.turns)
        if ticket.limits.concurrent:
            self._concurrency.add(ticket.tenant, -ticket.turns)
        if run.counts and (limit := ticket.limits.tokens_per_minute):
            spent = run.usage if run.course.accepted else None
            used = spent.prompt_tokens + spent.completion_tokens if spent else 0
            bucket = self._bucket(ticket.tenant, "tokens_per_minute", limit)
            bucket.charge(used - ticket.tokens_taken, self._ingresses())

    def count(self, entry: Entry) -> None:
        record = entry.record
        if record.arm and (amounts := usage.amounts_of(record)):
            tenant = record.tenant or NO_TENANT
            self._ledger.add(tenant, record.arm, amounts)
            usage.count(usage.label_of(tenant, self._settings), record.arm, amounts)

    async def usage(self) -> dict[str, Any]:
        totals, is_whole = await self._ledger.read()
        return {"tenants": usage.report(totals, self._settings), "since_start_only": not is_whole}

    async def _enter(self, ticket: Ticket) -> None:
        most, limit = ticket.limits.concurrent, ticket.limits.requests_per_minute
        if most:
            await self._concurrency.enter(ticket.tenant, ticket.turns, most, self._ingresses())
        try:
            if limit:
                bucket = self._bucket(ticket.tenant, "requests_per_minute", limit)
                await bucket.take(1, self._ingresses())
        except BaseException:
            if most:
                self._concurrency.add(ticket.tenant, -ticket.turns)
            raise

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(LEASE_S / 10)
            self._concurrency.renew()
