"""Placement, from what replicas report of their caches to what an ingress picks."""

import itertools
import time
from collections import Counter

import pytest

from guiderail.deployments.engine.residents import ACTIVE_S, MOST_MARKS, Residents
from guiderail.deployments.ingress.routing.homes import Homes
from guiderail.deployments.ingress.routing.replica_order import Need, pick, reason_for_move
from guiderail.deployments.ingress.routing.view import EXPECTED_S, Outline, PoolView
from guiderail.deployments.marks import BLOCK_TOKENS, conversation_mark, marks_of, unpack_marks
from guiderail.deployments.messages import EngineLoad, pack_ids
from tests.support.redis_server import RedisServer

K = 8 * BLOCK_TOKENS
KV_TOKENS = 400 * K
_serials = itertools.count(1)


class Talk:
    """A conversation whose ids no other has, after an opening that others may share."""

    def __init__(self, tokens, opening=0, salt=None):
        self.name, self.salt, self.ids = f"talk {next(_serials)}", salt, [0] * opening
        self.mark = conversation_mark(self.name, "", salt)
        self.grow(tokens - opening)

    def grow(self, tokens):
        self.ids += [next(_serials)] * tokens
        self.marks = marks_of(pack_ids(self.ids), self.salt)
        self.outline = Outline(self.mark, len(self.ids), frozenset(self.marks))
        return self


class Pool:
    def __init__(self, names="abc"):
        self.caches = {name: Residents(KV_TOKENS) for name in names}
        self.running, self.now, self.view = Counter(), 0.0, PoolView()

    def serve(self, name, talk):
        cache = self.caches[name]
        visit = cache.arrive(talk.mark, talk.marks, self.now)
        cache.first_token(visit, 0, self.now)
        cache.leave(visit, talk.marks, self.now)
        return talk

    def report(self):
        self.now += 0.5
        reports = {}
        for name, cache in self.caches.items():
            counts = self.running[name], 0, 0, 0, 0, 0, 0.0, 32, 32
            reports[name] = self.now, EngineLoad(name, *counts, "", cache.holdings(self.now))
        self.view.update(reports, self.now)

    def place(self, talk):
        """The replica, and why the conversation moved."""
        self.report()
        need = Need(self.now, talk.name, "", prompt=talk.outline)
        picked = pick(self.view.replicas.values(), need)
        return picked.name, reason_for_move(self.view, picked, need)


@pytest.fixture
def pool():
    return Pool()


def test_a_long_conversation_stays_at_a_busy_and_full_replica_beside_empty_ones(pool):
    talks = [pool.serve("b", Talk(95 * K)) for _ in range(4)]
    pool.running["b"] = 30
    assert {pool.place(talk.grow(700)) for talk in talks} == {("b", None)}


def test_it_moves_when_the_prefills_ahead_of_it_take_longer_than_its_own_would(pool):
    short, long, cold = pool.serve("b", Talk(4 * K)), pool.serve("b", Talk(95 * K)), Talk(100 * K)
    pool.caches["b"].arrive(cold.mark, cold.marks, pool.now)
    assert pool.place(long.grow(700)) == ("b", None)
    assert pool.place(short.grow(700)) in {("a", "busy"), ("c", "busy")}


def test_a_move_says_whether_the_replica_was_full_or_is_gone(pool):
    talk = pool.serve("b", Talk(95 * K))
    pool.running["b"] = 64
    assert pool.place(talk)[1] == "full"
    del pool.caches["b"]
    assert pool.place(talk)[1] == "gone"
    assert pool.place(Talk(K))[1] is None


def test_a_new_conversation_goes_where_there_is_most_room_not_fewest_requests(pool):
    for name, tokens in {"a": 200, "b": 50, "c": 120}.items():
        pool.serve(name, Talk(tokens * K))
    pool.running["b"] = 10
    assert {pool.place(Talk(20 * K))[0] for _ in range(10)} == {"b"}


def test_a_shared_opening_is_a_gain_until_its_replica_is_much_fuller(pool):
    pool.serve("a", Talk(20 * K, opening=16 * K))
    assert {pool.place(Talk(18 * K, opening=16 * K))[0] for _ in range(10)} == {"a"}
    assert pool.place(Talk(18 * K, opening=16 * K, salt="other"))[0] != "a"
    pool.serve("a", Talk(200 * K))
    assert pool.place(Talk(18 * K, opening=16 * K))[0] != "a"


def test_new_conversations_between_two_reports_spread_out(pool):
    pool.report()
    replicas = pool.view.replicas.values()
    for talk in [Talk(20 * K) for _ in range(9)]:
        pick(replicas, Need(pool.now, talk.name, "", prompt=talk.outline)).begin_turn(20 * K)
    assert [replica.turns.own for replica in replicas] == [3, 3, 3]


def test_a_restarted_ingress_and_a_larger_pool_leave_conversations_where_they_are(pool):
    homes = {pool.serve(name, Talk(30 * K)): name for name in "abcabcabc"}
    pool.view = PoolView()
    pool.caches["d"] = Residents(KV_TOKENS)
    assert {talk: pool.place(talk.grow(700))[0] for talk in homes} == homes
    assert pool.place(Talk(30 * K))[0] == "d"


def test_a_conversation_is_found_by_its_prompt_under_another_name(pool):
    talk, renamed = pool.serve("c", Talk(60 * K)), Talk(K)
    renamed.ids = list(talk.ids)
    assert pool.place(renamed.grow(700))[0] == "c"


def test_a_conversation_that_was_pushed_out_has_no_home(pool):
    old = pool.serve("a", Talk(100 * K))
    for _ in range(4):
        pool.serve("a", Talk(100 * K))
    assert pool.place(old) in {("b", None), ("c", None)}


def test_a_replica_counts_what_is_shared_once_and_silent_conversations_not_at_all(pool):
    talks = [pool.serve("a", Talk(20 * K, opening=16 * K)) for _ in range(3)]
    pool.serve("a", talks[0].grow(K))
    holdings = pool.caches["a"].holdings(0)
    assert (holdings.resident_tokens, holdings.returning_tokens) == (29 * K, 21 * K)
    pool.now = ACTIVE_S
    assert pool.place(talks[1]) == ("a", None)
    assert pool.view.replicas["a"].fill == 0


def test_a_report_stays_small_and_shows_the_latest_conversations(pool):
    talks = [pool.serve("a", Talk(BLOCK_TOKENS)) for _ in range(2 * MOST_MARKS)]
    marks = unpack_marks(pool.caches["a"].holdings(EXPECTED_S / 2).marks)
    assert len(marks) <= MOST_MARKS and talks[-1].mark in marks


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


async def test_redis_carries_a_placement_to_another_ingress_before_any_report_does(pool, redis):
    talk, (first, second) = Talk(30 * K), (Homes(), Homes())
    first.use(redis.url)
    second.use(redis.url)
    pool.report()
    first.announce("glm", "b", talk.outline)
    deadline = time.monotonic() + 10
    while not (homes := pool.view.homes_of(talk.outline, time.monotonic())):
        assert time.monotonic() < deadline
        await second.recall("glm", pool.view, talk.outline)
    assert [home.name for home in homes] == ["b"]
    assert homes[0].new_tokens(talk.grow(700).outline, time.monotonic()) == 700
    assert 0 < redis.client.ttl(redis.client.randomkey()) <= EXPECTED_S


@pytest.mark.parametrize(("fault", "recovery"), [("stop", "start"), ("hang", "resume")])
async def test_a_redis_that_has_failed_is_left_alone_for_a_while(pool, redis, fault, recovery):
    homes, talk = Homes(), Talk(K)
    homes.use(redis.url)
    pool.report()
    getattr(redis, fault)()
    await homes.recall("glm", pool.view, talk.outline)
    getattr(redis, recovery)()
    await homes.recall("glm", pool.view, talk.outline)
    assert "cmdstat_get" not in redis.client.info("commandstats")
