"""Tells the other ingresses where a conversation has just gone, until its replica reports it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from redis import RedisError
from redis.asyncio import Redis

from guiderail.deployments.ingress.routing.view import EXPECTED_S, Outline, PoolView

logger = logging.getLogger("ray.serve")

_WAIT_S = 0.25
_REST_S = 5.0


class Homes:
    """Without Redis, or while it fails, it does nothing."""

    def __init__(self) -> None:
        self._url: str | None = None
        self._redis: Redis | None = None
        self._rests_until = 0.0
        self._writes: set[asyncio.Task[Any]] = set()

    def use(self, url: str | None) -> None:
        if url != self._url:
            self._url, self._redis = url, Redis.from_url(url) if url else None

    async def recall(self, model: str, pool: PoolView, prompt: Outline) -> None:
        if len(pool.replicas) > 1 and not pool.homes_of(prompt, time.monotonic()):
            record = await self._ask(lambda redis: redis.get(_key(model, prompt)))
            name, _, tokens = (record or b"").decode().partition(" ")
            if replica := pool.replicas.get(name):
                replica.expect(prompt.conversation, int(tokens), time.monotonic())

    def announce(self, model: str, replica: str, prompt: Outline) -> None:
        if self._redis:
            key, record = _key(model, prompt), f"{replica} {prompt.tokens}"
            write = self._ask(lambda redis: redis.set(key, record, ex=EXPECTED_S))
            self._writes.add(task := asyncio.create_task(write))
            task.add_done_callback(self._writes.discard)

    async def _ask(self, command: Callable[[Redis], Awaitable[Any]]) -> Any:
        if self._redis is None or time.monotonic() < self._rests_until:
            return None
        try:
            async with asyncio.timeout(_WAIT_S):
                return await command(self._redis)
        except (RedisError, OSError) as error:
            if time.monotonic() >= self._rests_until:
                logger.warning("Placing conversations without Redis: %s", type(error).__name__)
            self._rests_until = time.monotonic() + _REST_S
            return None


def _key(model: str, prompt: Outline) -> str:
    return f"guiderail:home:v1:{model}:{prompt.conversation:x}"
