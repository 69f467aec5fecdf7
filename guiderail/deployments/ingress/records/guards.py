"""Keeps a failing canary's weight at zero, on every ingress, until the next `apply`."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from redis.asyncio import Redis

from guiderail import limits
from guiderail.deployments.ingress.record import Record
from guiderail.deployments.ingress.records.ledger import PREFIX, Ledger
from guiderail.deployments.ingress.verdict.blame import Judgement, judge, watches
from guiderail.deployments.ingress.verdict.conversations import Watch
from guiderail.deployments.metrics import gauge
from guiderail.deployments.settings import AuthSettings, FrontSettings, Guard
from guiderail.errors import RequestError

logger = logging.getLogger("ray.serve")

LOOK_S = 1.0
_TRIPPED = gauge("guard_tripped", "1 while a guard holds this arm at zero.", "route", "model")


@dataclass
class _Post:
    guard: Guard
    tally: str
    """Each `apply` gives it another name, so the guard starts afresh."""
    judgement: Judgement = Judgement(False, 0)  # noqa: RUF009 (a tuple)
    tripped_at: float | None = None


class Guards:
    def __init__(self, ledger: Ledger, count_tenants: Callable[[AuthSettings], int]) -> None:
        self._count_tenants = count_tenants
        self._ledger = ledger
        self._posts: dict[str, _Post] = {}
        self._settings = FrontSettings(models={})
        self._watcher: asyncio.Task[None] | None = None

    async def configure(self, settings: FrontSettings) -> None:
        """A new ingress hears of the guards that have tripped before it takes a request."""
        known, posts = {post.tally: post for post in self._posts.values()}, {}
        for route, guard in settings.guards.items():
            terms = settings.applied, route, guard, settings.models[guard.canary].fingerprint()
            tally = f"guard-{hashlib.sha256(repr(terms).encode()).hexdigest()[:24]}"
            posts[route] = known.get(tally) or _Post(guard, tally)
        await self._look(settings, posts)
        self._settings, self._posts = settings, posts
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    def weights(self, route: str, configured: Mapping[str, float]) -> Mapping[str, float]:
        post = self._posts.get(route)
        return {**configured, post.guard.canary: 0} if post and post.tripped_at else configured

    def watches(self, record: Record) -> list[Watch]:
        post = self._posts.get(record.route or "")
        if post is None or post.tripped_at:
            return []
        return list(watches(record, post.guard.canary, post.tally))

    async def report(self) -> dict[str, dict[str, Any]]:
        await self._look(self._settings, self._posts)
        return {
            route: post.guard.model_dump()
            | {"tripped": post.tripped_at is not None, "tripped_at": post.tripped_at}
            | {"conversations": post.judgement.conversations, "reason": post.judgement.reason}
            for route, post in self._posts.items()
        }

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(LOOK_S)
            await self._look(self._settings, self._posts)
            _TRIPPED.clear()
            for route, arms in self._settings.routes.items():
                post = self._posts.get(route)
                held = post.guard.canary if post and post.tripped_at else None
                for arm in arms:
                    _TRIPPED.labels(route, arm).set(arm == held)

    async def _look(self, settings: FrontSettings, posts: Mapping[str, _Post]) -> None:
        """Without Redis or the keys file, each guard stays as it is."""
        with suppress(RequestError, OSError):
            for route, post in posts.items():
                was_tripped = post.tripped_at
                if not was_tripped:
                    await self._judge(settings, post)
                await self._agree(post)
                if post.tripped_at and not was_tripped:
                    canary, reason = post.guard.canary, post.judgement.reason
                    logger.warning("%s gets no more of %s's traffic: %s", canary, route, reason)

    async def _judge(self, settings: FrontSettings, post: _Post) -> None:
        (tally,) = await self._ledger.tallies([post.tally])
        judgement = judge(post.guard, tally, one_tenant=True)
        if judgement.trips and await asyncio.to_thread(self._count_tenants, settings.auth) > 1:
            judgement = judge(post.guard, tally, one_tenant=False)
        if not post.tripped_at:
            post.judgement, post.tripped_at = judgement, time.time() if judgement.trips else None

    async def _agree(self, post: _Post) -> None:
        """The first ingress's word stands. Any that knows it puts it back if Redis has lost it."""
        key = f"{PREFIX}tripped:{post.tally}"

        def exchange(redis: Redis) -> Any:
            pipeline = redis.pipeline(transaction=False)
            if post.tripped_at:
                pipeline.set(key, msgspec.json.encode((post.judgement, post.tripped_at)), nx=True)
            pipeline.expire(key, limits.TALLY_EXPIRY_S)
            pipeline.get(key)
            return pipeline.execute()

        if stored := (await self._ledger.ask(exchange))[-1]:
            post.judgement, post.tripped_at = msgspec.json.decode(
                stored, type=tuple[Judgement, float]
            )
