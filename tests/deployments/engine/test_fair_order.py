"""The policy of a full engine, stepped without one. A step writes a token for each running turn."""

import itertools
import random
from collections import Counter

import pytest

from guiderail.deployments.claims import Claim, has_place
from guiderail.deployments.engine.core.fair_order import (
    BATCH_PATIENCE_S,
    SLICE_TOKENS,
    Contender,
    FairOrder,
    next_to_run,
    to_pause,
)

STEP_S = 0.05
A, B, BATCH = Claim("a"), Claim("b"), Claim("c", 100, is_batch=True)


class Engine:
    def __init__(self, places, kv_tokens=1_000_000):
        self.places, self.kv_tokens = places, kv_tokens
        self.fair, self.left, self.serials = FairOrder(kv_tokens // places), {}, itertools.count()
        self.steps = self.pauses = 0
        self.written = Counter()

    def add(self, claim, count=1, *, length=10**6, prompt=10, priority=0):
        for _ in range(count):
            turn = Contender(claim, (priority, next(self.serials)), prompt)
            self.left[turn] = length
            self.fair.add(turn)
        return turn

    @property
    def running(self):
        return [turn for turn in self.left if turn.is_running]

    def fits(self, turn):
        tokens = sum(one.tokens for one in (turn, *self.running))
        return len(self.running) < self.places and tokens <= self.kv_tokens

    def run(self, steps):
        for _ in range(steps):
            self.steps += 1
            line, paused = self.fair.line(now := self.steps * STEP_S), None
            waiting = next_to_run(line)
            if waiting and not self.fits(waiting.turn) and (paused := to_pause(line, waiting)):
                paused.is_running, paused.written = False, 0
                self.pauses += 1
            for turn in (place.turn for place in line if place.is_waiting):
                if not self.fits(turn):
                    break
                turn.is_running = True
            for turn in self.running:
                turn.written += 1
                self.written[turn.claim] += 1
                self.left[turn] -= 1
                if not self.left[turn]:
                    del self.left[turn]
                    self.fair.remove(turn, now)


@pytest.mark.parametrize("seed", range(12))
def test_places_go_by_weight_none_is_idle_and_then_nothing_more_is_paused(seed):
    draw = random.Random(seed)
    engine, claims = Engine(32), [Claim(name, draw.choice([1, 2, 3, 5])) for name in "abc"]
    for claim in claims:
        engine.add(claim, 32)
        engine.run(draw.randint(1, 30))
        assert len(engine.running) == 32
    engine.run(40)
    pauses, held = engine.pauses, Counter(turn.claim for turn in engine.running)
    for claim in claims:
        due = 32 * claim.share / sum(one.share for one in claims)
        assert abs(held[claim] - due) <= 1 + due / 10
    engine.run(100)
    assert engine.pauses == pauses


def test_a_newcomer_runs_at_once_in_place_of_the_latest_turn_of_the_claim_furthest_over():
    engine = Engine(5)
    engine.add(Claim("heavy", 1000), 3)
    latest = engine.add(A, 2)
    engine.run(1)
    short = engine.add(B, length=3)
    engine.run(1)
    assert (short.is_running, latest.is_running, engine.pauses) == (True, False, 1)
    engine.run(3)
    assert latest.is_running


def test_a_requests_priority_counts_only_among_its_own_tenants_turns():
    engine = Engine(2)
    late, early = engine.add(A, priority=9), engine.add(A, priority=5)
    engine.add(B, 4)
    engine.run(5)
    assert (early.is_running, late.is_running) == (True, False)


def test_more_claims_than_places_take_turns_by_weight():
    engine, heavy = Engine(1), Claim("heavy", 3)
    engine.add(A)
    engine.add(heavy)
    engine.run(40 * SLICE_TOKENS)
    assert engine.written[heavy] == 3 * engine.written[A] > 0
    assert engine.pauses <= 20


def test_batch_work_fills_what_is_spare_and_gives_way_at_once():
    engine = Engine(4)
    engine.add(BATCH, 6)
    engine.run(1)
    assert len(engine.running) == 4
    engine.add(A, 4, length=20)
    engine.run(4)
    assert {turn.claim for turn in engine.running} == {A}
    engine.run(21)
    assert [turn.claim for turn in engine.running] == [BATCH] * 4


@pytest.mark.parametrize(("places", "length"), [(1, 10**6), (4, 10**6), (4, 1), (4, 10)])
def test_batch_work_does_not_starve_and_takes_little(places, length):
    engine, rounds = Engine(places), 4
    engine.add(A, 8)
    engine.add(BATCH, 8, length=length)
    engine.run(round((rounds + 0.5) * BATCH_PATIENCE_S / STEP_S))
    assert engine.written[BATCH] == rounds * min(length, SLICE_TOKENS)


def test_where_the_cache_is_what_runs_out_it_is_the_cache_that_is_shared():
    engine = Engine(64, kv_tokens=64_000)
    engine.add(A, 20, prompt=16_000)
    engine.run(1)
    engine.add(B, 20, prompt=4000)
    engine.run(50)
    assert Counter(turn.claim for turn in engine.running) == {A: 2, B: 8}


@pytest.mark.parametrize("seed", range(8))
def test_beside_floods_that_never_end_every_turn_ends(seed):
    draw = random.Random(seed)
    engine = Engine(draw.randint(1, 6), kv_tokens=6000)
    claims = [Claim(name, draw.choice([0.1, 1, 50]), draw.random() < 0.3) for name in "abcde"]

    def add(claim):
        return engine.add(claim, length=draw.randint(1, 100), prompt=draw.choice([10, 500, 5000]))

    first = {add(claim) for claim in claims}
    while first & engine.left.keys():
        assert engine.steps < 20_000
        for claim in claims:
            if sum(turn.claim == claim for turn in engine.left) < 3:
                add(claim)
        engine.run(5)


def test_a_full_replica_admits_a_claim_up_to_its_share():
    def admitted(claim, held):
        held = Counter(held)
        while has_place(claim, held, 12):
            held[claim] += 1
        return held[claim]

    assert admitted(A, {}) == admitted(BATCH, {}) == admitted(A, {BATCH: 12}) == 12
    assert admitted(A, {B: 2}) == admitted(BATCH, {B: 2}) == 10
    assert (admitted(A, {B: 12}), admitted(Claim("a", 3), {B: 12})) == (6, 9)
    assert admitted(BATCH, {B: 12}) == admitted(Claim("a", 0.001), {B: 12}) == 1
