"""Gives the verdict on a constraint, compiling each key once for the whole cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachetools import TLRUCache
from msgspec.structs import replace
from redis.lock import Lock

from guiderail.errors import RequestError
from guiderail.grammar_cache.compiler.children import ChildDiedError
from guiderail.grammar_cache.compiler.lane import OverloadedError
from guiderail.grammar_cache.compiler.pool import Compilation, CompilerPool
from guiderail.grammar_cache.compiler.protocol import Job
from guiderail.grammar_cache.constraint import Constraint, ConstraintType
from guiderail.grammar_cache.records import Entry, Limits
from guiderail.grammar_cache.store import LEASE_S, Counts, RedisStore, StoreUnavailableError
from guiderail.grammar_cache.tally import Tally

REFUSAL_EXPIRY_S = 600.0

_REMEMBERED_VERDICTS = 20_000
_LONGEST_POLL_S = 0.1
_QUICK_S = 0.01

Observer = Callable[[ConstraintType, str, float], None]


@dataclass(frozen=True)
class _Remembered:
    """A verdict in this process's memory, which stands in for Redis while there is none."""

    refusal: str | None
    limits: Limits
    compile_s: float


class GrammarCache:
    """Belongs to one event loop, and never blocks it. `limits` and `expiry_s` may be changed."""

    def __init__(
        self,
        pool: CompilerPool,
        redis_url: str | None,
        limits: Limits,
        expiry_s: float,
        observer: Observer | None = None,
    ) -> None:
        self.redis_url = redis_url
        self.limits = limits
        self.expiry_s = expiry_s
        self._pool = pool
        self._store = RedisStore(redis_url) if redis_url else None
        self._tally = Tally(self._store)
        self._observer = observer
        self._memory: TLRUCache[str, _Remembered] = TLRUCache(
            _REMEMBERED_VERDICTS, lambda _key, known, now: now + self._lifetime_s(known.refusal)
        )
        self._under_way: dict[str, asyncio.Task[str | None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    async def ensure(self, table_digest: str, constraint: Constraint) -> str:
        """Returns the key of a grammar that is known to compile, or raises RequestError.

        The pool must hold the vocabulary. The work goes on if the caller is cancelled.
        """
        key = constraint.key(table_digest)
        if key in self._under_way:
            self._count(constraint.type, "hits")
        else:
            job = Job(key, table_digest, constraint, self.limits)
            self._under_way[key] = self._track(self._refusal_of(job))
            self._under_way[key].add_done_callback(lambda _: self._under_way.pop(key))
        try:
            refusal = await asyncio.shield(self._under_way[key])
        except (OverloadedError, TimeoutError):
            message = "Too many costly grammars are being compiled; try again shortly"
            raise RequestError(message, code="grammar_queue_full", status=429) from None
        except ChildDiedError:
            raise RequestError("The grammar compiler does not start", status=503) from None
        if refusal is not None:
            raise RequestError(refusal, code="invalid_grammar")
        return key

    def is_quick(self, key: str) -> bool:
        """Whether an ensured grammar compiles too quickly for asking Redis to be worth a wait."""
        known = self._memory.get(key)
        return known is not None and known.compile_s < _QUICK_S

    async def counts(self) -> Counts:
        return await asyncio.to_thread(self._tally.counts)

    async def settle(self) -> None:
        """Waits for the work under way, and for compiled forms that no request waited for."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.settle()
        await asyncio.to_thread(self._tally.close)
        if self._store is not None:
            self._store.close()

    async def _refusal_of(self, job: Job) -> str | None:
        # The compile's own deadline is in processor time. This one bounds queues and a busy node.
        deadline = asyncio.get_running_loop().time() + 4 * job.limits.timeout_s + 30
        if self._store is not None:
            with suppress(StoreUnavailableError):
                return await self._shared_refusal(self._store, job, deadline)
        known = self._memory.get(job.key)
        if known is not None and _still_holds(known, job):
            self._count(job.constraint.type, "hits")
            return known.refusal
        return (await self._compile(job, deadline, export=False)).verdict.refusal

    async def _shared_refusal(self, store: RedisStore, job: Job, deadline: float) -> str | None:
        async with asyncio.timeout_at(deadline):
            pause_s = 0.005
            while (found := await asyncio.to_thread(self._entry_or_lease, store, job)) is None:
                await asyncio.sleep(pause_s)
                pause_s = min(pause_s * 1.5, _LONGEST_POLL_S)
        if isinstance(found, Entry):
            self._count(job.constraint.type, "hits")
            self._memory[job.key] = _Remembered(found.refusal, job.limits, found.compile_s)
            return found.refusal
        renewing = self._track(_keep_renewing(store, found))
        try:
            return await self._compile_and_share(store, job, deadline)
        finally:
            renewing.cancel()
            with suppress(StoreUnavailableError):
                await asyncio.to_thread(store.release, found)

    def _entry_or_lease(self, store: RedisStore, job: Job) -> Entry | Lock | None:
        """None while another replica compiles the key."""
        if (entry := self._stored_entry(store, job)) is not None:
            return entry
        lease = store.lease(job.key)
        # The last holder may have finished between those two steps.
        if lease is not None and (entry := self._stored_entry(store, job)) is not None:
            store.release(lease)
            return entry
        return lease

    def _stored_entry(self, store: RedisStore, job: Job) -> Entry | None:
        entry = store.entry(job.key)
        if entry is None or not _still_holds(entry, job):
            return None
        if entry.refusal is None:
            with suppress(StoreUnavailableError):  # A full or read-only Redis still gives verdicts.
                store.keep(job.key, job.table_digest, self.expiry_s)
        return entry

    async def _compile_and_share(self, store: RedisStore, job: Job, deadline: float) -> str | None:
        compilation = await self._compile(job, deadline, export=True)
        verdict, form = compilation.verdict, compilation.compiled_form
        entry = Entry(job.key, job.constraint, job.limits, verdict.compile_s, verdict.refusal)
        if form is not None:
            self._track(form)
            if compilation.worth_waiting_for:
                await asyncio.wait([form], timeout=deadline - asyncio.get_running_loop().time())
        if form is not None and form.done():
            await asyncio.to_thread(self._share, store, job, entry, await form)
        else:
            await asyncio.to_thread(self._share, store, job, entry, None)
            if form is not None:
                self._track(self._share_later(store, job, entry, form))
        return verdict.refusal

    async def _share_later(
        self, store: RedisStore, job: Job, entry: Entry, form: asyncio.Task[bytes | None]
    ) -> None:
        if (packed := await form) is not None:
            await asyncio.to_thread(self._share, store, job, entry, packed)

    def _share(self, store: RedisStore, job: Job, entry: Entry, form: bytes | None) -> None:
        with suppress(StoreUnavailableError):
            entry = replace(entry, has_compiled_form=form is not None)
            store.put(entry, form, self._lifetime_s(entry.refusal))
            if entry.refusal is None:
                store.keep(job.key, job.table_digest, self.expiry_s)

    async def _compile(self, job: Job, deadline: float, *, export: bool) -> Compilation:
        kind = job.constraint.type
        self._count(kind, "misses")
        async with asyncio.timeout_at(deadline):
            compilation = await self._pool.compile(job, export=export)
        verdict = compilation.verdict
        self._count(kind, "compiles" if verdict.refusal is None else "refusals")
        self._count(kind, "compile_seconds", verdict.compile_s)
        self._memory[job.key] = _Remembered(verdict.refusal, job.limits, verdict.compile_s)
        return compilation

    def _lifetime_s(self, refusal: str | None) -> float:
        return self.expiry_s if refusal is None else min(self.expiry_s, REFUSAL_EXPIRY_S)

    def _count(self, kind: ConstraintType, name: str, amount: float = 1) -> None:
        self._tally.add(kind, name, amount)
        if self._observer is not None and amount > 0:
            self._observer(kind, name, amount)

    def _track(self, work: Awaitable[Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _still_holds(known: Entry | _Remembered, job: Job) -> bool:
    """Other limits may lead to another verdict on a grammar that was refused."""
    return known.refusal is None or known.limits == job.limits


async def _keep_renewing(store: RedisStore, lease: Lock) -> None:
    while True:
        await asyncio.sleep(LEASE_S / 4)
        with suppress(StoreUnavailableError):
            await asyncio.to_thread(store.renew, lease)
