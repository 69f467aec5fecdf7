"""How an engine gets a compiled grammar: from its own memory, then Redis, then by compiling."""

import ctypes
import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from cachetools import LRUCache

from guiderail.grammar_cache.compiling import available_threads, compile_constraint
from guiderail.grammar_cache.constraint import Constraint
from guiderail.grammar_cache.primed import PrimedCompiler
from guiderail.grammar_cache.records import CompiledForm, unpack
from guiderail.grammar_cache.store import RedisStore, StoreUnavailableError
from guiderail.grammar_cache.tally import Tally
from guiderail.grammar_cache.token_table import TokenTable

if TYPE_CHECKING:
    from xgrammar import CompiledGrammar

logger = logging.getLogger(__name__)

MEMORY_BYTES = 512 << 20
WARM_UP_S = 30.0
_TRIM_BYTES = 16 << 20


class GrammarLoader:
    """Safe to share between threads. Whatever Redis does, `get` gives the right grammar."""

    def __init__(self, table: TokenTable, redis_url: str | None, primer: str | None = None) -> None:
        """`primer` holds the rules that most of our grammars share, as EBNF that names no token."""
        self.table = table
        self._digest = table.digest
        self._tokenizer_info = table.tokenizer_info()
        self._threads = available_threads()
        self._primed = (
            PrimedCompiler(self._tokenizer_info, primer, self._threads) if primer else None
        )
        self._store = RedisStore(redis_url) if redis_url else None
        self._tally = Tally(self._store)
        self._lock = threading.Lock()
        self._held: LRUCache[str, CompiledGrammar] = LRUCache(MEMORY_BYTES, _size_of)
        self._untrimmed_bytes = 0
        self._under_way: dict[str, Future[CompiledGrammar]] = {}

    def get(self, constraint: Constraint, *, quick: bool = False) -> "CompiledGrammar":
        """Blocks. Raises xgrammar's error for a spec that does not compile.

        Redis is not asked for a grammar that the service found `quick` to compile.
        """
        key = constraint.key(self._digest)
        self._tally.use(self._digest, key)
        with self._lock:
            grammar, pending = self._held.get(key), self._under_way.get(key)
            if grammar is None and pending is None:
                outcome = self._under_way[key] = Future()
        if grammar is not None or pending is not None:
            self._tally.add(constraint.type, "engine_hits")
            return grammar if pending is None else pending.result()
        try:
            grammar = self._obtain(key, constraint, ask_redis=not quick)
            self._hold(key, grammar)
            outcome.set_result(grammar)
            return grammar
        except BaseException as error:
            outcome.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._under_way[key]

    def warm(self, limit: int) -> int:
        """Takes in up to `limit` of this vocabulary's most used grammars, and says how many."""
        if self._store is None or limit <= 0:
            return 0
        warmed: dict[str, CompiledGrammar] = {}
        deadline, room = time.monotonic() + WARM_UP_S, MEMORY_BYTES // 2
        with suppress(StoreUnavailableError):
            for key in self._store.most_used(self._digest):
                left_s = deadline - time.monotonic()
                if len(warmed) >= limit or left_s <= 0 or room <= 0:
                    break
                entry = self._store.entry(key)
                if entry is None or entry.refusal is not None:
                    self._store.unrank(self._digest, key)
                elif (is_stored := entry.has_compiled_form) or entry.compile_s < left_s:
                    warmed[key] = self._obtain(key, entry.constraint, ask_redis=is_stored)
                    room -= _size_of(warmed[key])
        # The most used goes in last, so it is the last to be pushed out.
        for key in reversed(warmed):
            self._hold(key, warmed[key])
        return len(warmed)

    def close(self) -> None:
        self._tally.close()
        if self._primed is not None:
            self._primed.close()
        if self._store is not None:
            self._store.close()

    def _obtain(self, key: str, constraint: Constraint, *, ask_redis: bool) -> "CompiledGrammar":
        if self._store is not None and ask_redis:
            with suppress(StoreUnavailableError):
                if (grammar := self._load(self._store, key)) is not None:
                    self._tally.add(constraint.type, "engine_loads")
                    return grammar
        self._tally.add(constraint.type, "engine_compiles")
        if self._primed and constraint.is_our_ebnf:
            return self._primed.compile(constraint.spec)
        return compile_constraint(self._tokenizer_info, constraint, self._threads)

    def _load(self, store: RedisStore, key: str) -> "CompiledGrammar | None":
        packed = store.compiled_form(key)
        if packed is None:
            return None
        if (form := unpack(CompiledForm, key, packed)) is not None:
            import xgrammar

            with suppress(RuntimeError):
                return xgrammar.CompiledGrammar.deserialize_json(form.json, self._tokenizer_info)
        logger.warning("Dropping a stored grammar that does not load, for the service to remake")
        store.drop_compiled_form(key)
        return None

    def _hold(self, key: str, grammar: "CompiledGrammar") -> None:
        if (size := _size_of(grammar)) > MEMORY_BYTES:
            return
        with self._lock:
            unevicted = self._held.currsize + size
            self._held[key] = grammar
            self._untrimmed_bytes += int(unevicted - self._held.currsize)
            if self._untrimmed_bytes < _TRIM_BYTES:
                return
            self._untrimmed_bytes = 0
        # glibc keeps what is freed for the thread that took it, and any thread may compile.
        ctypes.CDLL(None).malloc_trim(0)


def _size_of(grammar: "CompiledGrammar") -> int:
    # xgrammar's figure leaves out what any grammar costs, however small.
    return int(grammar.memory_size_bytes) + (16 << 10)
