"""The routing core with no cluster: its invariants on seeded faults, then one case at a time."""

import asyncio
import subprocess
import sys

import pytest

from tests.support.scripted_pools import LOAD_S, TOKENIZE_S, World, now, simulated

FAULTS = ("crash", "kill", "vanish", "silence")


async def traffic(world, count, arms=("a",)):
    draw, asked = world.random, []
    for _ in range(count):
        await asyncio.sleep(draw.expovariate(3))
        shape = {"tokens": draw.randint(1, 80), "choices": draw.choice([1, 1, 1, 3])}
        asked.append(draw.choice(world.ingresses).start(draw.choice(arms), **shape))
    return await asyncio.gather(*asked)


@pytest.mark.parametrize("seed", range(24))
@simulated
async def test_under_any_faults_each_turn_ends_and_no_token_is_lost_or_repeated(seed):
    world = await World.of({"a": 1 + seed % 4, "b": 2}, ingresses=2, seed=seed, wake_timeout_s=60)
    requests = asyncio.create_task(traffic(world, 40, ("a", "ab", "ba")))
    for _ in range(6):
        await asyncio.sleep(world.random.uniform(0, 4))
        pool = world.random.choice(list(world.pools.values()))
        fault = world.random.choice((*FAULTS, "drain", "controller"))
        if fault == "controller":
            pool.pushes = False
            asyncio.get_running_loop().call_later(20, setattr, pool, "pushes", True)
        elif pool.working:
            replica = world.random.choice(pool.working)
            pool.drain(replica) if fault == "drain" else replica.fail(fault)

    answers = await requests
    assert any(seen.is_whole for seen in answers)
    for seen in answers:
        assert all(text == list(range(len(text))) for text in seen.texts)
        assert seen.is_whole or seen.error in ("overloaded", "unavailable", "engines_lost")
        assert seen.error != "overloaded" or not any(seen.texts)
        assert seen.error != "engines_lost" or any(len(t.state.losses) > 1 for t in seen.turns)
    await asyncio.sleep(1)
    for view in (view for ingress in world.ingresses for view in ingress.views.values()):
        assert (view.preparing, sum(one.turns.own for one in view.replicas.values())) == (0, 0)
    assert not any(replica.held for pool in world.pools.values() for replica in pool.all.values())


@pytest.mark.parametrize("seed", range(20))
@simulated
async def test_a_poisonous_request_ends_and_leaves_a_replica_and_the_other_arm_alone(seed):
    size, fault = [(2, "crash"), (3, "crash"), (3, "kill"), (3, "vanish"), (5, "crash")][seed % 5]
    world = await World.of({"a": size, "b": 1}, ingresses=2, seed=seed, max_queued=60)
    draw, first = world.random, list(world.pool.listed)
    others = asyncio.create_task(traffic(world, 10))
    await asyncio.sleep(draw.uniform(0, 3))
    where = draw.choice([{"at": 0}, {"at": 9}, {"after": 5}])
    choices = draw.choice([1, 32]) if fault == "crash" else 1

    seen = await world.ingress.ask("ab", choices=choices, fault=fault, **where)

    assert seen.error == "engines_lost"
    assert any(not replica.fault for replica in first)
    assert not world.pools["b"].all["b0"].admitted
    await others


@pytest.mark.parametrize("seed", range(5))
@simulated
async def test_those_beside_a_poisonous_request_outlive_it_at_any_ingress(seed):
    world = await World.of({"a": 2}, ingresses=3, seed=seed, max_running=16)
    beside = [world.ingresses[n % 3].start(tokens=400, talk="one") for n in range(3)]
    await asyncio.sleep(2)
    assert (await world.ingress.ask(talk="one", fault="crash", at=0)).error == "engines_lost"
    for seen in await asyncio.gather(*beside):
        assert seen.is_whole and len(seen.turns[0].state.losses) > 1


@simulated
async def test_a_request_that_crashed_its_arms_only_engine_is_kept_from_the_other_arm():
    world = await World.of({"a": 1, "b": 1})
    seen = await world.ingress.ask("ab", fault="crash", at=0)
    assert (seen.error, world.pools["b"].all["b0"].admitted) == ("engines_lost", [])


@simulated
async def test_without_a_spare_replica_a_poisonous_request_waits_for_no_replacement():
    world = await World.of({"a": 3}, spare_replica=False)
    seen = await world.ingress.ask(fault="crash", at=3)
    assert (seen.error, world.pool.working) == ("engines_lost", []) and seen.seconds < LOAD_S


@simulated
async def test_a_request_that_crashes_engines_at_new_tokens_is_stopped_at_the_fourth():
    world = await World.of({"a": 6})
    assert (await world.ingress.ask(fault="crash", after=5)).error == "engines_lost"
    assert sum(bool(replica.fault) for replica in world.pool.all.values()) == 4


@pytest.mark.parametrize("fault", FAULTS)
@simulated
async def test_a_stream_that_is_unlucky_twice_at_one_token_goes_on(fault):
    world = await World.of({"a": 4})
    stream = world.ingress.start()
    await asyncio.sleep(1.5)
    for _ in range(2):
        (await world.holder()).fail(fault)
    seen = await stream
    (_, first), (_, second) = seen.turns[0].state.losses
    assert seen.is_whole and first == second > 0


@simulated
async def test_a_replica_in_a_long_step_takes_no_new_turn_and_loses_none_to_another_arm():
    world = await World.of({"a": 2, "b": 1})
    first, second = world.pool.listed
    first.is_stalled = True
    await asyncio.sleep(1)
    assert all([(await world.ingress.ask("ab")).is_whole for _ in range(8)])
    second.is_stalled = True
    await asyncio.sleep(1)
    waiting = world.ingress.start("ab")
    await asyncio.sleep(10)
    assert (len(first.admitted), len(second.admitted), waiting.done()) == (0, 8, False)
    first.is_stalled = False
    assert (await waiting).is_whole and len(first.admitted) == 1


@simulated
async def test_a_crash_of_a_draining_replica_waits_for_no_replacement():
    world = await World.of({"a": 2})
    stream = world.ingress.start(tokens=100)
    leaving = await world.holder()
    world.pool.size = 1
    world.pool.drain(leaving)
    await asyncio.sleep(2)
    leaving.fail("crash")
    assert (await stream).is_whole


@pytest.mark.parametrize("ingresses", [1, 3])
@simulated
async def test_every_place_of_every_replica_is_given_before_a_429(ingresses):
    world = await World.of({"a": 6}, ingresses=ingresses)
    asked = [world.ingresses[n % ingresses].start(talk="one") for n in range(40)]
    errors = [seen.error for seen in await asyncio.gather(*asked)]
    assert (errors.count(None), errors.count("overloaded")) == (36, 4)


@simulated
async def test_a_burst_is_refused_before_it_is_tokenized():
    world = await World.of({"a": 2})
    answers = await asyncio.gather(*[world.ingress.start() for _ in range(600)])
    assert world.ingress.tokenized == sum(seen.is_whole for seen in answers) == 12
    assert all(seen.is_whole or seen.seconds < TOKENIZE_S for seen in answers)


@simulated
async def test_a_refusal_does_not_wait_for_the_rest_of_its_burst():
    world, begun = await World.of({"a": 2}), []

    async def ask(place):
        begun.append(place)
        return (await world.ingress.ask()).error, begun[-1]

    answers = await asyncio.gather(*map(ask, range(30)))
    assert answers[12:] == [("overloaded", place) for place in range(12, 30)]


@simulated
async def test_a_request_that_leaves_before_its_turn_starts_gives_its_place_back():
    world = await World.of({"a": 1})
    request = world.ingress.start()
    await asyncio.sleep(0)
    request.cancel()
    await asyncio.sleep(0.1)
    assert world.ingress.views["a"].preparing == 0


@simulated
async def test_a_pool_that_another_ingress_filled_is_known_to_be_full():
    world = await World.of({"a": 2}, ingresses=2)
    streams = [world.ingresses[1].start() for _ in range(12)]
    await asyncio.sleep(1.2)
    assert ((await world.ingress.ask()).error, world.ingress.tokenized) == ("overloaded", 0)
    await asyncio.gather(*streams)


@simulated
async def test_a_replica_that_declines_as_full_is_not_asked_again_before_its_next_report():
    world = await World.of({"a": 1}, ingresses=2)
    world.pool.pushes = False
    streams = [world.ingresses[1].start() for _ in range(6)]
    await asyncio.sleep(0.5)
    assert [(await world.ingress.ask()).error for _ in range(3)] == ["overloaded"] * 3
    assert world.ingress.tokenized == 1
    await asyncio.gather(*streams)


@simulated
async def test_a_client_that_fills_the_pool_and_no_more_is_never_refused():
    world = await World.of({"a": 1})

    async def client():
        return [await world.ingress.ask(tokens=world.random.randint(1, 9)) for _ in range(30)]

    rounds = await asyncio.gather(*[client() for _ in range(6)])
    assert all(seen.is_whole for answers in rounds for seen in answers)


@simulated
async def test_without_pushes_a_pool_that_was_full_serves_again():
    world = await World.of({"a": 1}, ingresses=2)
    streams = [world.ingresses[1].start() for _ in range(6)]
    await asyncio.sleep(1.2)
    world.pool.pushes = False
    await asyncio.gather(*streams, asyncio.sleep(6))
    assert (await world.ingress.ask()).is_whole


@pytest.mark.parametrize("fault", [*FAULTS, "drain"])
@simulated
async def test_the_loss_of_one_replica_moves_nobody_to_another_arm(fault):
    world = await World.of({"a": 3, "b": 1}, max_queued=60)
    requests = asyncio.create_task(traffic(world, 30, ["ab"]))
    await asyncio.sleep(3)
    replica = await world.holder()
    world.pool.drain(replica) if fault == "drain" else replica.fail(fault)
    assert {(seen.model, seen.is_whole) for seen in await requests} == {("a", True)}


@pytest.mark.parametrize("fault", ["kill", "vanish", "silence"])
@simulated
async def test_an_arm_that_has_just_lost_its_last_replica_falls_back_and_is_woken(fault):
    world = await World.of({"a": 1, "b": 1})
    request = world.ingress.start("ab")
    await asyncio.sleep(TOKENIZE_S)
    world.pool.listed[0].fail(fault)
    seen = await request
    assert (seen.model, seen.is_whole, world.ingress.woken) == ("b", True, {"a"})
    assert not world.pools["b"].all["b0"].admitted[0].resumed
    assert seen.seconds < 2 * world.settings.silent_engine_timeout_s


@simulated
async def test_a_replica_that_cannot_be_reached_is_left_at_once():
    world = await World.of({"a": 2})
    world.pool.listed[0].fail("vanish")
    answers = await asyncio.gather(*[world.ingress.start(tokens=1) for _ in range(4)])
    assert all(seen.is_whole and seen.seconds < 2 for seen in answers)
    assert "a0" in [name for *_, name in world.ingress.sent]


@simulated
async def test_a_full_arm_refuses_and_does_not_fall_back():
    world = await World.of({"a": 1, "b": 1})
    answers = await asyncio.gather(*[world.ingress.start("ab") for _ in range(7)])
    assert [(seen.model, seen.error) for seen in answers[5:]] == [("a", None), ("a", "overloaded")]


@simulated
async def test_resumed_streams_reach_a_replacement_before_new_requests():
    world = await World.of({"a": 1})
    streams = [world.ingress.start(tokens=100) for _ in range(4)]
    await asyncio.sleep(2)
    world.pool.listed[0].fail("silence")
    world.pool.drain(world.pool.listed[0])
    streams += [world.ingress.start() for _ in range(2)]
    assert all(seen.is_whole for seen in await asyncio.gather(*streams))
    order = [request_id for _, request_id, name in world.ingress.sent if name == "a1"]
    assert sorted(order[4:]) == ["r4-0", "r5-0"]


@simulated
async def test_a_resumed_stream_is_not_refused_by_a_full_pool():
    world = await World.of({"a": 2})
    streams = [world.ingress.start() for _ in range(12)]
    await asyncio.sleep(1.5)
    world.pool.listed[0].fail("kill")
    await asyncio.sleep(0.2)
    assert len(world.pool.working[0].held) == 12
    assert all(seen.is_whole for seen in await asyncio.gather(*streams))


@simulated
async def test_a_pool_that_stays_empty_is_a_503_after_its_wake_timeout():
    world = await World.of({"a": 0}, wake_timeout_s=7)
    seen = await world.ingress.ask()
    assert (seen.error, round(seen.seconds), world.ingress.woken) == ("unavailable", 7, {"a"})


@pytest.mark.parametrize(("arms", "model"), [("a", "a"), ("ab", "b")])
@simulated
async def test_a_prompt_for_other_files_is_tokenized_again_or_goes_to_another_arm(arms, model):
    world = await World.of({"a": 2, "b": 1})
    world.ingress.digests["a"] = "old files"
    asyncio.get_running_loop().call_later(5, world.ingress.digests.update, {"a": "files"})
    seen = await world.ingress.ask(arms)
    assert (seen.model, seen.is_whole, len(world.ingress.sent)) == (model, True, 1)
    assert world.ingress.tokenized <= 5


@pytest.mark.parametrize(("size", "most_at_once"), [(4, 8), (5 << 20, 1)])
@simulated
async def test_only_so_much_of_a_request_is_on_its_way_at_once(size, most_at_once):
    world = await World.of({"a": 1}, max_running=40)
    world.latency = lambda: 1
    started = now()
    assert (await world.ingress.ask(choices=17, size=size)).is_whole
    seconds = [int(at - started) for at, *_ in world.ingress.sent]
    assert max(map(seconds.count, seconds)) == most_at_once


@simulated
async def test_a_choice_learns_how_much_of_the_context_is_left():
    world = await World.of({"a": 1})
    assert (await world.ingress.ask(tokens=1)).turns[0].choice.room == 1000 - 1


def test_a_turn_and_its_state_need_no_ray():
    script = "import sys, guiderail.deployments.ingress.streams.turn; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
