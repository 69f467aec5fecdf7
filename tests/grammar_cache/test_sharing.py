"""Service replicas and engines round one real Redis."""

import asyncio
import re

import pytest

from guiderail.errors import RequestError
from guiderail.grammar_cache import cache as cache_module
from guiderail.grammar_cache import store as store_module
from guiderail.grammar_cache.compiler import pool as pool_module
from guiderail.grammar_cache.compiler.pool import Capacity
from guiderail.grammar_cache.records import CompiledForm, Limits, pack
from guiderail.grammar_cache.store import RedisStore
from tests.support.cache_cases import (
    cheap,
    costly,
    ebnf,
    endless,
    eventually,
    made_up_table,
    many_rules,
    masks_along_a_walk,
    regex,
)
from tests.support.redis_server import RedisServer

pytestmark = pytest.mark.asyncio(loop_scope="session")

COMPILED = "guiderail:cache:compiled:*"


async def counts(*caches, kind="regex"):
    """The last cache's view, after all have reported."""
    return [await cache.counts() for cache in caches][-1][kind]


async def refused(cache, constraint):
    with pytest.raises(RequestError) as caught:
        await cache.ensure(made_up_table().digest, constraint)
    return caught.value


async def test_many_requests_replicas_and_engines_cost_one_compile(
    redis, table, new_cache, new_loader, monkeypatch
):
    # Shorter than the compile, so only renewing it keeps the other replicas waiting.
    for module in (store_module, cache_module):
        monkeypatch.setattr(module, "LEASE_S", 0.4)
    constraint = regex("[a-z ]{0,90}")
    replicas = [new_cache(redis.url) for _ in range(3)]
    keys = await asyncio.gather(*(it.ensure(table.digest, constraint) for it in replicas * 5))
    assert redis.keys("guiderail:grammar*") == list(set(keys))
    assert re.fullmatch("guiderail:grammar:regex:[0-9a-f]+", keys[0])

    expected = masks_along_a_walk(new_loader(None).get(constraint), 0)
    for engine in (new_loader(redis.url), new_loader(redis.url)):
        assert masks_along_a_walk(engine.get(constraint), 0) == expected
        engine.close()
    seen = await counts(*replicas)
    assert seen.pop("compile_seconds") > 0
    assert {name: count for name, count in seen.items() if count} == {
        "misses": 1,
        "compiles": 1,
        "hits": 14,
        "engine_loads": 2,
    }
    assert all(redis.client.ttl(key) > 0 for key in redis.keys("*"))


async def test_a_grammar_that_is_cheaper_to_compile_has_no_compiled_form(
    redis, table, new_cache, new_loader
):
    cache, engine, constraint = new_cache(redis.url), new_loader(redis.url), many_rules(500)
    key = await cache.ensure(table.digest, constraint)
    await cache.settle()
    assert (redis.keys("guiderail:grammar:*"), redis.keys(COMPILED)) == ([key], [])
    engine.get(constraint)
    engine.close()
    assert (await counts(cache, kind="ebnf"))["engine_compiles"] == 1


async def test_a_slow_export_follows_behind_the_request(redis, table, new_cache, monkeypatch):
    monkeypatch.setattr(pool_module, "_WAIT_FOR_LONG", 0)
    monkeypatch.setattr(pool_module, "_WAIT_FOR_SHORT", 0)
    cache = new_cache(redis.url, capacity=Capacity(trial_s=0.02))
    key = await cache.ensure(table.digest, costly())
    assert not RedisStore(redis.url).entry(key).has_compiled_form
    await cache.settle()
    assert RedisStore(redis.url).entry(key).has_compiled_form


async def test_another_vocabulary_of_the_same_size_shares_nothing(
    redis, table, new_cache, new_loader
):
    constraint, other = costly(), made_up_table(1)
    await new_cache(redis.url).ensure(table.digest, constraint)
    engine = new_loader(redis.url, other)
    assert engine.warm(10) == 0
    expected = masks_along_a_walk(new_loader(None, other).get(constraint), 0)
    assert masks_along_a_walk(engine.get(constraint), 0) == expected


async def test_grammars_that_differ_only_in_token_ids_get_their_own_masks(
    redis, table, new_cache, new_loader
):
    cache, alone, sharing = new_cache(redis.url), new_loader(None), new_loader(redis.url)
    for first, second in ((5, 6), (7, 8)):
        rules = f'root ::= "x" a b rest\na ::= Token({first})\nb ::= Token({second})\n'
        constraint = ebnf(rules + "rest ::= [a-z ]{0,35}")
        await cache.ensure(table.digest, constraint)
        await cache.settle()
        for engine in (alone, sharing):
            masks = masks_along_a_walk(engine.get(constraint), 0, steps=3)[1:]
            assert [(mask.index(1), sum(mask)) for mask in masks] == [(first, 1), (second, 1)]
    assert len(redis.keys(COMPILED)) == 2


async def test_a_dead_holder_of_the_lease_strands_nobody(redis, table, new_cache, monkeypatch):
    monkeypatch.setattr(store_module, "LEASE_S", 0.3)
    constraint = cheap()
    abandoned = RedisStore(redis.url).lease(constraint.key(table.digest))
    assert abandoned.owned()
    key = await new_cache(redis.url).ensure(table.digest, constraint)
    assert not abandoned.owned()
    assert redis.client.exists(key)


async def test_a_caller_that_leaves_fails_no_other(table, new_cache):
    cache, constraint = new_cache(None), cheap()
    first, second = (asyncio.create_task(cache.ensure(table.digest, constraint)) for _ in "12")
    await asyncio.sleep(0)
    first.cancel()
    assert await second == constraint.key(table.digest)


async def test_a_refusal_is_shared_for_a_while_and_under_the_same_limits(redis, table, new_cache):
    constraint, tight = costly(), Limits(0.02, 4096)
    replicas = [new_cache(redis.url, limits=tight) for _ in "12"]
    for replica in replicas:
        error = await refused(replica, constraint)
        assert (error.status, error.param) == (400, None)
        assert "time limit of 0.02 s" in error.message
    assert (await counts(*replicas))["refusals"] == 1
    assert 0 < redis.client.ttl(constraint.key(table.digest)) <= cache_module.REFUSAL_EXPIRY_S
    assert await new_cache(redis.url).ensure(table.digest, constraint)


async def test_a_full_queue_is_a_429_that_is_not_remembered(redis, new_cache):
    full = Capacity(costly_places=0, costly_queue=0, trial_s=0.02)
    assert (await refused(new_cache(redis.url, capacity=full), endless())).status == 429
    assert redis.keys("guiderail:grammar:*") == redis.keys("*:lease:*") == []


async def test_without_redis_verdicts_are_remembered_until_they_expire(table, new_cache):
    cache, good = new_cache(None), cheap()
    for _ in range(2):
        await cache.ensure(table.digest, good)
        await refused(cache, regex("("))
    seen = await counts(cache)
    assert (seen["compiles"], seen["refusals"], seen["hits"]) == (1, 1, 2)

    brief = new_cache(None, expiry_s=0.01)
    for _ in range(2):
        await brief.ensure(table.digest, good)
        await asyncio.sleep(0.02)
    assert (await counts(brief))["compiles"] == 2


async def test_a_hit_renews_both_lifetimes(redis, table, new_cache):
    constraint = costly()
    key = await new_cache(redis.url, expiry_s=100).ensure(table.digest, constraint)
    await new_cache(redis.url, expiry_s=1000).ensure(table.digest, constraint)
    (form,) = redis.keys(COMPILED)
    assert min(redis.client.ttl(key), redis.client.ttl(form)) > 100


async def test_damaged_values_are_misses_and_are_remade(redis, table, new_cache, new_loader):
    cache, constraint = new_cache(redis.url), costly()
    key = await cache.ensure(table.digest, constraint)
    (form,) = redis.keys(COMPILED)
    good = redis.client.get(form)
    expected = masks_along_a_walk(new_loader(redis.url).get(constraint), 0)

    for damaged in (good[:-9], pack(CompiledForm(key, '{"__VERSION__": "v1"}'))):
        redis.client.set(form, damaged)
        assert masks_along_a_walk(new_loader(redis.url).get(constraint), 0) == expected
    await cache.ensure(table.digest, constraint)
    assert redis.client.get(form) == good

    redis.client.delete(key)
    redis.client.lpush(key, "not even a string")
    await cache.ensure(table.digest, constraint)
    assert RedisStore(redis.url).entry(key).constraint == constraint


@pytest.mark.parametrize(("fail", "recover"), [("stop", "start"), ("hang", "resume")])
async def test_an_outage_changes_no_answer_and_sharing_resumes(
    redis, table, new_cache, new_loader, fail, recover, monkeypatch
):
    monkeypatch.setattr(store_module, "_TIMEOUT_S", 0.4)
    cache, engine = new_cache(redis.url), new_loader(redis.url)
    before, during = cheap(), [cheap() for _ in range(200)]
    await cache.ensure(table.digest, before)

    getattr(redis, fail)()
    # With a timeout for each of these, the loop would take minutes.
    async with asyncio.timeout(40):
        for constraint in [before, *during]:
            assert await cache.ensure(table.digest, constraint) == constraint.key(table.digest)
            engine.get(constraint)
    assert (await refused(cache, regex("("))).status == 400
    assert new_loader(redis.url).warm(10) == 0
    assert (await counts(cache))["compiles"] == 201

    getattr(redis, recover)()
    await eventually(lambda: not (cache._store.hung or engine._store.hung))
    constraint = costly()
    for shared in (before, during[0], constraint):
        assert redis.client.exists(await cache.ensure(table.digest, shared))
    engine.get(constraint)
    engine.close()
    assert (await counts(cache))["engine_loads"] == 1


async def test_a_redis_that_takes_no_writes_changes_no_answer(redis, table, new_cache):
    redis.client.config_set("maxmemory", 1)
    assert await new_cache(redis.url).ensure(table.digest, cheap())
    assert redis.keys() == []


async def test_a_password_and_tls_work_through_the_url(tmp_path, table, new_cache, new_loader):
    with RedisServer(tmp_path, password="open-sesame", tls=True) as redis:
        assert redis.client.exists(await new_cache(redis.url).ensure(table.digest, cheap()))
        assert new_loader(redis.url).warm(10) == 1


async def test_a_url_that_does_not_work_changes_no_answer_and_logs_no_password(
    tmp_path, table, new_cache, caplog
):
    with RedisServer(tmp_path, password="open-sesame", tls=True) as redis:
        untrusted, _, _ = redis.url.partition("?")
        for url in (redis.url.replace("open-", "shut-"), untrusted, f"{redis.url}&no_such=1"):
            caplog.clear()
            assert await new_cache(url).ensure(table.digest, cheap())
            assert "not shared" in caplog.text
            assert "sesame" not in caplog.text
        assert redis.keys() == []
