"""Usage is exact, whatever becomes of a request, an ingress or Redis."""

import asyncio
import subprocess
import time
from contextlib import contextmanager

import msgspec
import pytest
import redis as redis_py

from guiderail.cluster.client.usage import print_usage
from guiderail.cluster.local.ports import free_ports
from guiderail.cluster.local.private_redis import prepare_redis, redis_error
from guiderail.deployments.ingress.tenants import ledger, usage
from guiderail.deployments.metrics import OURS
from guiderail.deployments.settings import FrontSettings
from tests.support.tenant_ingresses import CACHED_TOKENS, two_ingresses, until
from tests.support.traffic import wait_until

TEN = {"path": "/v1/completions", "prompt": [500] * 10, "max_tokens": 5}


async def counts(ingress, tenant="a"):
    used = (await ingress.usage())[tenant]
    return used["requests"], used["prompt_tokens"], used["completion_tokens"]


async def test_usage_is_the_sum_of_the_responses_by_tenant_and_model(tmp_path, redis):
    async with two_ingresses(tmp_path, redis.url, a={}) as front:
        one, two = front.ingresses
        replies = [await one.ask("a", n=3), await two.ask("a", model="m-alias", max_tokens=7)]
        await two.ask("a", model="next", **TEN)
        await two.ask("plain", **TEN)
        assert (await one.ask("a", temperature=9)).status_code == 400
        usage = await one.usage()
    for figure in ("prompt_tokens", "completion_tokens"):
        told = sum(reply.json()["usage"][figure] for reply in replies)
        assert usage["a"]["models"]["m"][figure] == told
        assert usage["a"][figure] == told + usage["a"]["models"]["next"][figure]
    assert (usage["a"]["requests"], usage["a"]["cached_tokens"]) == (3, 3 * CACHED_TOKENS)
    assert (usage["(none)"]["completion_tokens"], usage["ops"]["requests"]) == (5, 0)


async def test_a_resumed_or_cancelled_turn_counts_once(tmp_path, redis):
    async with two_ingresses(tmp_path, redis.url, a={}) as front:
        (one, two), engines = front.ingresses, front.engines
        engines.lost_at = 2
        assert (await one.ask("a", **TEN)).is_success
        assert (len(engines.requests), await counts(two)) == (2, (1, 10, 5))
        engines.lost_at, engines.holds_at = None, 3
        asked = asyncio.create_task(two.ask("a", **TEN, stream=True))
        await until(engines.held.total)
        asked.cancel()
        assert await counts(one) == (2, 20, 8)


@pytest.mark.lengthy
async def test_nothing_is_lost_or_doubled_through_outages_and_restarts(tmp_path, redis):
    async with two_ingresses(tmp_path, redis.url, a={}) as front:
        one, two = front.ingresses
        await one.ask("a", **TEN)
        assert await counts(two) == (1, 10, 5)

        redis.stop()  # It keeps nothing.
        await one.ask("a", **TEN)
        await two.ask("a", **TEN)
        await front.stop(one)
        assert await counts(two) == (3, 30, 15)
        assert (await two.get("ops", "/usage")).json()["since_start_only"]
        redis.start()
        await until(lambda: redis.client.hlen(ledger.KEY) == 2)

        redis.hang()  # It takes the write that was given up on, after all.
        await two.ask("a", **TEN)
        await asyncio.sleep(1.1)
        redis.resume()
        await two.ask("a", **TEN)
        assert await counts(two) == (5, 50, 25)
        await front.stop(two)
    async with two_ingresses(tmp_path, redis.url, a={}) as next_cluster:
        assert await counts(next_cluster.ingresses[0]) == (5, 50, 25)


@pytest.mark.lengthy
async def test_either_store_is_enough_and_with_neither_there_is_no_report(tmp_path, redis):
    def no_head(*_):
        raise OSError("no head")

    async with two_ingresses(tmp_path, redis.url, a={}) as front:
        one, two = front.ingresses
        front.copies.put = front.copies.read = no_head
        await one.ask("a", **TEN)
        await front.stop(one)
        assert await counts(two) == (1, 10, 5)
        redis.stop()
        assert (await two.get("ops", "/usage")).status_code == 503


async def test_the_command_prints_whole_figures_and_warns_of_a_partial_report(tmp_path, capsys):
    async with two_ingresses(tmp_path, None, a={}) as front:
        one = front.ingresses[0]
        for model in ("m", "next"):
            await one.ask("a", **TEN | {"model": model, "prompt": [500] * 1000})
        await one.ask("plain", **TEN)
        print_usage((await one.get("ops", "/usage")).json(), as_json=False)
    printed = capsys.readouterr()
    assert [line.split()[:4] for line in printed.out.splitlines()] == [
        ["Tenant", "Model", "Requests", "Prompt"],
        ["(none)", "m", "1", "10"],
        ["a", "m", "1", "1,000"],
        ["a", "next", "1", "1,000"],
        ["a", "(all)", "2", "2,000"],
        ["ops", "(all)", "0", "0"],
    ]
    assert "without Redis" in printed.err


async def test_old_pages_are_folded_into_one_by_ingresses_that_race(tmp_path, redis):
    def page(age_days):
        totals = {"a": {"m": {"requests": 1, "prompt_tokens": 10}}}
        return msgspec.json.encode(ledger.Page(1, time.time() - age_days * 86400, totals))

    for start in (1, 2):
        pages = {f"{start}-{age}": page(age) for age in (2, 8, 30)}
        redis.client.hset(ledger.KEY, mapping=pages)
        async with two_ingresses(tmp_path, redis.url, a={}) as front:
            await until(lambda start=start: redis.client.hlen(ledger.KEY) == 1 + start)
            assert await counts(front.ingresses[0]) == (3 * start, 30 * start, 0)


def test_only_the_configs_tenants_have_a_label_of_their_own():
    settings = FrontSettings(models={}, tenants={"a": {}})
    labels = [usage.label_of(tenant, settings) for tenant in ("a", "(none)", "b")]
    assert labels == ["a", "(none)", usage.UNLISTED]


def test_each_figure_has_its_own_series_which_starts_at_zero():
    def values(name, label, *kinds):
        series = [{"tenant": "a", "model": "counted", label: kind} for kind in kinds]
        return [OURS.get_sample_value(f"guiderail_tenant_{name}_total", one) for one in series]

    usage.expect(FrontSettings(models={"counted": {"source": "x"}}, tenants={"a": {}}))
    usage.count("a", "counted", {"requests": 1, "prompt_tokens": 9, "over_quota": 2})
    assert values("requests", "outcome", "served", "over_quota", "overloaded") == [1, 2, 0]
    assert values("tokens", "kind", "prompt", "cached", "completion", "reasoning") == [9, 0, 0, 0]


def test_the_private_redis_opens_an_earlier_snapshot_and_survives_a_kill(tmp_path, redis):
    @contextmanager
    def private():
        prepared = prepare_redis(tmp_path, next(free_ports()))
        with subprocess.Popen(prepared.command, stdout=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: not redis_error(prepared.url), 20)
                yield redis_py.from_url(prepared.url)
            finally:
                server.kill()

    redis.client.set("count", 1)
    redis.client.save()
    for expected in (2, 3):
        with private() as client:
            assert client.incr("count") == expected
