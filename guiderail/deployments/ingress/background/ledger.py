"""A background response in Redis: who may write it, and what has been written.

All of it is in the hash of its stored response, so it expires, is evicted and is deleted as one.
Each change is one script, which checks the writer and goes by Redis's clock alone.

| Field | Holds |
|---|---|
| `status`, `error` | What `response` does not say yet, or never will |
| `writer`, `takeovers` | The one name that may write, and the claims since the last batch |
| `job`, `request` | What another ingress needs to begin, until the end |
| `batches`; `f0`, `n0`, `r0`, ... | Each one's frames, the events so far, and its `Progress` |
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec
from redis.asyncio import Redis

from guiderail.deployments.ingress.contract import Caller
from guiderail.deployments.ingress.journal import Arm
from guiderail.deployments.messages import Admitted, Delta
from guiderail.deployments.settings import FrontSettings
from guiderail.parsers.dialects.fields import unsupported
from guiderail.parsers.dialects.responses.encoder import Identity

LEASES = "guiderail:background:v1"
"""The keys of the unfinished responses, by the time at which another may take each over."""
LEASE_S = 5.0

Fields = Mapping[Any, bytes | str]
Step = Literal["begin", "go", "release", "end"]
Outcome = int | Literal["ended", "cancelled", "lost"]
"""A number is how many batches Redis holds. Only one writer ever hears `ended`."""

_BATCHES_A_READ = 256

_PRELUDE = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function heir_of(record) return KEYS[1] .. ':' .. record end
local function unfinished(status) return status == 'queued' or status == 'in_progress' end
"""

_WRITE = """
local leases, record = KEYS[1], KEYS[2]
local writer, step, lease_ms, expiry_ms = unpack(ARGV, 1, 4)
local first, last = tonumber(ARGV[5]), tonumber(ARGV[6])
local holder, status, held = unpack(redis.call('HMGET', record, 'writer', 'status', 'batches'))
held = tonumber(held or 0)
if not holder and step ~= 'begin' then
  -- It was deleted, or Redis has lost it. It still ends with its last writer, who counts it.
  if (redis.call('GET', heir_of(record)) or writer) ~= writer then return 'lost' end
  redis.call('ZREM', leases, record)
  return 'ended'
end
if holder and holder ~= writer then return 'lost' end
if holder and redis.call('HEXISTS', record, 'job') == 0 then return 'ended' end

local cancelled = status == 'cancelled'
-- Redis may have restarted with fewer batches, and an old call may arrive after its repeat.
local follows = first <= held and (held <= last or step == 'end')
if follows and not cancelled then
  for at = 7, #ARGV, 2 do redis.call('HSET', record, ARGV[at], ARGV[at + 1]) end
  if last > held or step == 'release' then redis.call('HSET', record, 'takeovers', 0) end
  held = math.max(held, last)
  redis.call('HSET', record, 'writer', writer, 'batches', held)
end
for at = 2, #KEYS do redis.call('PEXPIRE', KEYS[at], expiry_ms) end
if step == 'end' and (follows or cancelled) then
  redis.call('HDEL', record, 'job', 'request', 'takeovers')
  for at = 0, held - 1 do redis.call('HDEL', record, 'r' .. at) end
  if redis.call('HEXISTS', record, 'turn') == 1 then redis.call('HDEL', record, 'input') end
  redis.call('ZREM', leases, record)
  return 'ended'
end
redis.call('ZADD', leases, step == 'release' and follows and 0 or now + lease_ms, record)
return cancelled and 'cancelled' or held
"""

_CLAIM = """
local leases, writer, most, lease_ms, expiry_ms = KEYS[1], unpack(ARGV)
local claimed = {}
for _, record in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, now, 'LIMIT', 0, most)) do
  if redis.call('HEXISTS', record, 'job') == 1 then
    redis.call('HSET', record, 'writer', writer)
    redis.call('SET', heir_of(record), writer, 'PX', expiry_ms)
    redis.call('ZADD', leases, now + lease_ms, record)
    table.insert(claimed, {record, redis.call('HINCRBY', record, 'takeovers', 1)})
  else
    redis.call('ZREM', leases, record)
  end
end
return claimed
"""

_CANCEL = """
local status = redis.call('HGET', KEYS[1], 'status')
if unfinished(status) then redis.call('HSET', KEYS[1], 'status', 'cancelled') end
return status
"""

_READ = """
local record, start, most = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
local status, held = unpack(redis.call('HMGET', record, 'status', 'batches'))
if not status then return false end
held = tonumber(held)
local function events_in(batches)
  return batches == 0 and 0 or tonumber(redis.call('HGET', record, 'n' .. batches - 1))
end
local low, high = 0, held
while low < high do
  local middle = math.floor((low + high) / 2)
  if events_in(middle + 1) > start then high = middle else low = middle + 1 end
end
local packed, last = {}, math.min(held, low + most)
for at = low, last - 1 do table.insert(packed, redis.call('HGET', record, 'f' .. at)) end
return {packed, events_in(low), events_in(last), last == held and not unfinished(status) and 1 or 0}
"""


class Job(msgspec.Struct, frozen=True):
    """Read by other releases too, so a new field needs a default."""

    owner: str
    caller: Caller
    identity: Identity
    many_values: bool
    logs: list[str]
    """The keys of its earlier turns, which must live as long as it does."""
    arm: Arm | None = None


class Progress(msgspec.Struct, frozen=True):
    replies: list[Admitted | Delta]
    """Those since the batch before."""
    checksum: int
    """Of the text of all events so far."""
    age_s: float
    """Of the request."""
    takeovers: int


class Batch(NamedTuple):
    """It never changes once it is made, so it may be sent again."""

    frames: bytes
    events: int
    progress: bytes


class Kept(NamedTuple):
    job: bytes
    request: bytes
    events: int
    progress: list[bytes]


class Page(NamedTuple):
    batches: list[bytes]
    first: int
    """The sequence number of the first event in them."""
    after: int
    is_last: bool


@dataclass
class Ledger:
    """Each method raises RequestError, with status 503, when Redis does not answer in time."""

    _connect: Callable[[], AbstractAsyncContextManager[Redis | None]]
    _settings: Callable[[], FrontSettings]

    @property
    def expiry_s(self) -> float:
        return self._settings().response_expiry_s

    async def check(self) -> None:
        """Goes first, so that no engine begins what could not be stored."""
        if self._settings().responses_redis_url_on_node() is None:
            raise unsupported("background", "a background response without Redis")
        await self._run("", [], [])

    async def write(
        self,
        keys: Sequence[str],
        writer: str,
        step: Step,
        first: int,
        batches: Sequence[Batch],
        fields: Fields,
    ) -> Outcome:
        """Adds the batches from number `first` on. `keys` are the response's own, and its logs."""
        arguments: list[Any] = [writer, step, *self._times_ms(), first, first + len(batches)]
        for at, (frames, events, progress) in enumerate(batches, first):
            arguments += f"f{at}", frames, f"n{at}", events, f"r{at}", progress
        reply = await self._run(_WRITE, [LEASES, *keys], [*arguments, *chain(*fields.items())])
        outcome: Outcome = reply if isinstance(reply, int) else reply.decode()
        return outcome

    async def claim(self, writer: str, most: int) -> dict[str, int]:
        """The keys of responses whose lease had ended, each with its count of takeovers."""
        claimed = await self._run(_CLAIM, [LEASES], [writer, most, *self._times_ms()])
        return {key.decode(): takeovers for key, takeovers in claimed or ()}

    async def load(self, key: str) -> Kept | None:
        async with self._connect() as redis:
            assert redis
            job, request, batches = await redis.hmget(key, ["job", "request", "batches"])
            count = int(batches or 0)
            names = [f"n{count - 1}", *(f"r{at}" for at in range(count))]
            found: list[Any] = [job, request, *await redis.hmget(key, names)]
        return Kept(found[0], found[1], int(found[2]), found[3:]) if all(found) else None

    async def cancel(self, key: str) -> bool:
        """Whether it is a background response. One that has ended stays as it is."""
        return bool(await self._run(_CANCEL, [key], []))

    async def read(self, key: str, start: int) -> Page | None:
        """From the batch that holds this sequence number. None for no background response."""
        reply = await self._run(_READ, [key], [start, _BATCHES_A_READ])
        return Page(*reply) if reply else None

    async def forget(self, key: str) -> None:
        await self._run("redis.call('DEL', KEYS[1])", [key], [])

    def _times_ms(self) -> tuple[int, int]:
        return round(LEASE_S * 1000), max(1, round(self.expiry_s * 1000))

    async def _run(self, script: str, keys: Sequence[str], arguments: Sequence[Any]) -> Any:
        async with self._connect() as redis:
            return redis and await redis.register_script(_PRELUDE + script)(keys, arguments)
