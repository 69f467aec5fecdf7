"""What becomes of each request: a log line, Prometheus metrics, and the totals of `status`."""

import logging
import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray.serve.metrics import Counter, Histogram

from guiderail.deployments.ingress.routing.handover import OUTCOMES as PREFILL_OUTCOMES
from guiderail.deployments.ingress.routing.replica_order import REASONS_TO_MOVE
from guiderail.deployments.ingress.streams.run import EngineRun
from guiderail.deployments.metrics import start_at_zero
from guiderail.errors import RequestError

logger = logging.getLogger("ray.serve")

ArmTotals = Mapping[tuple[str, str], Mapping[str, float]]

_ARM = ("route", "model")
_FIRST_TOKEN_BUCKETS_S = [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600]
_COUNTERS = {
    "fallbacks": "Requests that went to another arm because this one was down.",
    "resumes": "Times that a turn went on after it lost its replica.",
    "prompt_tokens": "Prompt tokens.",
    "cached_tokens": "Prompt tokens that a prefix cache held.",
    "completion_tokens": "Generated tokens.",
    "generation_seconds": "Time from each choice's first token to its last.",
    "calls": "Finished tool calls.",
    "misfit_calls": "Finished tool calls that do not fit their schema.",
    "answers": "Finished JSON answers.",
    "misfit_answers": "Finished JSON answers that do not fit their schema.",
}
_OUTCOMES = {429: "overloaded", 503: "unavailable", 500: "error"}


@dataclass
class Entry:
    """One request. For a model that was asked for by name or alias, `route` is its name."""

    request_id: str
    route: str
    started_at: float = field(default_factory=time.monotonic)


class Accounts:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        self._counters = {
            name: Counter(f"guiderail_{name}", description, tag_keys=_ARM)
            for name, description in _COUNTERS.items()
        }
        self._requests = Counter(
            "guiderail_requests", "Ended requests.", tag_keys=(*_ARM, "constraint", "outcome")
        )
        self._left_out = Counter(
            "guiderail_left_out",
            "Requests of which something of this kind was left out, or replaced by a note.",
            tag_keys=("model", "kind"),
        )
        self._moves = Counter(
            "guiderail_moves",
            "Turns that left the replica which held their conversation.",
            tag_keys=("model", "reason"),
        )
        self._prefills = Counter(
            "guiderail_prefills",
            "Turns with enough new tokens for a prefiller.",
            tag_keys=("model", "outcome"),
        )
        self._first_token = Histogram(
            "guiderail_first_token_seconds",
            "Time from a decoded request to its first token.",
            boundaries=_FIRST_TOKEN_BUCKETS_S,
            tag_keys=_ARM,
        )

    def expect(self, route: str, model: str) -> None:
        for counter in self._counters.values():
            start_at_zero(counter, route=route, model=model)
        for reason in REASONS_TO_MOVE:
            start_at_zero(self._moves, model=model, reason=reason)
        for outcome in PREFILL_OUTCOMES:
            start_at_zero(self._prefills, model=model, outcome=outcome)

    def totals(self) -> ArmTotals:
        return dict(self._totals)

    def closed(self, entry: Entry, run: EngineRun) -> None:
        if not run.counts:
            return
        arm = {"route": entry.route, "model": run.model}
        if run.course.accepted:
            self._count_output(arm, entry, run)
        for turn in run.turns:
            for prefill in turn.state.handover.outcomes:
                self._prefills.inc(tags={"model": run.model, "outcome": prefill})
        finished = run.course.accepted and all(turn.choice.finished for turn in run.turns)
        outcome = _outcome(run.failure) if run.failure else "ok" if finished else "cancelled"
        self._add(arm, {"requests": 1, "errors": outcome in _OUTCOMES.values()})
        assignments = run.turns[0].assignments
        constraint = assignments[0].request.prepared.constraint if assignments else None
        kind = constraint.type.value if constraint else "none"
        self._requests.inc(tags=arm | {"constraint": kind, "outcome": outcome})
        logger.info(
            "Request %s: %s by %s in %.3f s",
            *(entry.request_id, outcome, run.model, time.monotonic() - entry.started_at),
        )

    def _count_output(self, arm: dict[str, str], entry: Entry, run: EngineRun) -> None:
        if run.model != run.course.own_arm:
            self._add(arm | {"model": run.course.own_arm}, {"fallbacks": 1})
        for kind in {item.partition(":")[0] for item in run.left_out}:
            self._left_out.inc(tags={"model": run.model, "kind": kind})
        # Choices beyond the first spread out on purpose.
        for reason in run.turns[0].moves:
            self._moves.inc(tags={"model": run.model, "reason": reason})
            self._add(arm, {f"moved_{reason}": 1})
        usage = run.usage
        fits = [turn.choice.fit for turn in run.turns]
        misfits = [misfit.call_index is None for fit in fits for misfit in fit.misfits]
        amounts: dict[str, float] = {
            "resumes": sum(len(turn.state.losses) for turn in run.turns),
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "calls": sum(fit.calls for fit in fits),
            "misfit_calls": misfits.count(False),
            "answers": sum(fit.answers for fit in fits),
            "misfit_answers": misfits.count(True),
        }
        if run.first_token_at is not None:
            wait = run.first_token_at - entry.started_at
            self._first_token.observe(wait, tags=arm)
            seconds = (run.last_token_at - run.first_token_at) * len(run.turns)
            amounts |= {"first_tokens": 1, "first_token_s": wait, "generation_seconds": seconds}
        self._add(arm, amounts)

    def _add(self, arm: dict[str, str], amounts: Mapping[str, float]) -> None:
        totals = self._totals[arm["route"], arm["model"]]
        for name, amount in amounts.items():
            if amount > 0:
                totals[name] = totals.get(name, 0) + amount
                if name in self._counters:
                    self._counters[name].inc(amount, tags=arm)


def arm_report(
    routes: Mapping[str, Mapping[str, float]], replica_totals: Iterable[ArmTotals]
) -> list[dict[str, Any]]:
    """A row for each arm, summed over the ingress replicas that are running now."""
    summed: dict[tuple[str, str], Any] = defaultdict(Tally)
    for totals in replica_totals:
        for arm, amounts in totals.items():
            summed[arm].update(amounts)
    return [
        {"route": route, "model": model, "weight": weight} | _figures(summed[route, model])
        for route, weights in routes.items()
        for model, weight in weights.items()
    ]


def moves_report(model: str, replica_totals: Iterable[ArmTotals]) -> dict[str, int]:
    """How often a model's conversations have moved, by reason."""
    own = [one for totals in replica_totals for (_, arm), one in totals.items() if arm == model]
    return {why: int(sum(one.get(f"moved_{why}", 0) for one in own)) for why in REASONS_TO_MOVE}


def _figures(total: Mapping[str, float]) -> dict[str, Any]:
    def ratio(amount: float, per: str) -> float | None:
        return amount / total[per] if total[per] else None

    return {name: total[name] for name in ("requests", "errors", "fallbacks", "calls")} | {
        "first_token_s": ratio(total["first_token_s"], "first_tokens"),
        "tokens_per_s": ratio(total["completion_tokens"], "generation_seconds"),
        "fitting_share": ratio(total["calls"] - total["misfit_calls"], "calls"),
    }


def _outcome(error: BaseException) -> str:
    return _OUTCOMES.get(error.status, "refused") if isinstance(error, RequestError) else "error"
