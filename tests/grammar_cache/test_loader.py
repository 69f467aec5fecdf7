import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from guiderail.grammar_cache import loader as loader_module
from guiderail.grammar_cache import store as store_module
from guiderail.grammar_cache.records import Entry
from guiderail.grammar_cache.store import RedisStore
from tests.support.cache_cases import LIMITS, cheap, costly, made_up_table, regex

DIGEST = made_up_table().digest


@pytest.fixture
def store(redis):
    store = RedisStore(redis.url)
    yield store
    store.close()


def seen_by_the_service(store, compile_s=0.001):
    constraint = cheap()
    store.put(Entry(constraint.key(DIGEST), constraint, LIMITS, compile_s), None, 100)
    store.keep(constraint.key(DIGEST), DIGEST, 100)
    return constraint


def held_by(engine, constraints, store):
    """Which of these the engine had in memory, by what it reports."""
    held = []
    for constraint in constraints:
        before = engine._tally.counts()["regex"]["engine_hits"]
        engine.get(constraint)
        engine._tally.counts()
        held.append(store.counts()["regex"]["engine_hits"] > before)
    return held


def test_threads_that_want_one_grammar_share_one_compile(redis, store, new_loader):
    engine = new_loader(redis.url)
    with ThreadPoolExecutor(8) as threads:
        grammars = list(threads.map(engine.get, [costly()] * 8))
    assert all(grammar is grammars[0] for grammar in grammars)
    engine.close()
    counts = store.counts()["regex"]
    assert (counts["engine_compiles"], counts["engine_hits"]) == (1, 7)


def test_a_bad_spec_raises_every_time_and_harms_no_other(new_loader):
    engine = new_loader(None)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="parenthesis"):
            engine.get(regex("(a"))
    assert engine.get(cheap()) is not None


def test_memory_is_bounded_and_keeps_what_was_used_last(redis, store, new_loader, monkeypatch):
    monkeypatch.setattr(loader_module, "MEMORY_BYTES", 100_000)
    engine, constraints = new_loader(redis.url), [cheap() for _ in range(20)]
    for constraint in constraints:
        engine.get(constraint)
    assert held_by(engine, [constraints[-1], constraints[0]], store) == [True, False]


def test_memory_goes_back_to_the_system_only_after_evictions(new_loader, monkeypatch):
    libc = Mock(wraps=ctypes.CDLL(None))
    monkeypatch.setattr(loader_module, "ctypes", Mock(CDLL=lambda _: libc))
    monkeypatch.setattr(loader_module, "_TRIM_BYTES", 50_000)

    def trims_within(memory_bytes):
        monkeypatch.setattr(loader_module, "MEMORY_BYTES", memory_bytes)
        engine = new_loader(None)
        for _ in range(20):
            engine.get(cheap())
        return libc.malloc_trim.call_count

    assert trims_within(1 << 30) == 0
    assert 0 < trims_within(100_000) < 20


def test_a_new_engine_takes_in_the_most_used_and_one_use_counts(redis, store, new_loader):
    constraints = [seen_by_the_service(store) for _ in range(4)]
    old = new_loader(redis.url)
    for constraint, uses in zip(constraints, (1, 5, 0, 3), strict=True):
        for _ in range(uses):
            old.get(constraint)
    old.close()

    assert new_loader(redis.url).warm(64) == 4
    assert new_loader(redis.url).warm(0) == 0
    new = new_loader(redis.url)
    assert new.warm(2) == 2
    assert held_by(new, constraints, store) == [False, True, False, True]


def test_warming_passes_over_what_has_expired_or_would_take_too_long(redis, store, new_loader):
    expired, slow, kept = (seen_by_the_service(store, cost).key(DIGEST) for cost in (0, 999, 0))
    store.add_uses(DIGEST, {expired: 9, slow: 5})
    redis.client.delete(expired)
    assert new_loader(redis.url).warm(1) == 1
    assert store.most_used(DIGEST) == [slow, kept]


@pytest.mark.parametrize(("bound", "value"), [("WARM_UP_S", 0), ("MEMORY_BYTES", 100_000)])
def test_warming_is_bounded(redis, store, new_loader, monkeypatch, bound, value):
    monkeypatch.setattr(loader_module, bound, value)
    for _ in range(20):
        seen_by_the_service(store)
    assert new_loader(redis.url).warm(20) <= 4


def test_the_ranking_is_bounded_and_old_counts_fade(redis, store, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_RANKED_KEYS", 10)
    store.add_uses(DIGEST, {"last month": 100})
    for number in range(100):
        store.add_uses(DIGEST, {f"once {number}": 1, "today": 1})
    (ranking,) = redis.keys()
    assert redis.client.zcard(ranking) <= 10
    assert redis.client.ttl(ranking) > 0
    assert store.most_used(DIGEST)[0] == "today"


def test_a_quick_grammar_is_compiled_without_asking_redis(redis, new_loader):
    def reads():
        return redis.client.info("commandstats").get("cmdstat_mget", {}).get("calls", 0)

    engine = new_loader(redis.url)
    engine.get(cheap(), quick=True)
    assert reads() == 0
    engine.get(cheap())
    assert reads() == 1
