"""Usage by tenant and model, kept so that nothing is counted twice and a fault loses none of it.

Each ingress has a *page* with all that it has counted, which it writes whole. So a write may be
repeated, and a Redis that has lost its latest writes gets them again. A copy stays in Ray's own
store, for an ingress that ends while Redis is away. The usage is the sum of the newest pages.
"""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from guiderail.deployments.ingress.spare_redis import SpareRedis
from guiderail.deployments.ingress.tenants.ray_copies import RayCopies
from guiderail.errors import RequestError

logger = logging.getLogger("ray.serve")

KEY = "guiderail:usage:v1"
REWRITE_S = 5.0
_BETWEEN_WRITES_S = 0.1
_BETWEEN_COPIES_S = 1.0
_TIDY_S = 3600.0
_FOLDED_AFTER_S = 7 * 24 * 3600
_FOLDED = "earlier"

# A page is JSON that starts with its version, and an older one never replaces a newer.
_WRITE = """
local version = string.match(redis.call('HGET', KEYS[1], ARGV[1]) or '[0', '%d+')
if tonumber(version) <= tonumber(string.match(ARGV[2], '%d+')) then
  redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
end
return 1
"""
# Takes the name and text of each page that was read, then the name and text of their sum.
_FOLD = """
for at = 1, #ARGV - 2, 2 do
  if (redis.call('HGET', KEYS[1], ARGV[at]) or '') ~= ARGV[at + 1] then return 0 end
end
for at = 1, #ARGV - 2, 2 do redis.call('HDEL', KEYS[1], ARGV[at]) end
return redis.call('HSET', KEYS[1], ARGV[#ARGV - 1], ARGV[#ARGV])
"""

Totals = dict[str, dict[str, dict[str, int]]]
"""By tenant, model and figure."""


class Page(NamedTuple):
    version: int
    written_at: float
    totals: Totals


_decoded = msgspec.json.Decoder(Page).decode


class Ledger:
    def __init__(self, copies: RayCopies) -> None:
        self.redis = SpareRedis("Counting usage", wait_s=1)
        self._copies, self._has_copies = copies, True
        self._name = uuid.uuid4().hex
        self._totals: Totals = {}
        self._version = self._copied_version = 0
        self._copied_at = self._tidy_at = 0.0
        self._changed = asyncio.Event()

    def add(self, tenant: str, model: str, amounts: Mapping[str, int]) -> None:
        _add(self._totals, tenant, model, amounts)
        self._version += 1
        self._changed.set()

    async def read(self) -> tuple[Totals, bool]:
        """Also whether Redis had its say. Without, it is what this cluster has counted lately."""
        await asyncio.sleep(3 * _BETWEEN_WRITES_S)  # for what the others counted just now
        stored = await self.redis.ask(lambda redis: redis.hgetall(KEY))
        if stored is None:
            await asyncio.sleep(_BETWEEN_COPIES_S)
        if (copies := await self._read_copies()) is None and stored is None:
            message = "The usage cannot be read: neither Redis nor Ray's head answers."
            raise RequestError(message, code="unavailable", status=503)
        pages = {name.decode(): _decoded(text) for name, text in (stored or {}).items()}
        for name, page in [*(copies or {}).items(), (self._name, self._page())]:
            if name not in pages or page.version > pages[name].version:
                pages[name] = page
        return _sum(pages.values()), stored is not None

    async def keep(self) -> None:
        """Writes for as long as the ingress lives."""
        while True:
            self._changed.clear()
            await self.write()
            if time.monotonic() >= self._tidy_at and await self._tidy():
                self._tidy_at = time.monotonic() + _TIDY_S
            await asyncio.sleep(_BETWEEN_WRITES_S)
            is_copied = self._copied_version == self._version
            with suppress(TimeoutError):
                async with asyncio.timeout(REWRITE_S if is_copied else _BETWEEN_COPIES_S / 4):
                    await self._changed.wait()

    async def write(self, *, is_last: bool = False) -> None:
        if not (page := self._page()).version:
            return
        text = msgspec.json.encode(page)
        if not await self._store(self._name, text):
            self._tidy_at = 0  # It may come back without the pages of ingresses that have ended.
        is_due = is_last or time.monotonic() >= self._copied_at + _BETWEEN_COPIES_S / 2
        if is_due and page.version != self._copied_version:
            self._copied_at = time.monotonic()
            if await self._with_copies(self._copies.put, self._name, text) is not False:
                self._copied_version = page.version

    def _page(self) -> Page:
        return Page(self._version, time.time(), self._totals)

    async def _tidy(self) -> bool:
        """Gives Redis what only the copies have, and folds old pages into one."""
        if (stored := await self.redis.ask(lambda redis: redis.hgetall(KEY))) is None:
            return False
        texts, now = {name.decode(): text for name, text in stored.items()}, time.time()
        for name, page in (await self._read_copies() or {}).items():
            if name not in texts or _decoded(texts[name]).version < page.version:
                texts[name] = msgspec.json.encode(page._replace(written_at=now))
                if not await self._store(name, texts[name]):
                    return False
            elif now - page.written_at > _FOLDED_AFTER_S / 7:
                await self._with_copies(self._copies.delete, name)
        ages = {name: now - _decoded(text).written_at for name, text in texts.items()}
        if old := {name: texts[name] for name, age in ages.items() if age > _FOLDED_AFTER_S}:
            old[_FOLDED] = texts.get(_FOLDED, b"")
            if len(old) > 1:
                await self._fold(old)
        return True

    async def _store(self, name: str, text: bytes) -> bool:
        return bool(await self.redis.ask(lambda redis: redis.eval(_WRITE, 1, KEY, name, text)))

    async def _fold(self, texts: dict[str, bytes]) -> None:
        whole = Page(0, 0, _sum(_decoded(text) for text in texts.values() if text))
        arguments: list[Any] = [*chain(*texts.items()), _FOLDED, msgspec.json.encode(whole)]
        await self.redis.ask(lambda redis: redis.eval(_FOLD, 1, KEY, *arguments))

    async def _read_copies(self) -> dict[str, Page] | None:
        if (texts := await self._with_copies(self._copies.read)) is False:
            return None
        return {name: _decoded(text) for name, text in texts.items()}

    async def _with_copies(self, method: Any, *arguments: Any) -> Any:
        """False if it fails."""
        try:
            result = await asyncio.to_thread(method, *arguments)
        except OSError as error:
            if self._has_copies:
                logger.warning("Counting usage without Ray's store: %s", error)
            result = False
        self._has_copies = result is not False
        return result


def _add(totals: Totals, tenant: str, model: str, amounts: Mapping[str, int]) -> None:
    models = totals.setdefault(tenant, {})
    models[model] = dict(Counter(models.get(model)) + Counter(amounts))


def _sum(pages: Iterable[Page]) -> Totals:
    totals: Totals = {}
    for page in pages:
        for tenant, models in page.totals.items():
            for model, amounts in models.items():
                _add(totals, tenant, model, amounts)
    return totals
