"""`guiderail compare`: a route's arms side by side, as a table or as a page with plots."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2

from guiderail.cluster.client.status import guard_state, plain_console, table_of
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.manifests.serve_config import Json

_COUNTS = {
    "weight": "Weight",
    "conversations": "Conversations",
    "requests": "Requests",
    "errors": "Errors",
    "refusals": "Refusals",
    "misfits": "Misfits",
    "prompt_tokens": "Prompt tokens",
    "completion_tokens": "Completion tokens",
}
_RATES = {
    "error_rate": "Error rate",
    "refusal_rate": "Refusal rate",
    "misfit_rate": "Misfit rate",
    "cached_share": "Cached share",
}
_PERCENTILES = {
    "first_token_s": "First token, s",
    "tokens_per_s": "Tokens a second",
    "conversation_tokens": "Tokens a conversation",
}
_APART = {
    "pinned": "Apart: requests pinned to it",
    "fallback": "Apart: taken for another arm",
    "fell_back": "Apart: lost to another arm",
}


class Figure(NamedTuple):
    title: str
    by_arm: dict[str, Json | None]
    """Each has `value`, `low` and `high`. With too few conversations, a bound is None."""
    is_percent: bool = False

    @property
    def top(self) -> float:
        """Of its plot."""
        ends = [one["high"] or one["value"] for one in self.by_arm.values() if one]
        return max(ends, default=0) or 1

    def number(self, value: float | None) -> str:
        if value is None:
            return "?"
        if self.is_percent:
            return f"{value:.1%}"
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def cell(self, arm: str) -> str:
        if (one := self.by_arm[arm]) is None:
            return "-"
        value, low, high = (self.number(one[key]) for key in ("value", "low", "high"))
        return f"{value} ({low} to {high})"


def print_comparison(report: Json) -> None:
    table = table_of([report["route"], *report["arms"]], _rows(report))
    plain_console().print(table, "", *_conclusions(report), sep="\n")


def write_page(report: Json, path: Path) -> None:
    try:
        path.write_text(comparison_page(report), "utf-8")
    except OSError as error:
        raise ClusterError(f"Cannot write {path}: {error.strerror}") from None


def comparison_page(report: Json) -> str:
    """It has no script and fetches nothing."""
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    figures = [figure for figure in _figures(report["arms"]) if any(figure.by_arm.values())]
    return pages.get_template("compare.html").render(
        report=report, conclusions=_conclusions(report), figures=figures, rows=_rows(report)
    )


def _conclusions(report: Json) -> list[str]:
    if report["winner"]:
        verdict = f"Winner: {report['winner']} has the best score."
    elif any(arm["score"] for arm in report["arms"].values()):
        verdict = "No winner yet: the scores so far do not single out an arm."
    else:
        verdict = "No winner: no conversation has a score. Give them with POST /v1/feedback."
    guards = [guard_state(report["route"], report["guard"])] if report["guard"] else []
    method = f"Intervals hold with {report['confidence']:.0%} confidence, however often you look."
    return [verdict, *guards, f"Each conversation counts once. {method}"]


def _rows(report: Json) -> Iterator[list[str]]:
    arms = report["arms"]
    yield ["Revision", *(arm["revision"] for arm in arms.values())]
    for key, title in _COUNTS.items():
        yield [title, *(f"{arm[key]:,.15g}" for arm in arms.values())]
    scored = (arm["score"]["conversations"] if arm["score"] else 0 for arm in arms.values())
    yield ["Scored conversations", *(f"{count:,}" for count in scored)]
    for figure in _figures(arms):
        yield [figure.title, *map(figure.cell, arms)]
    for key, title in _APART.items():
        yield [title, *(f"{arm[key]['requests']:,}" for arm in arms.values())]


def _figures(arms: Json) -> Iterator[Figure]:
    def means(key: str) -> dict[str, Json | None]:
        found = {name: arm[key] for name, arm in arms.items()}
        return {name: one and one | {"value": one["mean"]} for name, one in found.items()}

    yield Figure("Score", means("score"))
    for key, title in _RATES.items():
        yield Figure(title, means(key), is_percent=True)
    for key, title in _PERCENTILES.items():
        given = next(filter(None, (arm[key] for arm in arms.values())), ["p50"])
        for percentile in (name for name in given if name.startswith("p")):
            by_arm = {name: arm[key] and arm[key][percentile] for name, arm in arms.items()}
            yield Figure(f"{title}, {percentile}", by_arm)
