"""A real prefiller and a real decoder with MTP and grammar drafts, also on the GPU path.

vLLM recomputes what it fails to read, so each test counts the tokens that were transferred. The
tiny GLM's tokens hardly depend on its KV, so logprobs are held against transformers' too.
"""

import asyncio
import itertools
import random
import time
from contextlib import aclosing

import psutil
import pytest
import pytest_asyncio
from msgspec.structs import replace

from guiderail.deployments.messages import Declined, Refusal, ThinkingBudget, count_ids, pack_ids
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import Conversation, Message, PlainPrompt
from tests.support.checkpoints import narrow_glm
from tests.support.engines import ON_GPU_PATH, conversation, reference_logits, request_for, run
from tests.support.model_files import family_of
from tests.support.prefill import core_of, frozen, leased, running_engines_of

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

LEASE_S, BLOCK, BLOCKS, TOKENS = 15 if ON_GPU_PATH else 4, 32, 48, 330
SETTINGS = {
    "speculative": {"method": "mtp", "num_speculative_tokens": 2},
    "grammar_drafts": True,
    "engine": {"max_model_len": 1024, "max_num_seqs": 2, "block_size": BLOCK},
    "prefill": {"lease_s": LEASE_S, "engine": {"num_gpu_blocks_override": BLOCKS}},
}
_seeds = itertools.count()


@pytest.fixture(scope="module", params=["tiers", "alone"])
def tiers(request, tmp_path_factory):
    directory = {"directory": str(tmp_path_factory.mktemp("kv")), "directory_gb": 1}
    return {"host_memory_gb": 0.05} | directory if request.param == "tiers" else None


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair(tiers):
    with running_engines_of(narrow_glm(), kv_tiers=tiers, **SETTINGS) as (decoder, prefiller):
        decoder.max_queued = prefiller.max_queued = 8
        # The first steps and the first meeting may outlast so short a lease.
        await run(decoder, cold())
        await run(decoder, await leased(prefiller, cold()))
        yield decoder, prefiller


def cold(tokens=TOKENS, **sampling):
    """A prompt that no engine has seen, of few distinct tokens so that its KV is like no other."""
    draw = random.Random(next(_seeds))
    ids = draw.choices(draw.sample(range(300, 4000), 3), k=tokens)
    values = {"max_tokens": 8, "logprobs": 0, "ignore_eos": True} | sampling
    return request_for(family_of(narrow_glm()), PlainPrompt(tuple(ids)), **values)


async def transferred(decoder, request):
    """How many tokens a turn read from the prefiller, after a check of what it wrote."""
    before = decoder.load().prompt_tokens.get("transferred", 0)
    assert_as_one_engine(request, await run(decoder, request))
    return decoder.load().prompt_tokens.get("transferred", 0) - before


def assert_as_one_engine(request, turn):
    written = [*request.generated, *turn.token_ids]
    logits = reference_logits(narrow_glm(), family_of(narrow_glm()), request, written)
    best = logits[len(request.generated) :].log_softmax(dim=-1).max(dim=-1)
    logprobs = [one.logprob for delta in turn.deltas for one in delta.logprobs or ()]
    assert logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
    assert turn.token_ids == best.indices.tolist()


async def forget(engine):
    """vLLM empties its prefix cache only once no block is taken."""
    async with asyncio.timeout(LEASE_S + 30):
        while not await engine._llm.reset_prefix_cache():  # noqa: ASYNC110
            await asyncio.sleep(0.1)


async def overwrite_every_block(prefiller):
    """These fit only once the leases before them have ended."""
    for _ in range(2):
        await leased(prefiller, cold(BLOCKS * BLOCK // 2 - 2 * BLOCK))


async def test_a_decoder_reads_the_whole_prompt_and_then_only_what_it_lacks(pair):
    decoder, prefiller = pair
    first = cold()
    assert await transferred(decoder, await leased(prefiller, first)) == TOKENS

    longer = first.prepared.prompt + cold(200).prepared.prompt
    second = replace(first, prepared=replace(first.prepared, prompt=longer))
    assert 200 <= await transferred(decoder, await leased(prefiller, second)) < 200 + 2 * BLOCK


async def test_a_prefiller_finds_in_the_directory_what_a_decoder_computed(pair, tiers):
    decoder, prefiller = pair
    request, before = cold(), prefiller.load().prompt_tokens["directory"]
    await run(decoder, request)
    await asyncio.sleep(1)  # for its files
    await forget(decoder)
    assert await transferred(decoder, await leased(prefiller, request)) == TOKENS
    read = prefiller.load().prompt_tokens["directory"] - before
    assert read >= TOKENS - 2 * BLOCK if tiers else read == 0


async def test_a_turn_that_asks_for_the_prompts_logprobs_gets_no_lease(pair):
    [refusal] = [reply async for reply in pair[1].generate(cold(prompt_logprobs=1))]
    assert isinstance(refusal, Refusal)


async def test_grammars_and_drafts_work_on_transferred_kv_also_in_a_resumed_turn(pair):
    decoder, prefiller = pair
    accepted = decoder.load().accepted_tokens
    for kind in ConstraintType:
        request = request_for(
            family_of(narrow_glm()), conversation(kind), logprobs=0, cache_salt=kind.value
        )
        prompt_tokens = count_ids(request.prepared.prompt)
        assert await transferred(decoder, await leased(prefiller, request)) == prompt_tokens

        so_far = tuple((await run(decoder, request)).token_ids[:3])
        elsewhere = replace(request.sampling, cache_salt=f"resumed {kind}")
        resumed = replace(request, sampling=elsewhere, generated=so_far, resumed=True)
        assert await transferred(decoder, await leased(prefiller, resumed)) == prompt_tokens + 3
    assert decoder.load().accepted_tokens > accepted


@pytest.mark.parametrize("budget", [0, 3])
async def test_a_thinking_budget_ends_reasoning_as_on_one_engine(pair, budget):
    decoder, prefiller = pair
    prompt = Conversation((Message("user", ("Why? " * 40,)),), thinking=True)
    request = request_for(family_of(narrow_glm()), prompt, max_tokens=9, cache_salt=f"{budget}")
    request = replace(request, thinking_budget=ThinkingBudget(budget, prompt.terms()))
    before = decoder.load().prompt_tokens["transferred"]
    apart = await run(decoder, await leased(prefiller, request))
    read = decoder.load().prompt_tokens["transferred"] - before
    assert read == count_ids(request.prepared.prompt) + (budget == 0)
    alone = replace(request, sampling=replace(request.sampling, cache_salt=f"alone {budget}"))
    assert apart.token_ids == (await run(decoder, alone)).token_ids


async def test_a_lease_is_read_once_and_only_for_its_own_tokens_and_model(pair):
    decoder, prefiller = pair

    def salted(request, salt):
        return replace(request, sampling=replace(request.sampling, cache_salt=salt))

    request = await leased(prefiller, cold())
    other_model = replace(request, lease=replace(request.lease, pairing="of older weights"))
    assert await transferred(decoder, salted(other_model, "model")) == 0
    other_tokens = replace(request.prepared, prompt=pack_ids(range(300, 300 + TOKENS)))
    assert await transferred(decoder, replace(request, prepared=other_tokens)) == 0

    request = await leased(prefiller, cold())
    assert await transferred(decoder, request) == TOKENS
    assert await transferred(decoder, salted(request, "again")) == 0


async def test_a_lease_that_ends_while_the_decoder_stalls_reaches_no_answer_or_cache(pair, tiers):
    decoder, prefiller = pair
    request = await leased(prefiller, cold())
    with frozen(core_of(decoder)):
        reading = asyncio.create_task(transferred(decoder, request))
        await overwrite_every_block(prefiller)
        assert time.monotonic() > request.read_by
    assert await reading == 0

    again = await run(decoder, replace(request, lease=None))
    assert again.deltas[0].cached_tokens >= TOKENS - 2 * BLOCK
    assert_as_one_engine(request, again)

    await forget(decoder)
    from_a_tier = await run(decoder, replace(request, lease=None))
    assert bool(from_a_tier.deltas[0].cached_tokens) == bool(tiers)
    assert_as_one_engine(request, from_a_tier)


async def test_a_lease_that_ended_on_its_way_is_not_read(pair):
    decoder, prefiller = pair
    await asyncio.sleep(LEASE_S)
    request = await leased(prefiller, cold())
    await overwrite_every_block(prefiller)
    assert await transferred(decoder, request) == 0


async def test_a_lease_that_ends_in_a_long_queue_is_given_up_and_the_turn_keeps_its_place(
    pair, tiers
):
    decoder, prefiller = pair

    async def keep_a_place_taken():
        while True:
            await run(decoder, replace(cold(8, max_tokens=200), resumed=True))

    # Resumed turns go first, and two of them always wait.
    crowd = [asyncio.create_task(keep_a_place_taken()) for _ in range(4)]
    await asyncio.sleep(0.5)
    request = await leased(prefiller, cold())
    reading = asyncio.create_task(transferred(decoder, request))
    await asyncio.sleep(0.5)
    later = [asyncio.create_task(run(decoder, cold(8, max_tokens=300))) for _ in range(4)]
    await overwrite_every_block(prefiller)
    assert not reading.done()
    for task in crowd:
        task.cancel()
    assert await reading == 0
    # While vLLM waits for a search of the directory, it gives free places to later turns.
    assert tiers or not any(task.done() for task in later)
    await asyncio.gather(*later)


async def test_engines_listen_on_loopback_alone_and_leave_the_cores_to_others(pair):
    cores = list(map(core_of, pair))
    for core in cores:
        listening = [one.laddr.ip for one in core.net_connections() if one.status == "LISTEN"]
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        for thread in core.threads():
            assert psutil.Process(thread.id).cpu_affinity() == psutil.Process().cpu_affinity()
    before = sum(cores[0].cpu_times()[:2])
    await asyncio.sleep(1)
    assert sum(cores[0].cpu_times()[:2]) - before < 0.1


async def test_a_prefiller_that_freezes_after_its_work_costs_the_lease_and_no_more(pair):
    decoder, prefiller = pair
    request = await leased(prefiller, cold())
    with frozen(core_of(prefiller)):
        assert await asyncio.wait_for(transferred(decoder, request), LEASE_S + 30) == 0
    # The read that was given up now ends, in blocks that nothing else was given.
    await overwrite_every_block(prefiller)
    assert await transferred(decoder, replace(request, lease=None)) == 0
    assert await transferred(decoder, await leased(prefiller, cold())) == TOKENS


async def test_a_frozen_prefiller_hands_its_turns_back_and_then_takes_none(pair):
    decoder, prefiller = pair
    with frozen(core_of(prefiller)):
        *_, last = [reply async for reply in prefiller.generate(cold())]
        assert last == Declined("prefill", "busy")
        async with aclosing(prefiller.generate(cold())) as replies:
            assert await anext(replies) == last
    await asyncio.sleep(2)
    assert await transferred(decoder, await leased(prefiller, cold())) == TOKENS


async def test_a_prefiller_that_dies_after_its_work_leaves_it_to_the_decoder(pair):
    """It comes last, as the prefiller stays dead."""
    decoder, prefiller = pair
    request = await leased(prefiller, cold())
    core_of(prefiller).kill()
    await asyncio.sleep(0.2)
    assert await transferred(decoder, request) == 0
