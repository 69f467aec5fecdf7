"""Intervals that hold at every look at once, for values from 0 to 1.

To test that the mean is at most `m`, stake a fixed share of one's capital on each value, at odds
that are fair if it is `m`. By Ville's inequality, the chance that such a capital ever reaches
`1 / risk` is at most `risk`. An interval is the means against which nobody has got that rich.
The capital is spread over several shares, and does not depend on the order of the values.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

RISK = 0.05
LEVELS = 20

_SHARES = numpy.array([0.95, 0.75, *0.5 ** numpy.arange(1, 11)])[:, None]
# Most goes to the bold shares, which decide large differences early.
_WEIGHTS = 1 / numpy.arange(2, len(_SHARES) + 2)
_LOG_WEIGHTS = numpy.log(_WEIGHTS / _WEIGHTS.sum())
_HALVINGS = 24
_TINY = 1e-9


def on_levels(value: float) -> tuple[tuple[int, float], ...]:
    """Splits a value between two of `LEVELS + 1` steps, keeping its mean.

    As the logarithm is concave, that can only lower a capital, so intervals stay valid.
    """
    level, rest = divmod(value * LEVELS, 1)
    return ((int(level), 1 - rest), (int(level) + 1, rest)) if rest else ((int(level), 1.0),)


class Sample(NamedTuple):
    counts: NDArray[numpy.float64]
    values: NDArray[numpy.float64]

    @classmethod
    def of_levels(cls, counts: Mapping[int, float]) -> "Sample":
        return cls(numpy.array([*counts.values()], float), numpy.array([*counts]) / LEVELS)

    @classmethod
    def of_sum(cls, total: float, size: float) -> "Sample":
        """As if each value were 0 or 1, which is the least that a sum can prove."""
        total = max(0, min(total, size))
        return cls(numpy.array([max(0, size - total), total]), numpy.array([0.0, 1.0]))

    @property
    def size(self) -> float:
        return float(self.counts.sum())

    @property
    def mean(self) -> float:
        return float(self.counts @ self.values) / max(self.size, _TINY)

    def mirrored(self) -> "Sample":
        return Sample(self.counts, 1 - self.values)

    def evidence_above(self, mean: float) -> float:
        """The logarithm of the capital. It falls with `mean`, and is convex in it."""
        gains = numpy.log1p(_SHARES * (self.values / max(mean, _TINY) - 1)) @ self.counts
        return float(numpy.logaddexp.reduce(gains + _LOG_WEIGHTS))

    def exceeds(self, mean: float, risk: float = RISK) -> bool:
        return self.evidence_above(mean) >= -math.log(risk)

    def interval(self) -> tuple[float, float]:
        return self._least_mean(), 1 - self.mirrored()._least_mean()

    def beats(self, other: "Sample", risk: float = RISK) -> bool:
        """Whatever mean both might have, the bets above it here and below it there have won."""
        if self.mean <= other.mean or not other.size:
            return False
        below = other.mirrored()

        def evidence(mean: float) -> float:
            return self.evidence_above(mean) + below.evidence_above(1 - mean)

        enough, low, high = -math.log(risk), 0.0, 1.0
        pooled = (self.mean * self.size + other.mean * other.size) / (self.size + other.size)
        if evidence(pooled) < enough:
            return False
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            if (here := evidence(middle)) < enough:
                return False
            low, high = (middle, high) if evidence(middle + _TINY) < here else (low, middle)
        return True

    def _least_mean(self) -> float:
        low, high = 0.0, self.mean
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.exceeds(middle, RISK / 2) else (low, middle)
        return low


def ranks_around(share: float, size: int) -> tuple[int, int]:
    """Of the sorted values that enclose a percentile. 0 and `size + 1` stand for no bound."""

    def too_many(of_share: float) -> int:
        def is_too_many(count: int) -> bool:
            return Sample.of_sum(count, size).exceeds(of_share, RISK / 2)

        return bisect_left(range(size + 1), True, key=is_too_many)

    return size + 1 - too_many(1 - share), too_many(share)


def winner(scores: Mapping[str, Sample]) -> str | None:
    """The chance that this ever names an arm that is not the one best is at most `RISK`."""
    best = max(scores, key=lambda arm: scores[arm].mean, default="")
    others = [sample for arm, sample in scores.items() if arm != best]
    is_clear = others and all(scores[best].beats(one, RISK / len(scores)) for one in others)
    return best if is_clear else None
