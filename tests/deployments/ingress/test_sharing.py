"""Who gets into a full pool, through two ingresses. `test_fair_order.py` has who then runs."""

import asyncio

import pytest

from guiderail.deployments.claims import Claim
from tests.support.scripted_pools import World, simulated

FLOOD, OTHER = Claim("flood"), Claim("other")


@pytest.mark.parametrize("seed", range(8))
@simulated
async def test_a_flood_is_refused_early_and_a_tenant_under_its_share_never(seed):
    world = await World.of({"a": 1 + seed % 3}, ingresses=2, seed=seed)
    draw, flood, served = world.random, [], []

    async def pour():
        while True:
            for _ in range(draw.randint(1, 30)):
                shape = {"tokens": 40, "choices": draw.choice([1, 1, 8])}
                flood.append(draw.choice(world.ingresses).start(claim=FLOOD, **shape))
            await asyncio.sleep(draw.expovariate(1))

    pouring = asyncio.create_task(pour())
    for _ in range(6):
        await asyncio.sleep(draw.uniform(0, 2))
        served.append(await draw.choice(world.ingresses).ask(claim=OTHER, tokens=2))
    pouring.cancel()
    assert [seen.error for seen in served] == [None] * 6
    refused = [seen for seen in await asyncio.gather(*flood) if not seen.is_whole]
    assert {seen.error for seen in refused} == {"overloaded"}
    assert sum(seen.seconds < 0.01 for seen in refused) > len(refused) / 2


@simulated
async def test_each_choice_counts_against_its_tenants_share():
    world = await World.of({"a": 1}, ingresses=2)
    first, second = world.ingresses
    first.start(claim=FLOOD, tokens=500, choices=32)
    await asyncio.sleep(2)
    second.start(claim=OTHER, tokens=500, choices=32)
    await asyncio.sleep(2)
    assert dict((await world.holder()).load().claims) == {FLOOD: 6, OTHER: 3}
    for claim in (FLOOD, OTHER):
        assert (await first.ask(claim=claim)).error == "overloaded"
