"""A Redis that requests can do without: a failure is logged once, and nobody waits long."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

logger = logging.getLogger("ray.serve")

Command = Callable[[Redis], Awaitable[Any]]

_REST_S = 5.0


def redis_client(url: str, retries: int = 0) -> Redis:
    """Its user sets the deadline: under redis-py's own, Python 3.11 can lose a cancellation."""
    return Redis.from_url(
        url,
        socket_timeout=None,
        retry=Retry(NoBackoff(), retries),
        max_connections=4096,  # Past redis-py's 100, a burst would pass for an outage.
    )


class SpareRedis:
    def __init__(self, work: str, wait_s: float) -> None:
        """`work` says in the log what goes on without it."""
        self._work = work
        self._wait_s = wait_s
        self.url: str | None = None
        self._redis: Redis | None = None
        self._rests_until = 0.0
        self._writes: set[asyncio.Task[Any]] = set()

    def use(self, url: str | None) -> None:
        if url != self.url:
            self.url, self._redis = url, redis_client(url) if url else None

    async def ask(self, command: Command) -> Any:
        """None without Redis, and for some seconds after it has failed."""
        if self._redis is None or time.monotonic() < self._rests_until:
            return None
        try:
            async with asyncio.timeout(self._wait_s):
                return await command(self._redis)
        except (RedisError, OSError) as error:
            if time.monotonic() >= self._rests_until:
                logger.warning("%s without Redis: %s", self._work, type(error).__name__)
            self._rests_until = time.monotonic() + _REST_S
            return None

    def tell(self, command: Command) -> None:
        if self._redis:
            self._writes.add(task := asyncio.create_task(self.ask(command)))
            task.add_done_callback(self._writes.discard)
