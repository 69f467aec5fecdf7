"""The cache's keys in Redis. Every call blocks, for a bounded time."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import LockError
from redis.lock import Lock
from redis.retry import Retry

from guiderail.grammar_cache.constraint import KEY_PREFIX, ConstraintType
from guiderail.grammar_cache.records import Entry, pack, unpack

logger = logging.getLogger(__name__)

COUNTS = (
    "hits",
    "misses",
    "compiles",
    "refusals",
    "compile_seconds",
    "engine_hits",
    "engine_loads",
    "engine_compiles",
)
Counts = dict[str, dict[str, float]]
"""Each of COUNTS by constraint type."""

LEASE_S = 3.0
MAX_RANKED_KEYS = 4096

_TIMEOUT_S = 1.0
_SLOW_FAILURE_S = 0.25
_COUNTS_EXPIRY_S = 30 * 24 * 3600

_COMPILED = "guiderail:cache:compiled"
_LEASE = "guiderail:cache:lease"
_STATS = "guiderail:cache:stats"
_USES = "guiderail:cache:uses"


class StoreUnavailableError(Exception):
    """Redis did not do what was asked. The message never holds its password."""


class RedisStore:
    """Safe to share between threads.

    Once a call has failed slowly, the others fail at once until a `ping` gets through. So a hung
    Redis costs requests one timeout in all, not one each.
    """

    def __init__(self, url: str, *, quiet: bool = False) -> None:
        self._redis: Any = redis.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
        )
        self.hung = False
        self._warned_at = float("inf" if quiet else "-inf")

    def close(self) -> None:
        self._redis.close()

    def ping(self) -> None:
        with self._attempt(even_if_hung=True):
            self._redis.ping()
        self.hung = False

    def entry(self, key: str) -> Entry | None:
        """An entry that has lost its compiled form counts as absent, so that both are remade."""
        with self._attempt():
            # MGET, unlike GET, takes a value of the wrong Redis type for a missing one.
            entry = unpack(Entry, key, self._redis.mget(key)[0])
            if entry and entry.has_compiled_form and not self._redis.exists(_under(_COMPILED, key)):
                return None
            return entry

    def compiled_form(self, key: str) -> bytes | None:
        with self._attempt():
            packed: bytes | None = self._redis.mget(_under(_COMPILED, key))[0]
            return packed

    def drop_compiled_form(self, key: str) -> None:
        with self._attempt():
            self._redis.unlink(_under(_COMPILED, key))

    def put(self, entry: Entry, compiled_form: bytes | None, expiry_s: float) -> None:
        packed = pack(entry)
        if packed is None:
            return
        with self._attempt(), self._redis.pipeline(transaction=False) as batch:
            if compiled_form is not None:
                batch.set(_under(_COMPILED, entry.key), compiled_form, px=_ms(expiry_s))
            batch.set(entry.key, packed, px=_ms(expiry_s))
            batch.execute()

    def keep(self, key: str, table_digest: str, expiry_s: float) -> None:
        """Starts the key's lifetime again, and ranks it as used once if no engine has said more."""
        ranking = f"{_USES}:{table_digest}"
        with self._attempt(), self._redis.pipeline(transaction=False) as batch:
            batch.pexpire(key, _ms(expiry_s)).pexpire(_under(_COMPILED, key), _ms(expiry_s))
            batch.zadd(ranking, {key: 1}, nx=True)
            self._finish_ranking(batch, ranking)

    def lease(self, key: str) -> Lock | None:
        """The right to compile a key, unless another has it. It lapses unless it is renewed."""
        with self._attempt():
            lease: Lock = self._redis.lock(_under(_LEASE, key), LEASE_S, thread_local=False)
            return lease if lease.acquire(blocking=False) else None

    def renew(self, lease: Lock) -> None:
        with self._attempt(), suppress(LockError):
            lease.reacquire()

    def release(self, lease: Lock) -> None:
        with self._attempt(), suppress(LockError):
            lease.release()

    def add_uses(self, table_digest: str, uses: Mapping[str, int]) -> None:
        ranking = f"{_USES}:{table_digest}"
        with self._attempt(), self._redis.pipeline(transaction=False) as batch:
            for key, count in uses.items():
                batch.zincrby(ranking, count, key)
            self._finish_ranking(batch, ranking)

    def most_used(self, table_digest: str) -> list[str]:
        with self._attempt():
            ranked = self._redis.zrevrange(f"{_USES}:{table_digest}", 0, MAX_RANKED_KEYS - 1)
        return [key.decode() for key in ranked]

    def unrank(self, table_digest: str, key: str) -> None:
        with self._attempt():
            self._redis.zrem(f"{_USES}:{table_digest}", key)

    def add_counts(self, counts: Mapping[tuple[ConstraintType, str], float]) -> None:
        with self._attempt(), self._redis.pipeline(transaction=False) as batch:
            for (kind, name), amount in counts.items():
                batch.hincrbyfloat(f"{_STATS}:{kind}", name, amount)
                batch.expire(f"{_STATS}:{kind}", _COUNTS_EXPIRY_S)
            batch.execute()

    def counts(self) -> Counts:
        with self._attempt(), self._redis.pipeline(transaction=False) as batch:
            for kind in ConstraintType:
                batch.hmget(f"{_STATS}:{kind}", COUNTS)
            rows = batch.execute()
        return {
            kind.value: {name: _number(value) for name, value in zip(COUNTS, row, strict=True)}
            for kind, row in zip(ConstraintType, rows, strict=True)
        }

    def holdings(self, kind: ConstraintType) -> dict[str, int]:
        """How many entries and compiled forms of a type are stored, and the bytes of both."""
        with self._attempt(), self._redis.pipeline(transaction=False) as batch:
            entries, forms = self._keys(KEY_PREFIX, kind), self._keys(_COMPILED, kind)
            for key in entries | forms:
                batch.strlen(key)
            size = sum(batch.execute())
        return {"entries": len(entries), "compiled_forms": len(forms), "bytes": size}

    def clear(self, kind: ConstraintType) -> int:
        """Removes all that is known of one type, and says how many entries that was."""
        with self._attempt(), self._redis.pipeline(transaction=False) as batch:
            entries = self._keys(KEY_PREFIX, kind)
            for key in (*entries, *self._keys(_COMPILED, kind), f"{_STATS}:{kind}"):
                batch.unlink(key)
            for ranking in self._keys(_USES):
                for key, _ in self._redis.zscan_iter(ranking, f"{KEY_PREFIX}:{kind}:*", 1000):
                    batch.zrem(ranking, key)
            batch.execute()
        return len(entries)

    def _keys(self, *prefix: str) -> set[bytes]:
        return set(self._redis.scan_iter(":".join([*prefix, "*"]), count=1000))

    def _finish_ranking(self, batch: Any, ranking: str) -> None:
        *_, size = batch.expire(ranking, _COUNTS_EXPIRY_S).zcard(ranking).execute()
        if size > MAX_RANKED_KEYS:
            # Halving the survivors' counts lets today's keys overtake last month's.
            batch.zremrangebyrank(ranking, 0, -(MAX_RANKED_KEYS // 2) - 1)
            batch.zunionstore(ranking, {ranking: 0.5}).expire(ranking, _COUNTS_EXPIRY_S).execute()

    @contextmanager
    def _attempt(self, *, even_if_hung: bool = False) -> Iterator[None]:
        if self.hung and not even_if_hung:
            raise StoreUnavailableError("Redis does not answer")
        started = time.monotonic()
        try:
            yield
        except Exception as error:  # A wrong option in the URL, for one, raises TypeError.
            now = time.monotonic()
            self.hung = now - started > _SLOW_FAILURE_S
            # A pipeline puts the failed command, with its value, before the reason.
            reason = str(error).rpartition("caused error: ")[2]
            if now - self._warned_at > 60:
                self._warned_at = now
                logger.warning("Grammars are not shared while Redis fails: %s", reason)
            raise StoreUnavailableError(reason) from None


def _under(prefix: str, key: str) -> str:
    return prefix + key.removeprefix(KEY_PREFIX)


def _number(stored: bytes | None) -> float:
    value = float(stored or 0)
    return int(value) if value.is_integer() else value


def _ms(seconds: float) -> int:
    return max(1, round(seconds * 1000))
