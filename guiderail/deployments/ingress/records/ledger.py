"""Records, conversations and tallies in Redis, written in batches that count once or not at all."""

import asyncio
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis

from guiderail import limits
from guiderail.deployments.ingress.record import Record
from guiderail.deployments.ingress.spare_redis import Command, SpareRedis
from guiderail.deployments.ingress.verdict.conversations import Conversation, no_changes
from guiderail.errors import RequestError

PREFIX = "guiderail:ledger:v1:"
BATCH_S = 0.5
NO_KEY = "nobody"
"""Owns the requests that had no valid key."""

_OWNERS = f"{PREFIX}owners"
_WAIT_S = 3.0
_RETRY_S = 1.0
_AT_ONCE = 200
_MOST_CONFLICTS = 8
_POINTER = "@"

# Gives 0, and writes nothing, if another ingress has changed one of the conversations.
_COMMIT = """
local batch, now, keep_s, tally_s, most, read, shelves, tallies, owners, who = unpack(
  cmsgpack.unpack(ARGV[1]))
if redis.call('EXISTS', batch) == 1 then return 1 end
for key, value in pairs(read) do
  if (redis.call('GET', key) or '') ~= value then return 0 end
end
redis.call('SET', batch, '', 'EX', 600)
local function tidy(index)
  redis.call('ZREMRANGEBYSCORE', index, '-inf', now - keep_s)
  redis.call('EXPIRE', index, keep_s)
end
for index, shelf in pairs(shelves) do
  for place, item in ipairs(shelf) do
    if item[3] or redis.call('EXISTS', item[1]) == 0 then
      redis.call('SET', item[1], item[2], 'EX', keep_s)
      redis.call('ZADD', index, now + place / 1e6, item[1])
    end
  end
  tidy(index)
  for _ = most + 1, redis.call('ZCARD', index) do
    redis.call('DEL', redis.call('ZPOPMIN', index)[1])
  end
end
for key, fields in pairs(tallies) do
  for name, amount in pairs(fields) do redis.call('HINCRBYFLOAT', key, name, amount) end
  redis.call('HSETNX', key, 'since', now)
  redis.call('EXPIRE', key, tally_s)
end
for _, owner in ipairs(who) do redis.call('ZADD', owners, now, owner) end
tidy(owners)
return 1
"""

_conversations = msgspec.json.Decoder(Conversation)
_records = msgspec.json.Decoder(Record)

Edit = Callable[[Conversation], None]


class Filing(NamedTuple):
    owner: str
    record: Record
    text: str
    edit: Edit | None
    """What the request does to its conversation."""


@dataclass
class _Batch:
    filings: Sequence[Filing] = ()
    edits: dict[tuple[str, str], list[Edit]] = field(default_factory=lambda: defaultdict(list))
    """By owner and conversation."""
    name: str = field(default_factory=lambda: secrets.token_hex(12))
    """Makes it safe to send again after a timeout."""


class Ledger:
    def __init__(self, on_loss: Callable[[int], None]) -> None:
        self.redis = SpareRedis("Requests are recorded", _WAIT_S)
        self._on_loss = on_loss
        self._waiting: list[Filing] = []
        self._writer: asyncio.Task[None] | None = None

    def file(self, filings: Sequence[Filing]) -> None:
        if not self.redis.url:
            return
        self._waiting += filings
        if (excess := len(self._waiting) - limits.WAITING_RECORDS) > 0:
            del self._waiting[:excess]
            self._on_loss(excess)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())

    async def close(self) -> None:
        """Gives what has been filed a little while to be written."""
        if self._writer:
            await asyncio.wait([self._writer], timeout=_WAIT_S)
            self._writer.cancel()

    async def owners(self) -> list[str]:
        return [name.decode() for name in await self.ask(lambda r: r.zrange(_OWNERS, 0, -1))]

    async def records(self, owners: Iterable[str], given_id: str) -> list[Record]:
        """Each owner's, by a response's id or else by a request's."""
        keys = [_key(owner, kind, given_id) for owner in owners for kind in ("response", "request")]
        found = await self._get(keys)
        texts = [text for at in range(0, len(keys), 2) if (text := found[at] or found[at + 1])]
        pointed_at = [text[1:] for text in texts if text.startswith(_POINTER)]
        texts = [text for text in texts if not text.startswith(_POINTER)]
        return [_records.decode(text) for text in texts + await self._get(pointed_at) if text]

    async def conversation(self, owner: str, conversation: str) -> Conversation | None:
        (text,) = await self._get([_key(owner, "conversation", conversation)])
        return _conversations.decode(text) if text else None

    async def edit(self, owner: str, conversation: str, edit: Edit) -> None:
        if not await self._commit(_Batch(edits={(owner, conversation): [edit]})):
            raise _unavailable("Redis did not take the change")

    async def tallies(self, names: Iterable[str]) -> list[dict[str, float]]:
        def read(redis: Redis) -> Any:
            pipeline = redis.pipeline(transaction=False)
            for name in names:
                pipeline.hgetall(_tally_key(name))
            return pipeline.execute()

        return [{k.decode(): float(v) for k, v in one.items()} for one in await self.ask(read)]

    async def ask(self, command: Command) -> Any:
        """For a command whose reply is never None. Raises RequestError."""
        if not self.redis.url:
            raise _unavailable("Records are kept in Redis, and the cluster has none: set redis_url")
        if (reply := await self.redis.ask(command)) is None:
            raise _unavailable("Records are kept in Redis, which does not answer")
        return reply

    async def _get(self, keys: Sequence[str]) -> list[str]:
        values = await self.ask(lambda redis: redis.mget(keys)) if keys else []
        return [value.decode() if value else "" for value in values]

    async def _write_all(self) -> None:
        while self._waiting:
            batch = _Batch(self._waiting[:_AT_ONCE])
            del self._waiting[:_AT_ONCE]
            for owner, record, _, edit in batch.filings:
                if edit and record.conversation:
                    batch.edits[owner, record.conversation].append(edit)
            while self.redis.url:
                try:
                    if await self._commit(batch):
                        break
                except RequestError:
                    await asyncio.sleep(_RETRY_S)

    async def _commit(self, batch: _Batch) -> bool:
        keys = [_key(owner, "conversation", name) for owner, name in batch.edits]
        for conflicts in range(_MOST_CONFLICTS):
            packed = _packed(batch, dict(zip(keys, await self._get(keys), strict=True)))
            if await self.ask(lambda redis: redis.eval(_COMMIT, 0, packed)):  # noqa: B023
                return True
            await asyncio.sleep(random.uniform(0, 0.005 * 2**conflicts))
        return False


def _packed(batch: _Batch, read: dict[str, str]) -> bytes:
    """`_COMMIT`'s argument. A shelf has items of a key, a text and may-it-replace."""
    shelves: dict[str, list[tuple[str, str, bool]]] = defaultdict(list)

    def shelve(owner: str, kind: str, name: str, text: str, replaces: bool = True) -> None:
        shelves[f"{PREFIX}{owner}:{kind}s"].append((_key(owner, kind, name), text, replaces))

    for owner, record, text, _ in batch.filings:
        if record.response_id:
            shelve(owner, "response", record.response_id, text)
            text = _POINTER + _key(owner, "response", record.response_id)
        # Feedback that is sent under the id of the request that it scores must not displace that.
        shelve(owner, "request", record.request_id, text, replaces=record.arm is not None)
    changes = no_changes()
    for ((owner, name), edits), text in zip(batch.edits.items(), read.values(), strict=True):
        conversation = _conversations.decode(text) if text else Conversation()
        conversation.count(-1, changes)
        for edit in edits:
            edit(conversation)
        conversation.count(+1, changes)
        conversation.forget_the_oldest()
        shelve(owner, "conversation", name, msgspec.json.encode(conversation).decode())
    tallies = {
        _tally_key(name): {field: amount for field, amount in fields.items() if amount}
        for name, fields in changes.items()
    }
    head = f"{PREFIX}batch:{batch.name}", time.time(), limits.RECORD_EXPIRY_S, limits.TALLY_EXPIRY_S
    owners = {filing.owner for filing in batch.filings}
    return msgspec.msgpack.encode(
        (*head, limits.KEPT_RECORDS, read, shelves, tallies, _OWNERS, owners)
    )


def _key(owner: str, kind: str, name: str) -> str:
    """An owner's name has no colon, so no id reaches into another's keys."""
    return f"{PREFIX}{owner}:{kind}:{name}"


def _tally_key(name: str) -> str:
    return f"{PREFIX}tally:{name}"


def _unavailable(why: str) -> RequestError:
    return RequestError(f"{why}.", code="unavailable", status=503)
