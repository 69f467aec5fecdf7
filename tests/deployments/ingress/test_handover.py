"""Which turns go to a prefiller, and what its faults cost them. The replicas are scripted."""

import asyncio
import itertools

import pytest

from guiderail.deployments.ingress.routing.view import Outline
from guiderail.deployments.settings import prefill_pool
from tests.support.scripted_pools import LOAD_S, World, now, simulated

LEAST, TIMEOUT_S, ALONE_S = 1000, 20, 3
_conversations = itertools.count()


def cold(tokens=LEAST):
    return Outline(next(_conversations), tokens)


async def world_of(decoders=1, prefillers=1, max_queued=2, **rest):
    replicas = {"min": prefillers, "max": max(prefillers, 1)}
    prefill = {"replicas": replicas, "min_new_tokens": LEAST, "timeout_s": TIMEOUT_S}
    return await World.of({"a": decoders}, prefill=prefill | {"max_queued": max_queued}, **rest)


def outcomes(seen):
    assert seen.is_whole
    return [outcome for turn in seen.turns for outcome in turn.state.handover.outcomes]


def leases_sent(world):
    """Each is for its own request and tokens, ends in time on that clock, and is sent once."""
    sent = []
    for replica in world.pool.all.values():
        for request in (one for one in replica.admitted if one.lease):
            name, written, ends_at = request.lease.params.decode().split()
            assert (name, int(written)) == (request.request_id, len(request.generated))
            assert request.read_by - replica.skew <= float(ends_at)
            sent.append((request.lease.params, float(ends_at) - request.read_by + replica.skew))
    assert len(dict(sent)) == len(sent)
    return [lost_s for _, lost_s in sent]


@simulated
async def test_only_a_turn_with_enough_new_tokens_goes_to_a_prefiller():
    world, prompt = await world_of(), cold()
    assert outcomes(await world.ingress.ask(prompt=cold(LEAST - 1))) == []
    assert outcomes(await world.ingress.ask(prompt=prompt)) == ["leased"]
    assert outcomes(await world.ingress.ask(prompt=prompt._replace(tokens=2 * LEAST - 1))) == []
    [lost_s] = leases_sent(world)
    assert lost_s < 1


@pytest.mark.parametrize("has_directory", [False, True])
@simulated
async def test_a_prefiller_does_not_compute_a_long_history_for_a_few_new_tokens(has_directory):
    tiers = {"host_memory_gb": 1, "directory": "/kv", "directory_gb": 1}
    world, prompt = await world_of(kv_tiers=tiers if has_directory else None), cold(10 * LEAST)
    await world.ingress.ask(prompt=prompt)
    seen = await world.ingress.ask(prompt=prompt._replace(tokens=11 * LEAST))
    assert outcomes(seen) == ["leased" if has_directory else "costly"]


@simulated
async def test_a_resumed_turn_gets_a_new_lease_that_takes_in_what_it_wrote():
    world = await world_of(decoders=2)
    stream = world.ingress.start(prompt=cold())
    holder = await world.holder()
    await asyncio.sleep(1)
    holder.fail("kill")
    assert outcomes(await stream) == ["leased", "leased"]
    assert len(leases_sent(world)) == 2
    assert world.prefillers.listed[0].admitted[1].generated


@simulated
async def test_the_other_choices_start_once_the_first_has_read_its_lease():
    world = await world_of()
    stream = world.ingress.start(prompt=cold(), choices=3)
    holder = await world.holder()
    await asyncio.sleep(0.3)
    assert len(holder.held) == 1
    assert outcomes(await stream) == ["leased"]


@pytest.mark.parametrize(
    ("fault", "most_s"), [("crash", 1), ("kill", 1), ("vanish", 1), ("silence", 9)]
)
@simulated
async def test_the_decoder_does_the_work_of_a_lost_prefiller(fault, most_s):
    world = await world_of(prefillers=2)
    stream = world.ingress.start(prompt=cold())
    await asyncio.sleep(1)
    [holder] = [one for one in world.prefillers.listed if one.held]
    holder.fail(fault)
    seen = await stream
    assert outcomes(seen) == ["lost"] and seen.seconds < ALONE_S + most_s
    for _ in range(4):
        assert outcomes(await world.ingress.ask(prompt=cold())) == ["leased"]


@simulated
async def test_a_slow_prefiller_costs_the_timeout_and_no_wake_timeout_runs_meanwhile():
    world = await world_of(decoders=0, wake_timeout_s=10)
    world.prefillers.prefill_s = 1000
    stream = world.ingress.start(prompt=cold())
    await asyncio.sleep(2)
    world.pool.add()
    seen = await stream
    assert outcomes(seen) == ["slow"] and TIMEOUT_S < seen.seconds < TIMEOUT_S + ALONE_S + 3
    assert not world.prefillers.listed[0].held


@pytest.mark.parametrize("ingresses", [1, 3])
@simulated
async def test_turns_beyond_the_prefillers_places_do_not_wait(ingresses):
    world = await world_of(max_queued=1, max_running=9, ingresses=ingresses)
    asked = [world.ingresses[n % ingresses].start(prompt=cold()) for n in range(6)]
    answers = await asyncio.gather(*asked)
    assert sorted(map(outcomes, answers)) == [["full"]] * 3 + [["leased"]] * 3
    assert sorted(seen.seconds for seen in answers)[2] < ALONE_S + 0.1


@simulated
async def test_a_turn_at_a_prefiller_holds_its_place_at_the_decoders():
    world = await world_of(max_running=1)
    world.pool.max_queued = 0
    await asyncio.sleep(1)
    first = world.ingress.start(prompt=cold())
    await asyncio.sleep(1)
    assert (await world.ingress.ask()).error == "overloaded"
    assert outcomes(await first) == ["leased"]


@simulated
async def test_a_long_turn_wakes_an_empty_pool_and_does_not_wait_for_it():
    world = await world_of(prefillers=0)
    await world.ingress.ask()
    assert not world.ingress.woken
    seen = await world.ingress.ask(prompt=cold())
    assert outcomes(seen) == ["unavailable"] and seen.seconds < ALONE_S
    assert world.ingress.woken == {prefill_pool("a")}


@pytest.mark.parametrize("reports", [True, False])
@simulated
async def test_a_turn_waits_a_moment_for_a_new_decoders_first_report(reports):
    world = await world_of(decoders=0)
    stream = world.ingress.start(prompt=cold())
    await asyncio.sleep(1)
    world.pool.pushes = reports
    world.ingress.views["a"].update({world.pool.add().name: None}, now())
    seen = await stream
    assert outcomes(seen) == ["leased"] * reports and seen.seconds < ALONE_S + 4


@simulated
async def test_no_turn_goes_to_a_prefiller_with_other_weights():
    world = await world_of()
    world.prefillers.pairing = "newer weights"
    await asyncio.sleep(1)
    assert outcomes(await world.ingress.ask(prompt=cold())) == ["unavailable"]


@simulated
async def test_a_prefillers_refusal_is_left_to_the_decoder():
    world = await world_of()
    assert outcomes(await world.ingress.ask(prompt=cold(), is_unfit=True)) == ["refused"]


@simulated
async def test_a_prefiller_that_drains_finishes_what_it_has():
    world = await world_of()
    world.prefillers.prefill_s = 15
    stream = world.ingress.start(prompt=cold())
    await asyncio.sleep(1)
    world.prefillers.drain(world.prefillers.listed[0])
    assert outcomes(await stream) == ["leased"]


@simulated
async def test_a_turn_that_crashed_its_decoder_goes_to_no_prefiller_again():
    world = await world_of(decoders=4)
    assert (await world.ingress.ask(prompt=cold(), fault="crash", at=0)).error == "engines_lost"
    assert len(world.prefillers.listed[0].admitted) == 1


@pytest.mark.parametrize("seed", range(12))
@simulated
async def test_under_any_faults_no_lease_is_sent_twice_or_outlasts_its_blocks(seed):
    world = await world_of(3, 2, ingresses=2, seed=seed, wake_timeout_s=2 * LOAD_S)
    draw, asked = world.random, []
    await world.ingress.ask(prompt=cold())
    for _ in range(40):
        await asyncio.sleep(draw.expovariate(2))
        shape = {"prompt": cold(draw.choice([10, LEAST])), "choices": draw.choice([1, 1, 3])}
        asked.append(draw.choice(world.ingresses).start(**shape))
        pool = draw.choice([world.pool, world.prefillers])
        if draw.random() < 0.1 and pool.working:
            draw.choice(pool.working).fail(draw.choice(["crash", "kill", "vanish", "silence"]))
    for seen in await asyncio.gather(*asked):
        assert seen.is_whole or seen.error in ("overloaded", "engines_lost")
    assert leases_sent(world)
    await asyncio.sleep(1)
    for view in (view for ingress in world.ingresses for view in ingress.views.values()):
        assert view.preparing == 0
        assert not any(one.turns.own or one.backlog.own for one in view.replicas.values())
