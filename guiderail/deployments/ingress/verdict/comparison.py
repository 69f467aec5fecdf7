"""The report of `guiderail compare`, from the tallies of a route's arms."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from guiderail.deployments.ingress.verdict.conversations import (
    BINS_AN_OCTAVE,
    ROUNDING,
    SUMS,
    Place,
)
from guiderail.deployments.ingress.verdict.intervals import RISK, Sample, ranks_around, winner

Tally = Mapping[str, float]
Json = dict[str, Any]

_APART = ("pinned", "fallback", "fell_back")
_MEANS = ("score", "error_rate", "refusal_rate", "misfit_rate", "cached_share")
_PERCENTILES = {
    "first_token_s": (50, 90, 99),
    "tokens_per_s": (10, 50, 90),
    "conversation_tokens": (50, 90),
}


def places(route: str, revisions: Mapping[str, str]) -> list[Place]:
    placings = "weighted", *_APART
    return [Place(route, *arm, placing) for arm in revisions.items() for placing in placings]


def comparison(route: str, weights: Mapping[str, float], tallies: Mapping[Place, Tally]) -> Json:
    arms, scores = {}, {}
    for place, tally in tallies.items():
        if place.placing == "weighted":
            weight, spreads = weights[place.arm], _spreads(tally)
            apart = {name: _apart(tallies[place._replace(placing=name)]) for name in _APART}
            arms[place.arm] = (
                {"weight": weight, "revision": place.revision, "since": tally.get("since")}
                | _sums(tally)
                | {name: _mean(spreads[name]) for name in _MEANS}
                | {name: _percentiles(spreads[name], at) for name, at in _PERCENTILES.items()}
                | apart
            )
            if weight or spreads["score"]:
                scores[place.arm] = Sample.of_levels(spreads["score"])
    return {"route": route, "confidence": 1 - RISK, "arms": arms, "winner": winner(scores)}


def _spreads(tally: Tally) -> dict[str, dict[int, float]]:
    """For each figure, the conversations at each of its levels or bins."""
    spreads: dict[str, dict[int, float]] = defaultdict(dict)
    for field, count in tally.items():
        name, _, step = field.partition(" ")
        if step and count > ROUNDING:
            spreads[name][int(step)] = count
    return spreads


def _sums(tally: Tally) -> dict[str, int]:
    return {name: max(0, round(tally.get(name, 0))) for name in ("conversations", *SUMS)}


def _apart(tally: Tally) -> Json:
    return _sums(tally) | {"score": _mean(_spreads(tally)["score"])}


def _mean(levels: Mapping[int, float]) -> Json | None:
    if not levels:
        return None
    sample = Sample.of_levels(levels)
    low, high = (round(end, 6) for end in sample.interval())
    mean = round(sample.mean, 6)
    return {"mean": mean, "low": low, "high": high, "conversations": round(sample.size)}


def _percentiles(bins: Mapping[int, float], percents: tuple[int, ...]) -> Json | None:
    if not bins:
        return None
    steps = sorted(bins)
    ranks = list(accumulate(round(bins[step]) for step in steps))

    def value(rank: int, edge: float = 0) -> float | None:
        if not 1 <= rank <= ranks[-1]:
            return None
        return float(f"{2 ** ((steps[bisect_left(ranks, rank)] + edge) / BINS_AN_OCTAVE):.4g}")

    found: Json = {"conversations": ranks[-1]}
    for percent in percents:
        low, high = ranks_around(percent / 100, ranks[-1])
        middle = value(math.ceil(ranks[-1] * percent / 100))
        found[f"p{percent}"] = {"value": middle, "low": value(low, -0.5), "high": value(high, 0.5)}
    return found
