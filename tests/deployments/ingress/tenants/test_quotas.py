"""Quotas across two ingresses, with a real Redis and without."""

import asyncio
import time
from collections import Counter
from datetime import datetime

import pytest

from guiderail.deployments.ingress.spare_redis import SpareRedis
from guiderail.deployments.ingress.tenants import buckets, concurrency, tenancy
from guiderail.deployments.ingress.tenants.over_quota import OverQuota
from tests.support.tenant_ingresses import two_ingresses, until


@pytest.fixture
def clock(monkeypatch):
    """The buckets' time in ms, which stands still."""
    now = [time.time_ns() // 10**6]
    monkeypatch.setattr(buckets, "_now_ms", lambda: now[0])
    return now


def limited(folder, redis_url, **limits):
    return two_ingresses(folder, redis_url, a={"limits": limits}, b={"limits": limits})


async def statuses(ingresses, tenant="a", **fields):
    replies = await asyncio.gather(*(one.ask(tenant, **fields) for one in ingresses))
    return Counter(reply.status_code for reply in replies)


async def test_requests_are_limited_over_all_ingresses_until_retry_after(tmp_path, redis, clock):
    async with limited(tmp_path, redis.url, requests_per_minute=6) as front:
        one, two = front.ingresses
        assert await statuses([one] * 5) == {200: 5}
        assert await statuses([one, two] * 5) == {200: 1, 429: 9}
        assert await statuses([two], "b") == {200: 1}

        refused = await two.ask("a", stream=True)
        assert refused.json()["error"]["code"] == "rate_limit_exceeded"
        told = [f"x-ratelimit-{part}-requests" for part in ("limit", "remaining", "reset")]
        assert [refused.headers[name] for name in (*told, "retry-after")] == ["6", "0", "60s", "10"]
        refused = await one.ask("a", "/v1/messages")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert refused.headers["anthropic-ratelimit-requests-limit"] == "6"
        reset = datetime.fromisoformat(refused.headers["anthropic-ratelimit-requests-reset"])
        assert 50 < reset.timestamp() - time.time() <= 60

        clock[0] += 9_000
        assert await statuses([one]) == {429: 1}
        clock[0] += 1_000
        assert await statuses([one, two]) == {200: 1, 429: 1}
        used = (await one.usage())["a"]
        assert (used["requests"], used["over_quota"]) == (7, 13)
    assert not any(b"sk-" in key + redis.client.dump(key) for key in redis.client.scan_iter())


async def test_a_prompt_is_charged_before_it_runs_and_the_output_after(tmp_path, redis, clock):
    async with limited(tmp_path, redis.url, tokens_per_minute=600) as front:
        one, two = front.ingresses
        long = {"path": "/v1/completions", "prompt": [500] * 250, "max_tokens": 200}
        assert await statuses([one, two] * 3, **long) == {200: 2, 429: 4}
        assert len(front.engines.requests) == 2
        await one.usage()
        refused = await two.ask("a", **long)
        assert refused.headers["x-ratelimit-limit-tokens"] == "600"
        assert refused.headers["retry-after"] == "55"  # a debt of 300, and 250 more
        clock[0] += 55_000
        assert await statuses([two], **long) == {200: 1}
        assert await statuses([one, two], "b", **long | {"prompt": [500] * 900}) == {200: 1, 429: 1}


async def test_a_full_pool_gives_the_prompts_tokens_back(tmp_path, redis, clock):
    async with limited(tmp_path, redis.url, tokens_per_minute=600) as front:
        one, two = front.ingresses
        long = {"path": "/v1/completions", "prompt": [500] * 500}
        front.engines.is_full = True
        assert (await one.ask("a", **long)).json()["error"]["code"] == "overloaded"
        front.engines.is_full = False
        assert (await one.usage())["a"]["overloaded"] == 1
        assert await statuses([two], **long) == {200: 1}


async def test_no_token_costs_a_trip_to_redis(tmp_path, redis):
    limits = {"requests_per_minute": 99, "tokens_per_minute": 10**6, "concurrent": 9}
    async with limited(tmp_path, redis.url, **limits) as front:
        assert await statuses(front.ingresses[:1], max_tokens=2000, stream=True) == {200: 1}
        assert redis.client.info()["total_commands_processed"] < 200


async def test_each_choice_is_a_concurrent_turn_until_it_ends_or_is_cancelled(tmp_path, redis):
    async with limited(tmp_path, redis.url, concurrent=4) as front:
        (one, two), engines = front.ingresses, front.engines
        engines.holds_at = 1
        three = asyncio.create_task(one.ask("a", n=3))
        await until(lambda: engines.held.total() == 3)
        assert await statuses([two], n=2, max_tokens=1) == {429: 1}
        burst = [asyncio.create_task(ingress.ask("a")) for ingress in [one, two] * 10]
        await until(lambda: sum(task.done() for task in burst) == 19)
        await until(lambda: engines.held.total() == 4)
        three.cancel()
        await one.usage()
        assert await statuses([two], n=3, max_tokens=1) == {200: 1}
        engines.go_on.set()
        assert Counter(r.status_code for r in await asyncio.gather(*burst)) == {200: 1, 429: 19}
        await one.usage()
        assert await statuses([one], n=4) == {200: 1}
        never = await one.ask("a", n=5)
        assert (never.json()["error"]["param"], never.headers["x-should-retry"]) == ("n", "false")


async def test_a_dead_ingresss_turns_lapse_and_a_live_ones_do_not(tmp_path, redis, monkeypatch):
    for module in (concurrency, tenancy):
        monkeypatch.setattr(module, "LEASE_S", 0.6)
    async with limited(tmp_path, redis.url, concurrent=1) as front:
        one, two = front.ingresses
        front.engines.holds_at = 1
        held = asyncio.create_task(one.ask("a"))
        await asyncio.sleep(0.9)
        assert await statuses([two], max_tokens=1) == {429: 1}
        await front.stop(one)
        await asyncio.sleep(0.7)
        assert await statuses([two], max_tokens=1) == {200: 1}
        held.cancel()


@pytest.mark.lengthy
@pytest.mark.parametrize("fault", ["none at all", "stop", "hang"])
async def test_without_redis_each_ingress_enforces_its_part(tmp_path, redis, clock, fault):
    tenants = {"a": {"limits": {"requests_per_minute": 6}}, "b": {"limits": {"concurrent": 4}}}
    url = None if fault == "none at all" else redis.url
    async with two_ingresses(tmp_path, url, **tenants) as front:
        one, two = front.ingresses
        assert await statuses([one]) == {200: 1}
        getattr(redis, fault, lambda: None)()
        assert await statuses([one] * 5) == {200: 2, 429: 3}
        assert await statuses([two] * 5) == {200: 3, 429: 2}
        front.engines.holds_at = 1
        burst = [asyncio.create_task(one.ask("b")) for _ in range(4)]
        await until(lambda: sum(task.done() for task in burst) == 2)
        front.engines.go_on.set()
        assert Counter(r.status_code for r in await asyncio.gather(*burst)) == {200: 2, 429: 2}
        redis.resume()


@pytest.mark.parametrize("limit", [7, 2_000_000, 25_000_000, 10**10])
async def test_a_quota_of_any_size_refills_at_its_rate(clock, limit):
    bucket = buckets.Bucket(SpareRedis("Testing", 1), "a", "tokens_per_minute", limit)
    await bucket.take(limit, 1)
    clock[0] += 59_000
    with pytest.raises(OverQuota):
        await bucket.take(limit, 1)
    clock[0] += 1_700
    await bucket.take(limit, 1)
