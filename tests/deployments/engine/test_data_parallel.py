import asyncio
from collections import Counter
from unittest import mock

import pytest
from msgspec.structs import replace

from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import PlainPrompt
from tests.support import engines
from tests.support.checkpoints import tiny_glm
from tests.support.engines import assert_greedy, conversation, request_for, run, running_engine
from tests.support.model_files import family_of


@pytest.mark.slow
async def test_ranks_that_split_the_experts_give_the_same_tokens_and_keep_their_conversations():
    family = family_of(tiny_glm())
    arguments = {"worker_extension_cls": "tests.support.cpu_experts.Extension", "max_num_seqs": 4}
    with (
        # The check refuses expert parallelism on a CPU, which only that extension can run.
        mock.patch.object(engines, "check_engine_settings"),
        running_engine(
            tiny_glm(), data_parallel=2, expert_parallel=True, engine=arguments
        ) as engine,
    ):
        from guiderail.deployments.engine.replica import rank_of

        assert engine.load().max_running == 8
        names = [f"conversation {number}" for number in range(len(ConstraintType))]
        assert Counter(rank_of(name, 2) for name in names).keys() == {0, 1}
        requests = [
            replace(request_for(family, conversation(kind)), conversation=name)
            for kind, name in zip(ConstraintType, names, strict=True)
        ]
        turns = await asyncio.gather(*(run(engine, request) for request in requests))
        for request, turn in zip(requests, turns, strict=True):
            assert_greedy(tiny_glm(), family, request, turn.token_ids)

        async def cached_tokens(name):
            request = request_for(family, PlainPrompt(tuple(range(600, 900))), max_tokens=1)
            turn = await run(engine, replace(request, conversation=name))
            return sum(delta.cached_tokens for delta in turn.deltas)

        one, other = {rank_of(name, 2): name for name in names}.values()
        assert [await cached_tokens(name) for name in (one, one, one, other)] == [0, 256, 256, 0]
