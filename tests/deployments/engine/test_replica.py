"""One real engine on the tiny GLM. The last test kills it."""

import asyncio
import math
import os
import signal
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, contextmanager
from unittest import mock

import psutil
import pytest
import pytest_asyncio
from msgspec.structs import replace

from guiderail.deployments.claims import CLAIM_ARGUMENT, Claim
from guiderail.deployments.engine import ticker
from guiderail.deployments.messages import Admitted, Declined, Delta, Refusal, pack_ids
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.parsers.conversation import PlainPrompt
from tests.support.checkpoints import tiny_glm
from tests.support.engines import (
    PROBE,
    assert_greedy,
    conversation,
    request_for,
    run,
    running_engine,
)
from tests.support.model_files import LOGITS_WIDTH, family_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

CONTEXT, MAX_RUNNING = 2048, 4
CALL = conversation(ConstraintType.FULL_ASSISTANT_EBNF)
TEXT = PlainPrompt("Once upon a time")


@pytest.fixture(scope="module")
def family():
    return family_of(tiny_glm())


@pytest.fixture(scope="module")
def engine_log(tmp_path_factory):
    return tmp_path_factory.mktemp("engine") / "log"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(engine_log):
    arguments = {
        "max_model_len": CONTEXT,
        "max_num_seqs": MAX_RUNNING,
        "logits_processors": [PROBE],
        "override_generation_config": {"temperature": 0.0, "max_new_tokens": 7},
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(ticker, "TICK_S", 0.1))
        with output_of_new_processes_to(engine_log):
            started = stack.enter_context(running_engine(tiny_glm(), engine=arguments))
        started.max_queued = 60
        yield started


@contextmanager
def output_of_new_processes_to(path):
    saved = os.dup(1)
    with path.open("w") as file:
        os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def engine_core():
    (core,) = [p for p in psutil.Process().children() if "EngineCore" in " ".join(p.cmdline())]
    return core


def endless(family):
    return request_for(family, TEXT, ignore_eos=True, max_tokens=CONTEXT)


def with_prepared(request, **changes):
    return replace(request, prepared=replace(request.prepared, **changes))


async def replies(engine, request):
    return [reply async for reply in engine.generate(request)]


async def test_a_clients_priority_reaches_vllm_and_a_resumed_turn_goes_first(engine, family):
    request = request_for(family, TEXT, max_tokens=1, priority=7)
    with mock.patch.object(engine._llm, "add_request", wraps=engine._llm.add_request) as added:
        await run(engine, request)
        await run(engine, replace(request, resumed=True))
    assert [call.kwargs["priority"] for call in added.call_args_list] == [7, -1]


@pytest.mark.parametrize("kind", ["call", "seeded call", "seeded and long"])
async def test_a_turn_that_is_paused_for_another_tenant_writes_the_same(engine, family, kind):
    drawn = {"temperature": 1.0, "seed": 7} if "seeded" in kind else {}
    if "call" in kind:
        request = request_for(family, CALL, **drawn)
    else:  # Its prompt takes more than one step to read.
        penalties = {"frequency_penalty": 1.0, "presence_penalty": 1.0, "ignore_eos": True}
        prompt = PlainPrompt(tuple(range(300, 1000)))
        request = request_for(family, prompt, max_tokens=30, **penalties, **drawn)
    unbroken, pauses = (await run(engine, request)).token_ids, engine.load().preemptions

    other, written = replace(request_for(family, TEXT, max_tokens=2), claim=Claim("other")), []
    async with AsyncExitStack() as stack:
        for _ in range(MAX_RUNNING - 1):
            stream = engine.generate(replace(endless(family), claim=Claim("flood")))
            await anext(await stack.enter_async_context(aclosing(stream)))
        uncached = replace(request.sampling, cache_salt=kind)
        async for reply in engine.generate(
            replace(request, sampling=uncached, claim=Claim("flood"))
        ):
            if not isinstance(reply, Admitted):
                written += reply.token_ids
                if written and not reply.finish_reason:
                    assert len((await run(engine, other)).token_ids) == 2
    assert written == unbroken
    assert engine.load().preemptions - pauses >= 2


async def test_a_client_cannot_name_its_own_claim(engine, family):
    request = request_for(family, TEXT, custom_params={CLAIM_ARGUMENT: ["other", 1e6]})
    assert [reply.param for reply in await replies(engine, request)] == ["custom_params"]


@pytest.mark.parametrize("constraint_type", ConstraintType)
async def test_each_constraint_type_is_followed_to_a_stop(engine, family, constraint_type):
    request = request_for(family, conversation(constraint_type))
    turn = await run(engine, request)
    assert turn.finish_reason == "stop"
    assert turn.token_ids[-1] in family.vocabulary.table.stop_ids
    assert_greedy(tiny_glm(), family, request, turn.token_ids)


async def test_a_call_resumed_at_any_token_equals_the_unbroken_one(engine, family):
    request = request_for(family, CALL)
    whole = await run(engine, request)
    cuts = range(1, len(whole.token_ids) + 1)
    resumes = [replace(request, generated=tuple(whole.token_ids[:n]), resumed=True) for n in cuts]
    for cut, rest in zip(
        cuts, await asyncio.gather(*(run(engine, r) for r in resumes)), strict=True
    ):
        assert rest.token_ids == whole.token_ids[cut:]
        assert (rest.admitted, rest.finish_reason) == (whole.admitted, "stop")


@pytest.mark.parametrize(("generated", "left"), [(4, 2), (6, 0), (9, 0)])
async def test_a_resume_counts_against_the_limits(engine, family, generated, left):
    request = request_for(family, TEXT, max_tokens=6, min_tokens=5)
    turn = await run(engine, replace(request, generated=(500,) * generated))
    assert (len(turn.token_ids), turn.finish_reason) == (left, "length")
    assert turn.admitted.max_tokens == 6


async def test_a_grammar_that_fails_ends_its_own_request_only(engine, family):
    good = request_for(family, CALL)
    broken = with_prepared(good, constraint=Constraint(ConstraintType.EBNF, Syntax.EBNF, "((("))
    astray = replace(good, generated=(500, 501))
    turns = await asyncio.gather(*(run(engine, r) for r in (broken, astray, good)))
    assert [turn.finish_reason for turn in turns] == ["error", "error", "stop"]


@pytest.mark.parametrize(
    "spec",
    ['root ::= "a" never\nnever ::= never "b"', "root ::= s [0]\ns ::= s s s | s s | [^0]"],
    ids=["dead end", "ambiguous"],
)
async def test_a_grammar_that_cannot_be_followed_ends_its_own_request_only(engine, family, spec):
    request = request_for(family, TEXT, temperature=1.0, seed=0, logprobs=1, min_tokens=200)
    request = with_prepared(request, constraint=Constraint(ConstraintType.EBNF, Syntax.EBNF, spec))
    turns = await asyncio.gather(run(engine, request), run(engine, request_for(family, CALL)))
    assert [turn.finish_reason for turn in turns] == ["error", "stop"]
    assert 0 not in turns[0].token_ids, "what an empty mask samples is not sent"


async def test_a_cheap_grammar_does_not_wait_for_a_costly_one(engine, family):
    schema = '{"type": "array", "items": {"type": "string", "maxLength": 120}}'
    costly = Constraint(ConstraintType.JSON_SCHEMA, Syntax.JSON_SCHEMA, schema)
    cheap = Constraint(ConstraintType.REGEX, Syntax.REGEX, "unseen")
    request = request_for(family, TEXT, max_tokens=1)
    slow = [engine.generate(with_prepared(request, constraint=costly)) for _ in range(12)]
    for stream in slow:
        assert isinstance(await anext(stream), Admitted)
    steps = engine.load().steps
    await run(engine, with_prepared(request, constraint=cheap))
    assert engine.load().steps == steps + 1
    for stream in slow:
        assert [reply async for reply in stream][-1].finish_reason == "length"


async def test_unset_values_come_from_the_generation_config(engine, family):
    request = request_for(family, TEXT, temperature=None, max_tokens=None)
    turn = await run(engine, request)
    assert turn.admitted == Admitted("here", prompt_tokens=4, max_tokens=7)
    assert_greedy(tiny_glm(), family, request, turn.token_ids)


async def test_an_oversized_max_tokens_is_clamped(engine, family):
    prompt = PlainPrompt((500,) * (CONTEXT - 3))
    turn = await run(engine, request_for(family, prompt, max_tokens=10**12, ignore_eos=True))
    assert (turn.admitted.max_tokens, len(turn.token_ids)) == (3, 3)


async def test_cached_tokens_come_once_with_the_first_tokens(engine, family):
    request = request_for(family, PlainPrompt(tuple(range(600, 900))), max_tokens=5)
    first, second = await run(engine, request), await run(engine, request)
    assert sum(delta.cached_tokens for delta in first.deltas) == 0
    cached = [delta.cached_tokens for delta in second.deltas if delta.token_ids]
    assert cached[0] == sum(cached) == 256


async def test_only_requests_with_the_same_salt_share_a_cache(engine, family):
    async def cached(salt):
        prompt = PlainPrompt(tuple(range(1000, 1300)))
        turn = await run(engine, request_for(family, prompt, max_tokens=1, cache_salt=salt))
        return sum(delta.cached_tokens for delta in turn.deltas)

    assert [await cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 256]


async def test_a_cached_prompt_of_several_chunks_has_all_its_logprobs(engine, family):
    request = request_for(family, PlainPrompt(tuple(range(700))), max_tokens=3, prompt_logprobs=1)
    for _ in range(2):
        turn = await run(engine, request)
        assert [len(d.prompt_logprobs) for d in turn.deltas if d.prompt_logprobs] == [699]


async def test_a_resumed_turn_goes_before_those_that_wait(engine, family):
    async def first_token(stream):
        while not (await anext(stream)).token_ids:
            pass

    streams = [engine.generate(endless(family)) for _ in range(MAX_RUNNING + 1)]
    streams.append(engine.generate(replace(endless(family), resumed=True)))
    for stream in streams:
        await anext(stream)
        if stream in streams[:MAX_RUNNING]:
            await first_token(stream)
    await streams[0].aclose()
    waiting, resumed = readers = [asyncio.create_task(first_token(one)) for one in streams[-2:]]
    done, _ = await asyncio.wait(readers, return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    await asyncio.wait(readers)
    for stream in streams:
        await stream.aclose()
    assert done == {resumed}


async def test_custom_params_reach_the_worker_and_every_stop_id_stops(engine, family):
    for stop_id in family.vocabulary.table.stop_ids:
        say = {"say": [500, stop_id, 501]}
        stopped = await run(engine, request_for(family, TEXT, custom_params=say, max_tokens=3))
        assert (stopped.token_ids, stopped.finish_reason) == ([500, stop_id], "stop")
        past = request_for(family, TEXT, custom_params=say, max_tokens=3, ignore_eos=True)
        assert (await run(engine, past)).token_ids == say["say"]


async def test_a_clients_stop_id_stops_without_emptying_the_mask(engine, family):
    opener = family.vocabulary.controls["<tool_call>"]
    turn = await run(engine, request_for(family, CALL, stop_token_ids=(opener,)))
    assert (turn.token_ids[-1], turn.finish_reason) == (opener, "stop")


async def test_min_tokens_gives_way_when_the_grammar_has_ended(engine, family):
    turn = await run(engine, request_for(family, conversation(ConstraintType.EBNF), min_tokens=190))
    assert turn.finish_reason == "stop"
    assert family.vocabulary.decode(turn.token_ids[:-1]).endswith("done")


@pytest.mark.parametrize("alternatives", [0, 3])
@pytest.mark.parametrize("prompt", [TEXT, CALL], ids=["free", "constrained"])
async def test_logprobs_are_finite_and_ranked(engine, family, prompt, alternatives):
    request = request_for(family, prompt, logprobs=alternatives, max_tokens=6, temperature=1.0)
    turn = await run(engine, request)
    reported = [entry for delta in turn.deltas for entry in delta.logprobs or ()]
    assert len(reported) == len(turn.token_ids) == 6
    for entry in reported:
        top = [logprob for _, logprob in entry.top]
        assert all(math.isfinite(value) and value <= 0 for value in (entry.logprob, *top))
        assert top == sorted(top, reverse=True)
        assert len(top) == alternatives or (prompt is CALL and 0 < len(top) < alternatives)


async def test_a_seed_repeats_and_a_bias_steers(engine, family):
    async def sample(**values):
        request = request_for(family, TEXT, temperature=1.0, max_tokens=5, **values)
        return (await run(engine, request)).token_ids

    assert await sample(seed=1) == await sample(seed=1) != await sample(seed=2)
    assert await sample(logit_bias={777: 100.0}) == [777] * 5


async def test_values_at_the_edges_harm_no_neighbour(engine, family):
    edges = [
        {"temperature": 1e-300},
        {"top_p": 0.0},
        {"top_p": 1e-300},
        {"top_k": 2**63},
        {"top_k": -1},
        {"min_p": 1.0},
        {"seed": 2**63 - 1},
        {"seed": -(2**63)},
        {"repetition_penalty": 1e-6, "temperature": 0.01},
        {"repetition_penalty": 1e6},
        {"presence_penalty": -2.0, "frequency_penalty": 2.0},
        {"logit_bias": dict.fromkeys(range(1024), -100.0)},
        {"logit_bias": {LOGITS_WIDTH - 1: 100.0}, "logprobs": 20},
        {"stop_token_ids": tuple(range(100)), "min_tokens": 3},
        {"custom_params": {"": None, "a": [2**64 - 1, math.nan]}},
    ]
    neighbour = request_for(family, CALL)
    others = [
        request_for(family, prompt, **{"temperature": 1.0, "max_tokens": 3} | edge)
        for edge in edges
        for prompt in (TEXT, CALL)
    ]
    turn, *rest = await asyncio.gather(*(run(engine, r) for r in (neighbour, *others)))
    assert {other.finish_reason for other in rest} <= {"length", "stop"}
    assert_greedy(tiny_glm(), family, neighbour, turn.token_ids)


@pytest.mark.parametrize("length", [CONTEXT, 1_000_000])
async def test_a_long_prompt_is_refused_with_both_counts(engine, family, length):
    request = with_prepared(request_for(family, TEXT), prompt=pack_ids([500]) * length)
    (refusal,) = await replies(engine, request)
    assert (refusal.param, refusal.code) == ("prompt", "context_length_exceeded")
    assert f"is {CONTEXT} tokens" in refusal.message
    assert f"has {length} tokens" in refusal.message


@pytest.mark.parametrize(
    "changes",
    [{"prompt": b""}, {"prompt": pack_ids([1, LOGITS_WIDTH])}, {"images": (b"\x89PNG",)}],
)
async def test_a_prompt_that_the_model_cannot_read_is_refused(engine, family, changes):
    (refusal,) = await replies(engine, with_prepared(request_for(family, TEXT), **changes))
    assert (refusal.status, refusal.param) == (400, "prompt")


async def test_bad_sampling_is_refused_before_admission(engine, family):
    for param, value in [("logprobs", 21), ("custom_params", {"a": 2**64}), ("min_tokens", 201)]:
        (refusal,) = await replies(engine, request_for(family, TEXT, **{param: value}))
        assert isinstance(refusal, Refusal)
        assert refusal.param == param


async def test_another_vocabulary_is_declined(engine, family):
    request = with_prepared(request_for(family, TEXT), table_digest="other")
    assert await replies(engine, request) == [Declined("here", "stale")]


async def test_a_full_engine_declines_all_but_resumes_until_readers_leave(engine, family):
    async def read(stream):
        async for _ in stream:
            pass

    short = request_for(family, TEXT, max_tokens=1)
    with mock.patch.object(engine, "max_queued", 2):
        streams = [engine.generate(endless(family)) for _ in range(MAX_RUNNING + 2)]
        for stream in streams:
            assert isinstance(await anext(stream), Admitted)
        assert await replies(engine, short) == [Declined("here", "full")]
        async with aclosing(engine.generate(replace(short, resumed=True))) as resumed:
            assert isinstance(await anext(resumed), Admitted)
        assert await anext(streams[-1]) == Delta([]), "a queued request shows that it lives"
        while not (await anext(streams[MAX_RUNNING - 1])).token_ids:
            pass
        assert (engine.load().running, engine.load().queued) == (MAX_RUNNING, 2)

        await streams.pop().aclose()
        readers = [asyncio.create_task(read(stream)) for stream in streams]
        await asyncio.sleep(0)
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
        assert (engine.load().running, engine.load().queued) == (0, 0)
        steps = engine.load().steps
        await run(engine, short)
        assert engine.load().steps - steps < 10, "the batch had room again at once"


async def test_tokens_merge_while_the_reader_is_away(engine, family):
    request = request_for(family, TEXT, max_tokens=12, ignore_eos=True, logprobs=1)
    stream, steps = engine.generate(request), engine.load().steps
    await anext(stream)
    for _ in range(6000):
        if engine.load().steps == steps + 12:
            break
        await asyncio.sleep(0.01)
    (delta,) = [reply async for reply in stream]
    assert (len(delta.token_ids), len(delta.logprobs), delta.finish_reason) == (12, 12, "length")


async def test_a_replica_declines_a_turn_that_it_is_spared(engine, family):
    request = request_for(family, CALL, max_tokens=1)
    assert await replies(engine, replace(request, spared="here")) == [Declined("here", "spared")]
    assert (await replies(engine, replace(request, spared="there")))[-1].finish_reason == "length"


@asynccontextmanager
async def impatient(engine, seconds):
    """Afterwards the engine serves again, which Serve would not let a hung one do."""
    engine.give_up_after(seconds)
    try:
        with mock.patch.object(engine, "stalled_after_s", 0.2):
            yield
    finally:
        engine.give_up_after(ticker.STALL_S)
        await engine._llm.is_sleeping()
        await asyncio.sleep(0.01)
        engine._ticker.stalled = False


@contextmanager
def frozen_core():
    engine_core().send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        engine_core().send_signal(signal.SIGCONT)


async def test_a_frozen_engine_shows_it_with_no_request_and_then_counts_as_dead(engine, family):
    assert not engine.load().is_stalled
    async with impatient(engine, 0.8), asyncio.timeout(30):
        with frozen_core():
            while not (load := engine.load()).is_stalled:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            assert load.since_step_s >= 0.2 and load.serving_since
            assert (await replies(engine, endless(family)))[-1] == Declined("here", "dead")
            with pytest.raises(RuntimeError, match="stopped stepping"):
                engine.check_health()


async def test_a_step_that_spins_is_a_hang(engine, family):
    request = request_for(family, TEXT, max_tokens=1, custom_params={"spin_s": 2.5})
    async with impatient(engine, 0.5):
        assert (await replies(engine, request))[-1] == Declined("here", "dead")


@pytest.mark.parametrize(
    ("prompt", "step"),
    [(TEXT, {"compile_s": 4}), (PlainPrompt(tuple(range(2000, 2500))), {"spin_s": 2.5})],
    ids=["compile", "prefill"],
)
async def test_a_long_step_that_works_is_no_hang(engine, family, prompt, step):
    request = request_for(family, prompt, max_tokens=1, custom_params=step)
    looks_as_far_apart = mock.patch.object(ticker, "TICK_S", 1 if prompt is TEXT else 0.1)
    async with impatient(engine, 2 if prompt is TEXT else 0.5):
        with looks_as_far_apart:
            assert (await replies(engine, request))[-1].finish_reason == "length"
        engine.check_health()


async def test_a_crash_declines_streams_fails_health_and_logs_no_request(
    engine, family, engine_log
):
    engine.check_health()
    bystander = engine.generate(endless(family))
    await anext(bystander)
    fatal = request_for(family, CALL, custom_params={"crash": True})
    crashed = Declined("here", "dead", crashed=True)
    assert engine.load().serving_since is not None
    assert (await replies(engine, fatal))[-1] == crashed
    assert [reply async for reply in bystander][-1] == crashed
    assert await replies(engine, endless(family)) == [Declined("here", "dead")]
    assert engine.load().serving_since is None
    with pytest.raises(RuntimeError, match="has died"):
        engine.check_health()
    log = engine_log.read_text()
    assert "a step failed on purpose" in log
    assert "Dumping input data" in log
    assert "get_current_weather" not in log
