"""Where finished responses wait to be fetched or continued: Redis, or this replica's memory."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, MutableMapping
from contextlib import asynccontextmanager
from typing import Literal

from cachetools import TLRUCache
from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from guiderail import limits
from guiderail.deployments.settings import FrontSettings, redis_url_on_node
from guiderail.errors import RequestError

logger = logging.getLogger(__name__)

Field = Literal["response", "items"]
Record = dict[Field, bytes]

# A record of another layout gets another version, so that no replica misreads it in an upgrade.
KEY_PREFIX = "guiderail:response:v1"
WAIT_S = 3.0
_MEMORY_BYTES = 256 * limits.MIB
_ENTRY_BYTES = 1024


class ResponseStore:
    """A key holds its owner, so a response does not exist for anybody else.

    Each method raises RequestError, with status 503, when Redis does not answer in time.
    """

    def __init__(self, settings: Callable[[], FrontSettings]) -> None:
        self._settings = settings
        self._clients: dict[str, Redis] = {}
        self._memory: MutableMapping[str, Record] = TLRUCache(
            _MEMORY_BYTES,
            ttu=lambda key, record, now: now + settings().response_expiry_s,
            getsizeof=lambda record: sum(map(len, record.values())) + _ENTRY_BYTES,
        )

    async def put(self, owner: str, response_id: str, record: Record) -> None:
        key = _key(owner, response_id)
        async with self._redis() as redis:
            if redis is None:
                self._memory[key] = record
                return
            async with redis.pipeline() as transaction:
                for field, value in record.items():
                    transaction.hset(key, field, value)
                transaction.pexpire(key, max(1, round(self._settings().response_expiry_s * 1000)))
                await transaction.execute()

    async def get(self, owner: str, response_id: str, field: Field) -> bytes | None:
        key = _key(owner, response_id)
        async with self._redis() as redis:
            if redis is None:
                return self._memory.get(key, {}).get(field)
            value = await redis.hget(key, field)
            return value if isinstance(value, bytes) else None

    async def delete(self, owner: str, response_id: str) -> bool:
        key = _key(owner, response_id)
        async with self._redis() as redis:
            if redis is None:
                return self._memory.pop(key, None) is not None
            return bool(await redis.delete(key))

    @asynccontextmanager
    async def _redis(self) -> AsyncIterator[Redis | None]:
        url = redis_url_on_node(self._settings().redis_url)
        if url is None:
            yield None
            return
        if url not in self._clients:
            # The one retry replaces a pooled connection that the server has closed.
            retry = Retry(NoBackoff(), 1)
            self._clients[url] = Redis.from_url(url, retry=retry, max_connections=4096)
        try:
            async with asyncio.timeout(WAIT_S):
                yield self._clients[url]
        except (RedisError, OSError) as error:
            logger.warning("The response store failed: %s", type(error).__name__)
            message = "Stored responses are out of reach for now."
            raise RequestError(message, code="store_unavailable", status=503) from None


def _key(owner: str, response_id: str) -> str:
    return f"{KEY_PREFIX}:{owner}:{response_id}"
