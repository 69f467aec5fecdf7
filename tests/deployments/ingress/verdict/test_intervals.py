"""Seeded A/B tests, with a look after every conversation."""

import math
from collections import Counter

import numpy
import pytest

from guiderail.deployments.ingress.verdict.intervals import (
    Sample,
    on_levels,
    ranks_around,
    winner,
)

SCORES = {
    "thumbs": lambda random, mean, size: 1.0 * (random.random(size) < mean),
    "spread": lambda random, mean, size: random.beta(4 * mean, 4 * (1 - mean), size),
}


def looks(random, kind, means, conversations, weights=None):
    """The arms' samples after each conversation."""
    levels = {arm: Counter() for arm in means}
    samples = {arm: Sample.of_levels({}) for arm in means}
    scores = {arm: SCORES[kind](random, mean, conversations) for arm, mean in means.items()}
    for index, arm in enumerate(random.choice(list(means), conversations, p=weights)):
        levels[arm].update(dict(on_levels(scores[arm][index])))
        samples[arm] = Sample.of_levels(levels[arm])
        yield samples


def first_verdicts(judge, tests, *arguments):
    """For each test, the first winner and the conversations that it took."""
    for seed in range(tests):
        seen = enumerate(map(judge, looks(numpy.random.default_rng(seed), *arguments)), 1)
        yield next(((arm, count) for count, arm in seen if arm), (None, math.inf))


def by_z_test(samples):
    """What is valid for one look only."""
    a, b = samples.values()
    if min(a.size, b.size) < 20:
        return None
    error = math.sqrt(sum(one.mean * (1 - one.mean) / one.size for one in (a, b)))
    return "either" if abs(a.mean - b.mean) > 1.96 * error else None


def false_winners(judge, tests, *arguments):
    return sum(arm is not None for arm, _ in first_verdicts(judge, tests, *arguments)) / tests


def test_equal_arms_seldom_have_a_winner_where_a_z_test_often_finds_one():
    setting = 60, "thumbs", {"a": 0.5, "b": 0.5}, 300
    assert false_winners(winner, *setting) <= 0.05 < 0.15 <= false_winners(by_z_test, *setting)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        ("thumbs", {"a": 0.5, "b": 0.5}, 1000),
        ("thumbs", {"a": 0.9, "b": 0.9}, 1000, (0.9, 0.1)),
        ("spread", dict.fromkeys("abc", 0.3), 1000),
    ],
    ids=str,
)
def test_false_winners_in_long_tests(setting):
    print(share := false_winners(winner, 300, *setting))
    assert share <= 0.05


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("weights", [(0.5, 0.5), (0.9, 0.1)], ids=str)
def test_scores_far_apart_have_a_winner_within_300_conversations(kind, weights):
    found = list(first_verdicts(winner, 40, kind, {"old": 0.3, "new": 0.8}, 300, weights))
    counts = sorted(count for _, count in found)
    print(f"median {counts[20]}, in time {sum(count <= 300 for count in counts)} of 40")
    assert {arm for arm, _ in found} <= {"new", None}
    assert counts[-1 if weights[0] == 0.5 else -4] <= 300


def test_a_winner_must_beat_every_arm():
    good, bad, unscored = Sample.of_sum(80, 100), Sample.of_sum(30, 100), Sample.of_levels({})
    assert winner({"a": bad, "b": good, "c": bad}) == "b"
    for third in (good, unscored):
        assert winner({"a": bad, "b": good, "c": third}) is None
    assert winner({"a": good}) is winner({}) is None


def test_a_lead_between_the_samples_means_is_not_enough():
    """The mean that both could share need not be the pooled one."""
    for few in range(1, 40):
        a, b = Sample.of_sum(few, few), Sample.of_sum(0.6 * 200, 200)
        means = numpy.linspace(0.001, 0.999, 200)
        least = min(a.evidence_above(m) + b.mirrored().evidence_above(1 - m) for m in means)
        assert a.beats(b) == (least >= math.log(20))


def test_an_interval_holds_its_mean_at_every_look():
    def ever_misses(seed):
        every = looks(numpy.random.default_rng(seed), "thumbs", {"a": 0.1}, 200)
        return any(
            s["a"].exceeds(0.1, 0.025) or s["a"].mirrored().exceeds(0.9, 0.025) for s in every
        )

    assert sum(map(ever_misses, range(40))) <= 2
    low, high = Sample.of_sum(100, 1000).interval()
    assert 0.06 < low < 0.1 < high < 0.15
    assert Sample.of_sum(100, 1000).exceeds(low, 0.025)


def test_steady_scores_give_a_narrower_interval_than_thumbs():
    low, high = Sample.of_levels({level: 200 * n for level, n in on_levels(0.73)}).interval()
    assert 0.7 < low < 0.73 < high < 0.76
    assert Sample.of_sum(146, 200).interval()[0] < 0.65


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_ranks_enclose_a_percentile_at_every_look(share):
    below = (numpy.random.default_rng(0).random((400, 600)) < share).cumsum(axis=1)
    sizes = numpy.arange(1, 601, 7)
    low, high = numpy.array([ranks_around(share, size) for size in sizes]).T
    counts = below[:, sizes - 1]
    assert ((counts < low) | (counts >= high)).any(axis=1).mean() <= 0.05
    assert (low[0], high[0]) == (0, 2) or share == 0.99
    assert high[-1] - low[-1] < 100
