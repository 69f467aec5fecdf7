"""Neither drafts nor parallelism change greedy output. Each test starts an engine of its own."""

import asyncio

import psutil
import pytest

from guiderail.deployments.messages import Declined
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import PlainPrompt
from tests.support.checkpoints import tiny_glm, tiny_k3
from tests.support.engines import assert_greedy, conversation, request_for, run, running_engine
from tests.support.model_files import SMOLLM2, family_of
from tests.support.plugins import example_plugin_installed

TEXT = PlainPrompt("one two one two one")


async def assert_same_output_with_some_drafts_accepted(engine):
    family = family_of(tiny_glm())
    requests = [request_for(family, conversation(kind)) for kind in ConstraintType]
    requests.append(request_for(family, TEXT, max_tokens=40))
    turns = await asyncio.gather(*(run(engine, request) for request in requests))
    for request, turn in zip(requests, turns, strict=True):
        assert_greedy(tiny_glm(), family, request, turn.token_ids)
    assert [turn.finish_reason for turn in turns] == ["stop"] * len(ConstraintType) + ["length"]
    load = engine.load()
    assert 0 < load.accepted_tokens <= load.drafted_tokens
    return load


async def test_grammar_drafts_alone_halve_the_steps_of_a_short_call():
    family = family_of(SMOLLM2)
    request = request_for(family, conversation(ConstraintType.FULL_ASSISTANT_EBNF))
    with running_engine(SMOLLM2, grammar_drafts=True) as engine:
        turn = await run(engine, request)
        load = engine.load()
    assert load.max_model_len == 8192
    assert turn.finish_reason == "stop"
    assert_greedy(SMOLLM2, family, request, turn.token_ids)
    # Without drafts, each token takes a step.
    print(f"{len(turn.token_ids)} tokens in {load.steps} steps")
    assert 2 * load.steps <= len(turn.token_ids)


async def test_the_example_plugin_drafts_behind_the_grammar(tmp_path):
    family = family_of(tiny_glm())
    speculative = {"method": "bigram", "num_speculative_tokens": 3, "window": 64}
    with (
        example_plugin_installed(tmp_path),
        running_engine(tiny_glm(), speculative=speculative, grammar_drafts=True) as engine,
    ):
        # Without a grammar, only the plugin drafts. The penalty makes the model repeat itself.
        await run(engine, request_for(family, TEXT, max_tokens=20, frequency_penalty=-2.0))
        assert engine.load().accepted_tokens > 0
        load = await assert_same_output_with_some_drafts_accepted(engine)
        assert load.accepted_tokens < load.drafted_tokens
        (refusal,) = [r async for r in engine.generate(request_for(family, TEXT, min_p=0.1))]
        assert refusal.param == "min_p"


@pytest.mark.slow
async def test_mtp_on_two_workers_and_the_death_of_one():
    speculative = {"method": "nextn", "num_speculative_tokens": 3}
    with running_engine(tiny_glm(), tensor_parallel=2, speculative=speculative) as engine:
        load = await assert_same_output_with_some_drafts_accepted(engine)
        assert load.accepted_tokens < load.drafted_tokens

        request = request_for(family_of(tiny_glm()), TEXT, max_tokens=8000, ignore_eos=True)
        stream = engine.generate(request)
        await anext(stream)
        children = psutil.Process().children(recursive=True)
        (worker,) = [child for child in children if "Worker_TP1" in " ".join(child.cmdline())]
        worker.kill()
        assert [reply async for reply in stream][-1] == Declined("here", "dead", crashed=True)
        with pytest.raises(RuntimeError, match="has died"):
            engine.check_health()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
async def test_a_built_in_drafts_behind_the_grammar(method):
    options = {"ngram": {"prompt_lookup_max": 1}, "draft_model": {"model": str(tiny_glm())}}
    speculative = {"method": method, "num_speculative_tokens": 3} | options.get(method, {})
    with running_engine(tiny_glm(), speculative=speculative, grammar_drafts=True) as engine:
        await assert_same_output_with_some_drafts_accepted(engine)


@pytest.mark.slow
async def test_a_pipeline_gives_the_same_tokens():
    # The tiny GLM will not do: vLLM wants a layer of experts in each of its stages.
    family = family_of(tiny_k3())
    requests = [request_for(family, conversation(kind), max_tokens=400) for kind in ConstraintType]
    with running_engine(tiny_k3(), pipeline_parallel=2) as engine:
        turns = await asyncio.gather(*(run(engine, request) for request in requests))
    for request, turn in zip(requests, turns, strict=True):
        assert turn.token_ids[-1] == family.vocabulary.controls["<|end_of_msg|>"]
        assert_greedy(tiny_k3(), family, request, turn.token_ids)
