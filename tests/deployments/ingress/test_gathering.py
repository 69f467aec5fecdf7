import asyncio

import pytest

from guiderail.deployments import messages
from guiderail.deployments.ingress.routing import gathering, pools
from guiderail.deployments.ingress.routing.gathering import merged, rest_s
from guiderail.deployments.link import Link, LinkServer
from guiderail.deployments.messages import Admitted, Delta, EngineRequest, Prepared, TokenLogprobs
from guiderail.parsers.sampling import Sampling


def test_a_few_streams_never_rest_and_a_crowd_rests_a_tenth_of_a_second_at_most():
    assert rest_s(1) == rest_s(31) == 0 < rest_s(32) < rest_s(100) < rest_s(10_000) == 0.1


@pytest.mark.parametrize(
    "other",
    [
        Admitted("replica", 1, 1),
        Delta([9], "stop"),
        Delta([], "error"),
        Delta([9], cached_tokens=4),
        Delta([9], logprobs=[TokenLogprobs(-1.0, [])]),
    ],
)
def test_only_neighbours_with_nothing_but_tokens_are_merged(other):
    replies = [Delta([1]), Delta([]), Delta([2, 3]), other, Delta([4]), Delta([5])]
    assert merged(replies) == [Delta([1, 2, 3]), other, Delta([4, 5])]


@pytest.mark.timeout(30)
async def test_in_a_crowd_a_first_token_never_waits_and_later_ones_travel_together(monkeypatch):
    script = asyncio.Queue()

    async def engine(_):
        while reply := await script.get():
            yield messages.encode(reply)

    link = Link(await LinkServer(engine).listen("127.0.0.1"), silent_s=20)
    monkeypatch.setattr(pools, "links_to", lambda _: {"replica": link})
    for name, value in {"_CROWD": 1, "_WRITES_A_SECOND": 1e-3, "_LONGEST_REST_S": 1e3}.items():
        monkeypatch.setattr(gathering, name, value)
    request = EngineRequest("turn", Prepared(b"", "digest"), Sampling())
    replies = pools.Pools().generate("model", "replica", request)

    for prompt_reply in Admitted("replica", 1, 9), Delta([]), Delta([]), Delta([1]):
        script.put_nowait(prompt_reply)
        assert await anext(replies) == prompt_reply
    later = asyncio.ensure_future(anext(replies))
    for reply in Delta([2]), Delta([3]), Delta([4], "length"), None:
        await asyncio.sleep(0.02)
        script.put_nowait(reply)
    assert [await later, await anext(replies)] == [Delta([2, 3]), Delta([4], "length")]
