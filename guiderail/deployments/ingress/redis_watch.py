"""Looks at Redis now and then, since requests go on without it and would hide its loss."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from redis import RedisError
from redis.asyncio import Redis

from guiderail.deployments.ingress.spare_redis import redis_client
from guiderail.deployments.redis_urls import check_redis_url

_PERIOD_S = 2.0
_WAIT_S = 3.0


class RedisWatch:
    def __init__(self) -> None:
        self.is_down = False
        self._clients: dict[str, Redis] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def use(self, urls: Mapping[str, str | None]) -> None:
        """By the names of their settings. Raises ValueError for one that could never work."""
        clients = {}
        for name, url in urls.items():
            if url and url not in clients:
                check_redis_url(url, name)
                clients[url] = self._clients.get(url) or redis_client(url)
                info = await _answer(clients[url].info("server")) or {}
                mode = info.get("redis_mode") or info.get("server_mode")  # the second is Valkey's
                if mode in ("cluster", "sentinel"):
                    raise ValueError(f"{name} names a Redis {mode.title()}. Give it one server.")
        self._clients = clients
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            pings = (_answer(client.ping()) for client in self._clients.values())
            self.is_down = not all(await asyncio.gather(*pings))
            await asyncio.sleep(_PERIOD_S)


async def _answer(call: Any) -> Any:
    with suppress(RedisError, OSError):
        return await asyncio.wait_for(call, _WAIT_S)
    return None
