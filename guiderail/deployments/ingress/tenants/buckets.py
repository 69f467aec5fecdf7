"""A quota for each minute: a token bucket of pyrate-limiter's, which all ingresses share."""

import math
import time
from inspect import isawaitable
from typing import Any

from pyrate_limiter import GCRA, Duration, InMemoryStateStore, Rate, RedisStateStore
from redis.asyncio import Redis

from guiderail.deployments.ingress.spare_redis import SpareRedis
from guiderail.deployments.ingress.tenants.over_quota import OverQuota, Quota

_GCRA = GCRA()
# The library refills in whole microseconds, so a large quota is counted in larger units.
_MOST_UNITS = 600_000
_MOST_DEBT_MINUTES = 24 * 60


class Bucket:
    """It also keeps this ingress's part of the quota, which decides while Redis does not."""

    def __init__(self, redis: SpareRedis, tenant: str, quota: Quota, limit: int) -> None:
        self._redis, self._tenant, self._quota, self._limit = redis, tenant, quota, limit
        self._unit = math.ceil(limit / _MOST_UNITS)
        self._units = limit // self._unit
        self._own = InMemoryStateStore()
        self._shared: RedisStateStore | None = None
        self._is_alone = True

    async def take(self, amount: int, ingresses: int) -> int:
        """Gives what it took, or raises. More than it ever holds takes all, once it is full."""
        whole, part = self._rate(1), self._rate(ingresses)
        units = min(math.ceil(amount / self._unit), whole.limit)
        answer = await self._redis.ask(lambda redis: self._try(self._store(redis), whole, units))
        self._is_alone = answer is None
        if answer is None:
            units = min(units, part.limit)
            answer = await self._try(self._own, part, units)
        elif answer is True:
            self._charge_own(part, units)
        if isinstance(answer, OverQuota):
            raise answer
        return units * self._unit

    def charge(self, amount: int, ingresses: int) -> None:
        """For what is used already, so it may leave a debt. Less than nothing is given back."""
        if units := round(amount / self._unit):
            self._charge_own(self._rate(ingresses), units)
            rates = [_with_credit(self._rate(1))]
            self._redis.tell(lambda redis: self._store(redis).check(_GCRA, rates, _now_ms(), units))

    def _charge_own(self, part: Rate, units: int) -> None:
        """With Redis one ingress may rightly use more than its part, and owes nothing for that."""
        now_ms = _now_ms()
        if not self._is_alone:
            used = _GCRA.consumed([part], self._own.read(_GCRA, [part]), now_ms)
            units = min(units, part.limit - used)
        self._own.check(_GCRA, [_with_credit(part)], now_ms, units)

    async def _try(self, store: Any, rate: Rate, units: int) -> OverQuota | bool:
        decision = await _result(store.check(_GCRA, [rate], now_ms := _now_ms(), units))
        if decision.allowed:
            return True
        used = _GCRA.consumed([rate], await _result(store.read(_GCRA, [rate])), now_ms)
        return OverQuota(
            *(self._tenant, self._quota, self._limit),
            remaining=max(0, rate.limit - used) * self._unit,
            retry_s=decision.retry_after_ms / 1000,
            reset_s=60 * used / rate.limit,
        )

    def _rate(self, ingresses: int) -> Rate:
        return Rate(math.ceil(self._units / ingresses), Duration.MINUTE)

    def _store(self, redis: Redis) -> Any:
        """A new limit starts with a full bucket."""
        if self._shared is None or self._shared.redis is not redis:
            key = f"guiderail:quota:v1:{self._tenant}:{self._quota}:{self._limit}"
            self._shared = RedisStateStore(redis, key)
        return self._shared


def _with_credit(rate: Rate) -> Rate:
    return Rate(rate.limit, rate.interval, burst=rate.limit * _MOST_DEBT_MINUTES)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


async def _result(reply: Any) -> Any:
    return await reply if isawaitable(reply) else reply
