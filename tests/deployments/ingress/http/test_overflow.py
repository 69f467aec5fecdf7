"""A full context, said in the way on which each agent compacts."""

import pytest

from guiderail.errors import RequestError, context_exceeded
from guiderail.parsers.dialects.generation import Finish
from guiderail.parsers.dialects.responses.codex import FULL_CONTEXT_TOKENS
from tests.support.replayed_api import HELLO, ReplayedRun
from tests.support.sse import documents

HISTORY = [*HELLO, {"role": "assistant", "content": "Hi."}, *HELLO]


def codex(kind="turn", **body):
    metadata = {"x-codex-turn-metadata": f'{{"request_kind":"{kind}"}}'}
    return {"input": HISTORY, "stream": True, "client_metadata": metadata} | body


def asks_codex_to_compact(response):
    last = documents(response.content)[-1]
    ending = last["response"].get("end_turn"), last["response"]["usage"]["total_tokens"]
    return (last["type"], *ending) == ("response.completed", False, FULL_CONTEXT_TOKENS)


async def test_only_a_codex_turn_that_can_be_compacted_is_spared_the_error(api):
    api.pipeline.refusal = context_exceeded(100, 200)
    assert asks_codex_to_compact(await api.responses(**codex()))
    for body in (codex("compaction"), codex(input=HELLO), codex(client_metadata={})):
        response = await api.responses(**body)
        assert response.status_code == 400
        assert response.json()["error"]["code"] == "context_length_exceeded"
    api.pipeline.refusal = RequestError("Busy.", status=429)
    assert (await api.responses(**codex())).status_code == 429


@pytest.mark.parametrize("full", [False, True])
async def test_a_turn_that_fills_the_context(api, monkeypatch, full):
    async def read(run, timeout=None):
        return steps.pop() if steps else None

    monkeypatch.setattr(ReplayedRun, "read", read)
    ending = [(0, [Finish("length", context_full=full)])]
    steps = [ending]
    reason = (await api.messages()).json()["stop_reason"]
    assert reason == ("model_context_window_exceeded" if full else "max_tokens")
    steps = [ending]
    assert asks_codex_to_compact(await api.responses(**codex())) == full
    steps = [ending]
    assert (await api.responses(input=HISTORY)).json()["status"] == "incomplete"
