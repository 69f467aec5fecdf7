"""The deployment that compiles each grammar once, before any engine is given it."""

import asyncio
import logging
from itertools import product
from typing import Any

from guiderail.deployments.catalog import Catalog
from guiderail.deployments.grammar_service.client import NOT_READY
from guiderail.deployments.messages import GrammarReady, Refusal, encode, grammar_requests
from guiderail.deployments.metrics import counter, publish_ours
from guiderail.deployments.settings import FrontSettings, redis_url_on_node
from guiderail.errors import RequestError
from guiderail.grammar_cache.cache import GrammarCache
from guiderail.grammar_cache.compiler.pool import CompilerPool
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.grammar_cache.records import Limits
from guiderail.grammar_cache.store import Counts
from guiderail.grammar_cache.token_table import TokenTable

logger = logging.getLogger("ray.serve")

_COUNTED = {
    "hits": "Grammars that the service found compiled, or being compiled",
    "misses": "Grammars that the service had not seen",
    "compiles": "Grammars that the service compiled",
    "refusals": "Grammars that failed to compile, or passed a limit",
    "compile_seconds": "Processor time that the service spent compiling",
}
_COUNTERS = {name: counter(f"grammar_{name}", words, "type") for name, words in _COUNTED.items()}


class GrammarService:
    _cache: GrammarCache

    def __init__(self) -> None:
        self._pool = CompilerPool()
        self._catalog = Catalog()
        self._tables: dict[str, TokenTable] = {}
        self._held_digests: set[str] = set()
        self._updating = asyncio.Lock()
        for one, kind in product(_COUNTERS.values(), ConstraintType):
            one.labels(kind)

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """Serve awaits this before the replica is ready, so no request waits for a cold child."""
        settings = FrontSettings.model_validate(config)
        publish_ours()
        await self._configure_cache(settings)
        await self._catalog.update(settings.models)
        tables = {}
        for model in settings.models:
            try:
                tables[model] = await self._table(model)
            except Exception as error:
                logger.error("No grammars for %s until its files load: %s", model, error)
        # A model's last vocabulary stays, for preprocessors that still have it.
        replaced = [table for model, table in self._tables.items() if model in settings.models]
        self._tables = tables
        await self._hold([*replaced, *tables.values()])

    async def compile(self, payload: bytes) -> bytes:
        request = grammar_requests.decode(payload)
        try:
            digest = await self._digest(request.model, request.table_digest)
            key = await self._cache.ensure(digest, request.constraint)
            return encode(GrammarReady(key, self._cache.is_quick(key)))
        except RequestError as error:
            return encode(Refusal.of(error))

    async def stats(self) -> Counts:
        """Counts by constraint type: the whole cluster's, or this replica's without Redis."""
        return await self._cache.counts()

    async def _configure_cache(self, settings: FrontSettings) -> None:
        grammars = settings.grammars
        limits = Limits(grammars.compile_timeout_s, grammars.compile_memory_mb)
        redis_url = redis_url_on_node(settings.redis_url)
        old: GrammarCache | None = getattr(self, "_cache", None)
        if old is not None and old.redis_url == redis_url:
            old.limits, old.expiry_s = limits, grammars.expiry_s
            return
        self._cache = GrammarCache(self._pool, redis_url, limits, grammars.expiry_s, _count)
        if old is not None:
            await old.settle()
            await old.close()

    async def _digest(self, model: str, wanted: str | None) -> str:
        if wanted in self._held_digests:
            return wanted
        table = await self._table(model) if model in self._catalog.models else None
        if table is None or wanted not in (None, table.digest):
            message = f"The grammar service does not hold this vocabulary of {model!r}"
            raise RequestError(message, code=NOT_READY, status=503)
        if table.digest not in self._held_digests:
            self._tables[model] = table
            await self._hold(list(self._tables.values()))
        return table.digest

    async def _table(self, model: str) -> TokenTable:
        return (await self._catalog.family(model)).vocabulary.table

    async def _hold(self, tables: list[TokenTable]) -> None:
        by_digest = {table.digest: table for table in tables}
        async with self._updating:
            self._held_digests &= by_digest.keys()
            await self._pool.set_tables(by_digest)
            self._held_digests = set(by_digest)


def _count(kind: ConstraintType, name: str, amount: float) -> None:
    _COUNTERS[name].labels(kind).inc(amount)
