"""Where finished responses wait to be fetched or continued: Redis, or this replica's memory.

A record holds its own turn: what the request and the response added. Once it is continued, that
turn is also appended to a log, which the later records point into and keep alive. A conversation
has one log, and one more for each fork. A record of the first format holds all of its
conversation as `items`, and so reads as one long turn. A background response has `input` in
place of `turn` until it is finished, and the fields of `background/ledger.py`.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, MutableMapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, NamedTuple, cast

import msgspec
from cachetools import TLRUCache
from redis import RedisError
from redis.asyncio import Redis

from guiderail import limits
from guiderail.deployments.ingress.spare_redis import redis_client
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import RequestError

logger = logging.getLogger(__name__)

# Another layout gets other fields or keys, so that no replica misreads it in an upgrade.
Field = Literal["response", "items", "turn", "stretches", "input", "status", "error"]
Record = dict[Field, bytes]

KEY_PREFIX = "guiderail:response:v1"
_LOG_PREFIX = "guiderail:turns:v1"
WAIT_S = 3.0
_WARN_EVERY_S = 5.0
_MEMORY_BYTES = 256 * limits.MIB
_ENTRY_BYTES = 1024


class _Stretch(NamedTuple):
    """The first turns of a log."""

    log: str
    turns: int
    last_id: str
    """Tells it from a log of the same name that grew along another branch."""


@dataclass(frozen=True)
class History:
    response_id: str
    turns: list[bytes]
    """Oldest first, up to that response's own."""
    stretches: list[_Stretch]
    """Where all but the last are logged."""
    status: str | None = None
    """Of a background response that has no output, whose last turn is only its input."""


class ResponseStore:
    """A key holds its owner, so a response does not exist for anybody else.

    Each method raises RequestError, with status 503, when Redis does not answer in time.
    """

    def __init__(self, settings: Callable[[], FrontSettings]) -> None:
        self._settings = settings
        # The one retry replaces a pooled connection that the server has closed.
        self._client = cache(partial(redis_client, retries=1))
        self._warned_at = -math.inf
        self._memory: MutableMapping[str, Mapping[str, bytes]] = TLRUCache(
            _MEMORY_BYTES,
            ttu=lambda key, record, now: now + settings().response_expiry_s,
            getsizeof=lambda record: sum(map(len, record.values())) + _ENTRY_BYTES,
        )

    async def put(
        self, owner: str, response_id: str, record: Record, after: History | None = None
    ) -> None:
        stretches, _ = await self.log(owner, after)
        await self._add(record_key(owner, response_id), record | {"stretches": stretches})

    async def log(self, owner: str, after: History | None) -> tuple[bytes, list[str]]:
        """The `stretches` of a record that follows this history, and the keys of their logs."""
        stretches = await self._logged(owner, after) if after else []
        keys = [record_key(owner, stretch.log, _LOG_PREFIX) for stretch in stretches]
        return msgspec.msgpack.encode(stretches), keys

    async def get(self, owner: str, response_id: str, field: Field) -> bytes | None:
        return (await self.get_all(owner, response_id, field))[0]

    async def get_all(self, owner: str, response_id: str, *fields: Field) -> list[bytes | None]:
        return await self._read(record_key(owner, response_id), list(fields))

    async def history(self, owner: str, response_id: str) -> History | None:
        """None unless all of it is there."""
        items, own, given, listed, status = await self.get_all(
            owner, response_id, "items", "turn", "input", "stretches", "status"
        )
        stretches = msgspec.msgpack.decode(listed, type=list[_Stretch]) if listed else []
        turns: list[Any] = []
        for log, count, last_id in stretches:
            fields = [f"id{count}", *map(str, range(count))]
            found_id, *logged = await self._read(record_key(owner, log, _LOG_PREFIX), fields)
            turns += logged if found_id == last_id.encode() else [None]
        turns.append(own or items or given)
        without_output = status.decode() if status and not own else None
        return History(response_id, turns, stretches, without_output) if all(turns) else None

    async def delete(self, owner: str, response_id: str) -> bool:
        key = record_key(owner, response_id)
        async with self.redis() as redis:
            if redis is None:
                return self._memory.pop(key, None) is not None
            return bool(await redis.delete(key))

    async def _logged(self, owner: str, history: History) -> list[_Stretch]:
        """Where all of a history is, once its last turn is logged and the others are renewed."""
        stretches, new, last_id = history.stretches, history.turns[-1:], history.response_id
        if not all([await self._extend(owner, stretch, []) for stretch in stretches]):
            stretches, new = [], history.turns  # A log went while the model was writing.
        if stretches:
            longer = _Stretch(stretches[-1].log, stretches[-1].turns + 1, last_id)
            if await self._extend(owner, longer, new):
                return [*stretches[:-1], longer]
        fork = _Stretch(f"{last_id}:{len(new)}", len(new), last_id)
        await self._extend(owner, fork, new)
        return [*stretches, fork]

    async def _extend(self, owner: str, stretch: _Stretch, turns: list[bytes]) -> bool:
        """Offers the stretch's last turns to its log, and says whether the log now holds it."""
        key, mark = record_key(owner, stretch.log, _LOG_PREFIX), f"id{stretch.turns}"
        fields = {str(at): turn for at, turn in enumerate(turns, stretch.turns - len(turns))}
        await self._add(key, fields and fields | {mark: stretch.last_id.encode()})
        return await self._read(key, [mark]) == [stretch.last_id.encode()]

    async def _add(self, key: str, fields: Mapping[Any, bytes]) -> None:
        """Sets the fields that are not set yet, and starts the key's lifetime anew."""
        async with self.redis() as redis:
            if redis is None:
                self._memory[key] = {**fields, **self._memory.get(key, {})}
                return
            async with redis.pipeline() as transaction:
                for field, value in fields.items():
                    transaction.hsetnx(key, field, value)
                transaction.pexpire(key, max(1, round(self._settings().response_expiry_s * 1000)))
                await transaction.execute()

    async def _read(self, key: str, fields: list[str]) -> list[bytes | None]:
        async with self.redis() as redis:
            if redis is None:
                return list(map(self._memory.get(key, {}).get, fields))
            return cast(list[bytes | None], await redis.hmget(key, fields))

    @asynccontextmanager
    async def redis(self) -> AsyncIterator[Redis | None]:
        url = self._settings().responses_redis_url_on_node()
        if url is None:
            yield None
            return
        client = self._client(url)
        try:
            async with asyncio.timeout(WAIT_S):
                yield client
        except (RedisError, OSError) as error:
            if time.monotonic() >= self._warned_at + _WARN_EVERY_S:
                self._warned_at = time.monotonic()
                logger.warning("The response store failed: %s", type(error).__name__)
            message = "Stored responses are out of reach for now."
            raise RequestError(message, code="store_unavailable", status=503) from None


def record_key(owner: str, name: str, prefix: str = KEY_PREFIX) -> str:
    return f"{prefix}:{owner}:{name}"
