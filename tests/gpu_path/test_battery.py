"""Real engines on the V2 runner with asynchronous scheduling. Requests share their steps."""

import asyncio
import math

import pytest
import pytest_asyncio
import torch
from msgspec.structs import replace

from guiderail.deployments.engine.vllm_version import has_v1_runner, uses_v2_runner
from guiderail.deployments.messages import Delta, ThinkingBudget
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.parsers.conversation import AnswerFormat, PlainPrompt
from tests.support.checkpoints import narrow_glm
from tests.support.engines import (
    PROBE,
    assert_greedy,
    conversation,
    reference_logits,
    request_for,
    run,
    running_engine,
)
from tests.support.grammars import call_text
from tests.support.model_files import family_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

CALL = conversation(ConstraintType.FULL_ASSISTANT_EBNF)
TEXT = PlainPrompt("Once upon a time")
MTP = {"method": "mtp", "num_speculative_tokens": 1}
ENGINES = [
    pytest.param({}, id="plain"),
    pytest.param({"grammar_drafts": True, "speculative": MTP}, id="drafts-beside-mtp"),
    pytest.param({"grammar_drafts": True}, id="drafts-alone", marks=pytest.mark.slow),
    pytest.param(
        {"speculative": MTP | {"num_speculative_tokens": 3}}, id="mtp", marks=pytest.mark.slow
    ),
]


@pytest.fixture(scope="module")
def family():
    return family_of(narrow_glm())


@pytest.fixture(scope="module", params=ENGINES)
def given(request):
    return request.param


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(given):
    arguments = {"max_model_len": 1024, "max_num_seqs": 8, "logits_processors": [PROBE]}
    with running_engine(narrow_glm(), engine=arguments, **given) as started:
        started.max_queued = 60
        config = started._llm.vllm_config
        assert uses_v2_runner(config) and config.scheduler_config.async_scheduling
        yield started


def run_all(engine, requests):
    return asyncio.gather(*(run(engine, request) for request in requests))


def scripted_call(family):
    text = call_text("glm47", "get_current_weather", [("city", "Zürich"), ("unit", "celsius")])
    script = family.vocabulary.encode_markup(f"{text}<|observation|>")
    return request_for(family, CALL, custom_params={"say": script}), script


async def test_each_constraint_and_a_resume_inside_a_call_give_transformers_tokens(engine, family):
    requests = [request_for(family, conversation(kind)) for kind in ConstraintType]
    requests.append(request_for(family, TEXT, max_tokens=12))
    written = tuple(scripted_call(family)[1][:9])
    resumed = replace(request_for(family, CALL), generated=written, resumed=True)
    *turns, rest = await run_all(engine, [*requests, resumed])
    assert [turn.finish_reason for turn in turns] == ["stop"] * len(ConstraintType) + ["length"]
    for request, turn in zip(requests, turns, strict=True):
        assert_greedy(narrow_glm(), family, request, turn.token_ids)
    assert rest.finish_reason == "stop"
    logits = reference_logits(narrow_glm(), family, resumed, [*written, *rest.token_ids])
    assert logits[len(written) :].argmax(dim=-1).tolist() == rest.token_ids


async def test_custom_params_reach_a_processor_and_drafts_shorten_a_call(engine, family, given):
    request, script = scripted_call(family)
    before = engine.load()
    turn = await run(engine, request)
    after = engine.load()
    assert (turn.token_ids, turn.finish_reason) == (script, "stop")
    steps = after.steps - before.steps
    print(f"{len(script)} tokens in {steps} steps")
    if given.get("grammar_drafts"):
        assert steps <= 0.6 * len(script)
        accepted = after.accepted_tokens - before.accepted_tokens
        assert len(script) - steps <= accepted <= after.drafted_tokens - before.drafted_tokens


async def test_reasoning_ends_at_its_budget_and_the_call_follows(engine, family):
    thinking = replace(CALL, thinking=True)
    request = request_for(family, thinking, max_tokens=8)
    turn = await run(engine, replace(request, thinking_budget=ThinkingBudget(4, thinking.terms())))
    controls = family.vocabulary.controls
    assert turn.token_ids[4:6] == [controls["</think>"], controls["<tool_call>"]]


async def test_logprobs_of_turn_and_prompt_are_those_of_transformers(engine, family):
    requests = [request_for(family, one, logprobs=2, max_tokens=6) for one in (TEXT, CALL)]
    prompt = (500, 600, 700, 800)
    scored = request_for(family, PlainPrompt(prompt), prompt_logprobs=1, max_tokens=1)
    *turns, echo = await run_all(engine, [*requests, scored])

    def expected(request, token_ids):
        logprobs = reference_logits(narrow_glm(), family, request, token_ids).log_softmax(dim=-1)
        return pytest.approx(logprobs[range(len(token_ids)), token_ids].tolist(), abs=1e-3)

    for request, turn in zip(requests, turns, strict=True):
        reported = [entry for delta in turn.deltas for entry in delta.logprobs or ()]
        assert [entry.logprob for entry in reported] == expected(request, turn.token_ids)
        assert [entry.top[0][0] for entry in reported] == turn.token_ids
    reported = [entry.logprob for delta in echo.deltas for entry in delta.prompt_logprobs or ()]
    assert reported == expected(request_for(family, PlainPrompt(prompt[:1])), list(prompt[1:]))


async def test_a_fault_of_ours_is_no_refusal_and_harms_no_other(engine, family):
    good = request_for(family, CALL, max_tokens=2)
    unreadable = Constraint(ConstraintType.EBNF, Syntax.EBNF, "(((")
    broken = replace(good, prepared=replace(good.prepared, constraint=unreadable))
    astray = replace(good, generated=(500,))
    *failed, other = await run_all(engine, [broken, astray, good])
    assert [turn.deltas[-1] for turn in failed] == [Delta([], "error")] * 2
    assert other.finish_reason == "length"


async def test_a_bias_steers_wherever_the_version_takes_one(engine, family, given):
    request = request_for(family, TEXT, logit_bias={777: 100.0}, max_tokens=3)
    if given and has_v1_runner():
        assert [reply.param async for reply in engine.generate(request)] == ["logit_bias"]
    else:
        assert (await run(engine, request)).token_ids == [777] * 3


async def test_sampling_keeps_its_distribution_where_a_token_is_drafted(engine, family, given):
    """The drafts spell each " a" whole. The model finds " " as likely, so takes it as often."""
    if not given.get("grammar_drafts"):
        pytest.skip("nothing is forced on this engine")
    prompt = PlainPrompt("Go.", AnswerFormat(ConstraintType.REGEX, "( a){16}", "regex"))
    requests = [request_for(family, prompt, temperature=1.0, seed=seed) for seed in range(4)]
    before = engine.load()
    turns = await run_all(engine, requests)
    assert engine.load().accepted_tokens - before.accepted_tokens > 10
    (drafted,) = family.vocabulary.encode_text(" a")
    chances = torch.cat(
        [
            reference_logits(narrow_glm(), family, request, turn.token_ids).softmax(-1)[:, drafted]
            for request, turn in zip(requests, turns, strict=True)
        ]
    )
    taken = sum(turn.token_ids.count(drafted) for turn in turns)
    deviation = math.sqrt((chances * (1 - chances)).sum())
    print(f"taken {taken} times, expected {chances.sum():.1f} ± {deviation:.1f}")
    assert abs(taken - chances.sum()) < 3 * deviation
