"""A prompt's ids stay packed in a replica, and are the same to whoever reads them."""

import time
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from guiderail.deployments.engine import vllm_version
from guiderail.deployments.engine.residents import Residents, Stay
from guiderail.deployments.marks import BLOCK_TOKENS
from guiderail.deployments.messages import Delta, EngineRequest, Prepared, pack_ids
from guiderail.parsers.sampling import Sampling


def request_of(token_ids, **fields):
    return EngineRequest("request", Prepared(pack_ids(token_ids), ""), Sampling(), **fields)


@pytest.mark.parametrize("token_ids", [[0], [1, 255, 256, 163_839], list(range(70_000))], ids=len)
def test_vllm_032_reads_the_ids_as_a_list(token_ids, monkeypatch):
    monkeypatch.setattr(vllm_version, "has_v1_runner", lambda: True)
    sent = msgspec.msgpack.encode([vllm_version.ids_for_core(np.array(token_ids, np.int32)), 7])
    assert msgspec.msgpack.decode(sent) == [token_ids, 7]


@pytest.mark.lengthy
async def test_the_released_engine_input_gives_a_list():
    from guiderail.deployments.engine.vllm_request import engine_input

    llm = SimpleNamespace(model_config=SimpleNamespace(get_vocab_size=lambda: 10))
    prompt = await engine_input(llm, request_of([1, 2], generated=(3,)))
    assert prompt["prompt_token_ids"] == [1, 2, 3]


@pytest.mark.parametrize(("written", "blocks"), [(1, 1), (2, 2), (BLOCK_TOKENS + 2, 3)])
def test_the_blocks_that_a_turn_fills_count_as_cached(written, blocks):
    residents = Residents(kv_tokens=10_000)
    stay = Stay(residents, request_of(range(2 * BLOCK_TOKENS - 2)))
    stay.wrote(Delta([5] * written))
    stay.end()
    assert residents.holdings(time.monotonic()).resident_tokens == blocks * BLOCK_TOKENS
