"""Counts what a process does, and reports it to Redis away from any request."""

import threading
from collections import Counter, defaultdict
from contextlib import suppress

from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.grammar_cache.store import (
    COUNTS,
    MAX_RANKED_KEYS,
    Counts,
    RedisStore,
    StoreUnavailableError,
)

_REPORT_EVERY_S = 0.5


class Tally:
    """Its thread is also the one that finds out when a hung Redis answers again."""

    def __init__(self, store: RedisStore | None) -> None:
        self._store = store
        self._own: Counts = {kind.value: dict.fromkeys(COUNTS, 0) for kind in ConstraintType}
        self._unreported: defaultdict[tuple[ConstraintType, str], float] = defaultdict(float)
        self._uses: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._counting = threading.Lock()
        self._reporting = threading.Lock()
        self._closed = threading.Event()
        if store is not None:
            threading.Thread(target=self._keep_reporting, name="grammar-tally", daemon=True).start()

    def add(self, kind: ConstraintType, name: str, amount: float = 1) -> None:
        with self._counting:
            self._own[kind][name] += amount
            self._unreported[kind, name] += amount

    def use(self, table_digest: str, key: str) -> None:
        with self._counting:
            uses = self._uses[table_digest]
            if key in uses or len(uses) < MAX_RANKED_KEYS:
                uses[key] += 1

    def counts(self) -> Counts:
        """The whole cluster's, or this process's own when there is no Redis to ask."""
        if self._store is not None and not self._store.hung:
            with suppress(StoreUnavailableError):
                self._report()
                return self._store.counts()
        with self._counting:
            return {kind: dict(counts) for kind, counts in self._own.items()}

    def close(self) -> None:
        self._closed.set()
        self._report()

    def _keep_reporting(self) -> None:
        while not self._closed.wait(_REPORT_EVERY_S):
            self._report()

    def _report(self) -> None:
        with self._reporting, suppress(StoreUnavailableError):
            store = self._store
            if store is None or not (self._unreported or self._uses or store.hung):
                return
            # Counts wait out an outage here. Once sent they are never sent again, since a Redis
            # that timed out may still apply them.
            store.ping()
            with self._counting:
                counts, self._unreported = self._unreported, defaultdict(float)
                uses, self._uses = self._uses, defaultdict(Counter)
            store.add_counts(counts)
            for table_digest, by_key in uses.items():
                store.add_uses(table_digest, by_key)
