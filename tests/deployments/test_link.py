import asyncio
import time
from collections import Counter
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from guiderail.deployments import link as links
from guiderail.deployments.ingress.routing.preprocessors import preprocessor_for
from guiderail.deployments.link import Address, Link, LinkLost, LinkServer, Unreachable
from guiderail.deployments.linked import Linked, links_to, list_links

pytestmark = pytest.mark.timeout(30)


class Replica:
    """Answers each call with its payload at every step, until its steps are used up."""

    def __init__(self):
        self.server, self.open, self._step = LinkServer(self._answer), set(), asyncio.Event()

    def step(self):
        self._step.set()
        self._step.clear()

    async def _answer(self, payload):
        self.open.add(payload)
        try:
            for _ in range(int(payload.split()[-1])):
                yield payload
                await self._step.wait()
        finally:
            self.open.remove(payload)


@pytest.fixture
async def replica():
    made = Replica()
    made.link = Link(await made.server.listen("127.0.0.1"), silent_s=20)
    return made


@pytest.fixture
def frames(monkeypatch):
    """The calls of each frame that is received, but for beats."""
    seen, decode = [], links._decode

    def spy(frame):
        if items := decode(frame):
            seen.append([call for call, _ in items])
        return items

    monkeypatch.setattr(links, "_decode", spy)
    return seen


async def until(holds):
    while not holds():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


async def started(replica, count, steps=99):
    calls = [replica.link.call(b"%d %d" % (index, steps)) for index in range(count)]
    await asyncio.gather(*map(anext, calls))
    return calls


async def test_a_step_of_many_calls_is_one_frame_and_each_gets_its_own(replica, frames):
    calls = await started(replica, 20)
    frames.clear()
    replica.step()
    assert await asyncio.gather(*map(anext, calls)) == [[b"%d 99" % one] for one in range(20)]
    assert frames == [list(range(20))]


async def test_replies_gather_for_the_rest_but_not_past_the_end_of_their_call(replica):
    rests = [3600, 0]
    call = replica.link.call(b"4", rests.pop)
    assert await anext(call) == [b"4"]
    gathered = asyncio.ensure_future(anext(call))
    for _ in range(3):
        replica.step()
        await asyncio.sleep(0.02)
    assert not gathered.done()
    replica.step()
    assert await gathered == [b"4"] * 3


async def test_a_rest_ends_by_itself(replica):
    call = replica.link.call(b"99", lambda: 0.2)
    assert await anext(call) == [b"99"]


async def test_closing_a_call_closes_its_handler_and_no_other(replica):
    first, second = await started(replica, 2)
    await first.aclose()
    await until(lambda: replica.open == {b"1 99"})
    replica.step()
    assert await anext(second) == [b"1 99"]


async def test_a_caller_that_is_gone_frees_its_calls(replica):
    (call,) = await started(replica, 1)
    replica.link._reader.cancel()
    await until(lambda: not replica.open)
    with pytest.raises(LinkLost):
        await anext(call)


async def test_a_handler_that_raises_fails_its_own_call_only(replica):
    (other,) = await started(replica, 1)
    with pytest.raises(RuntimeError, match="replica's log"):
        await anext(replica.link.call(b"no number"))
    replica.step()
    assert await anext(other)


async def test_a_wrong_secret_reaches_no_handler(replica):
    stranger = Link(replica.link.address._replace(secret="0" * 64), silent_s=20)
    with pytest.raises(Unreachable):
        await anext(stranger.call(b"1"))
    assert not replica.open and replica.server.mean_calls() == 0


async def test_a_drain_waits_for_the_calls_and_then_takes_no_more(replica):
    (call,) = await started(replica, 1, steps=2)
    drain = asyncio.create_task(replica.server.drain())
    await asyncio.sleep(0.25)
    assert not drain.done()
    replica.step()
    assert await anext(call) == [b"0 2"]
    replica.step()
    await drain
    assert [reply async for reply in call] == []
    await until(lambda: replica.link.lost_at > 0)
    with pytest.raises(Unreachable):
        await anext(replica.link.call(b"1"))


@pytest.mark.parametrize(("beat_s", "is_lost"), [(0.02, False), (3600, True)])
async def test_silence_loses_a_link_and_a_slow_call_does_not(replica, monkeypatch, beat_s, is_lost):
    monkeypatch.setattr(links, "_BEAT_S", beat_s)
    replica.link = Link(replica.link.address, silent_s=0.5)
    (call,) = await started(replica, 1)
    await asyncio.sleep(0.8)
    replica.step()
    async with aclosing(call):
        (reply,) = await asyncio.gather(anext(call), return_exceptions=True)
    assert type(reply) is (LinkLost if is_lost else list)


async def test_the_autoscaler_is_told_the_mean_number_of_calls(replica):
    calls = await started(replica, 3)
    replica.server.mean_calls()
    await asyncio.sleep(0.01)
    assert replica.server.mean_calls() == pytest.approx(3)
    await asyncio.gather(*(call.aclose() for call in calls))
    await replica.server.drain()
    assert replica.server.mean_calls() > 0
    assert replica.server.mean_calls() == 0


async def test_under_rays_tls_no_link_is_offered(monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert await Linked(None).record_replica_metadata() == {}


def test_a_listed_replica_keeps_its_link_and_one_of_an_earlier_release_has_none():
    def listed(name, **metadata):
        return SimpleNamespace(
            replica_id=SimpleNamespace(unique_id=name), replica_metadata=metadata
        )

    new = listed("new", link=["127.0.0.1", 1, "secret"])
    list_links("test", [new, listed("old")], 1)
    before = dict(links_to("test"))
    list_links("test", [new], 1)
    assert links_to("test") == before and list(before) == ["new"]
    list_links("test", [], 1)
    assert not links_to("test")


def test_a_conversation_keeps_its_preprocessor_unless_that_is_busy_or_was_lost():
    now, openings = time.monotonic(), [f"opening {index}" for index in range(300)]
    pool = {name: Link(Address(name, 1, ""), 1) for name in "abc"}

    def homes(among):
        return [preprocessor_for(opening, among, now).address.host for opening in openings]

    before = homes(pool)
    assert min(Counter(before).values()) > 70
    without_c = homes({name: pool[name] for name in "ba"})
    assert all(old in (new, "c") for old, new in zip(before, without_c, strict=True))
    pool["c"]._inboxes = dict.fromkeys(range(3))
    assert homes(pool) == before
    pool["c"]._inboxes = dict.fromkeys(range(4))
    assert homes(pool) == without_c
    pool["c"]._inboxes, pool["c"].lost_at = {}, now - 1
    assert homes(pool) == without_c
