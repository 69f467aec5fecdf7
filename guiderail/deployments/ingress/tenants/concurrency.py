"""The turns that a tenant has under way, over all ingresses.

Each ingress writes its own count, never a change, so a write that is lost or repeated does no
harm. The count of an ingress that has died lapses.
"""

import itertools
import math
import uuid
from collections import Counter

from guiderail.deployments.ingress.spare_redis import Command, SpareRedis
from guiderail.deployments.ingress.tenants.over_quota import OverQuota

LEASE_S = 10.0

# An ingress's entry is "SERIAL TURNS LAPSES_AT". The serial tells a write that was overtaken.
_COUNT = """
local ingress, serial, held, asked, limit, lease_ms = ARGV[1], unpack(ARGV, 2)
local clock = redis.call('TIME')
local now, others, is_late = clock[1] * 1000 + math.floor(clock[2] / 1000), 0, false
local entries = redis.call('HGETALL', KEYS[1])
for at = 1, #entries, 2 do
  local written, turns, lapses_at = string.match(entries[at + 1], '(%d+) (%d+) (%d+)')
  if entries[at] == ingress then
    is_late = tonumber(written) > tonumber(serial)
  elseif tonumber(lapses_at) < now then
    redis.call('HDEL', KEYS[1], entries[at])
  else
    others = others + turns
  end
end
local fits = others + held + asked <= tonumber(limit)
if not is_late then
  local turns = held + (fits and asked or 0)
  redis.call('HSET', KEYS[1], ingress, string.format('%d %d %.0f', serial, turns, now + lease_ms))
  redis.call('PEXPIRE', KEYS[1], lease_ms)
end
return fits and 1 or 0
"""


class Concurrency:
    def __init__(self, redis: SpareRedis) -> None:
        self._redis = redis
        self._name = uuid.uuid4().hex
        self._serials = itertools.count()
        self._held: Counter[str] = Counter()

    async def enter(self, tenant: str, turns: int, limit: int, ingresses: int) -> None:
        """Raises, or holds the turns until `add` takes them off."""
        if turns > limit:
            raise OverQuota.for_good(tenant, limit, turns)
        if (held := self._held[tenant]) + turns > limit:
            raise OverQuota(tenant, "concurrent", limit)
        write = self._write(tenant, turns, limit)
        self._held[tenant] += turns
        try:
            if (fits := await self._redis.ask(write)) is None:
                fits = not held or held + turns <= math.ceil(limit / ingresses)
            if not fits:
                raise OverQuota(tenant, "concurrent", limit)
        except BaseException:
            self.add(tenant, -turns)
            raise

    def add(self, tenant: str, turns: int) -> None:
        self._held[tenant] += turns
        self._redis.tell(self._write(tenant))

    def renew(self) -> None:
        for tenant in +self._held:
            self.add(tenant, 0)

    def _write(self, tenant: str, asked: int = 0, limit: int = 0) -> Command:
        """Of the turns that are held at this moment, and of those `asked` if they fit."""
        serial, held = next(self._serials), self._held[tenant]
        values = self._name, serial, held, asked, limit, round(LEASE_S * 1000)
        key = f"guiderail:quota:v1:{tenant}:concurrent"
        return lambda redis: redis.eval(_COUNT, 1, key, *map(str, values))
