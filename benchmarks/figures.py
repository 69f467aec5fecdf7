"""Measured values, and the table that shows them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Row:
    """Ours against a reference. The two lists pair up by round."""

    work: str
    unit: str
    ours: Sequence[float]
    reference: Sequence[float]
    reference_name: str = "vllm serve"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return median(self.ours) / median(self.reference)

    @property
    def round_ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.ours, self.reference, strict=True) if b > 0]

    @property
    def verdict(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:.3g}: {'met' if self.ratio >= self.at_least else 'missed'}"
        if self.at_most is not None:
            return f"≤ {self.at_most:g}: {'met' if self.ratio <= self.at_most else 'missed'}"
        return ""

    def markdown(self) -> str:
        spread = f"{min(self.round_ratios):.2f} to {max(self.round_ratios):.2f}"
        cells = (
            f"{self.work} ({self.unit})",
            number(median(self.ours)),
            f"{number(median(self.reference))}, {self.reference_name}",
            f"{self.ratio:.2f}" + (f" ({spread})" if len(self.ours) > 1 else ""),
            self.verdict,
        )
        return f"| {' | '.join(cells)} |"


HEADER = "| Work | Guiderail | Against | Ratio (spread) | Target |\n|---|---|---|---|---|"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def alternate(rounds: int, *sides: Callable[[], float]) -> list[list[float]]:
    """Each side's values. The order flips every round, so that drift favours none."""
    values: list[list[float]] = [[] for _ in sides]
    for index in range(rounds):
        for side in range(len(sides))[:: -1 if index % 2 else 1]:
            values[side].append(sides[side]())
    return values
