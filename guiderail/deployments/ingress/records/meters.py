"""Records as Prometheus metrics, and as the totals of `status`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import get_args

from ray.serve.metrics import Counter, Histogram

from guiderail.deployments.ingress.record import FAULTS, Cut, Record
from guiderail.deployments.ingress.routing.handover import OUTCOMES as PREFILL_OUTCOMES
from guiderail.deployments.ingress.routing.replica_order import REASONS_TO_MOVE
from guiderail.deployments.metrics import start_at_zero

ArmTotals = Mapping[tuple[str, str], Mapping[str, float]]
_Totals = dict[tuple[str, str], dict[str, float]]

_ARM = ("route", "model")
_FIRST_TOKEN_BUCKETS_S = [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600]
_ERROR_STATUSES = (400, 401, 404, 408, 413, 429, 500, 503)
_OF_AN_ARM = {
    "fallbacks": "Requests that went to another arm because this one was down.",
    "resumes": "Times that a turn went on after it lost its replica.",
    "takeovers": "Times that another ingress went on with a background response.",
    "prompt_tokens": "Prompt tokens.",
    "cached_tokens": "Prompt tokens that a prefix cache held.",
    "completion_tokens": "Generated tokens.",
    "generation_seconds": "Time from each choice's first token to its last.",
    "calls": "Finished tool calls.",
    "misfit_calls": "Finished tool calls that do not fit their schema.",
    "answers": "Finished JSON answers.",
    "misfit_answers": "Finished JSON answers that do not fit their schema.",
    "scores": "Scores that callers gave.",
    "score_points": "The sum of the scores that callers gave.",
}
_COUNTERS = {name: (description, _ARM) for name, description in _OF_AN_ARM.items()} | {
    "requests": ("Ended requests that have an arm.", (*_ARM, "constraint", "outcome")),
    "error_replies": ("Errors that were sent, whole or inside a stream.", ("status",)),
    "cut_streams": ("Streams that an ingress ended early.", ("cause",)),
    "left_out": (
        "Requests of which something of this kind was left out, or replaced by a note.",
        ("model", "kind"),
    ),
    "moves": ("Turns that left the replica which held their conversation.", ("model", "reason")),
    "prefills": ("Turns with enough new tokens for a prefiller.", ("model", "outcome")),
    "lost_records": ("Records that Redis did not take in time.", ()),
}


class Meters:
    """A call to one of Ray's counters costs more than a record, so they are raised in batches."""

    def __init__(self) -> None:
        self._totals: _Totals = defaultdict(lambda: defaultdict(int))
        self._new_totals: _Totals = defaultdict(lambda: defaultdict(int))
        self._new_counts: dict[tuple[str, ...], float] = defaultdict(int)
        self._counters = {
            name: Counter(f"guiderail_{name}", description, tag_keys=tags)
            for name, (description, tags) in _COUNTERS.items()
        }
        self._first_token = Histogram(
            "guiderail_first_token_seconds",
            "Time from a request's arrival to its first token.",
            boundaries=_FIRST_TOKEN_BUCKETS_S,
            tag_keys=_ARM,
        )
        start_at_zero(self._counters["lost_records"])
        for status in _ERROR_STATUSES:
            start_at_zero(self._counters["error_replies"], status=str(status))
        for cause in get_args(Cut):
            start_at_zero(self._counters["cut_streams"], cause=cause)

    def expect(self, route: str, model: str) -> None:
        for name in _OF_AN_ARM:
            start_at_zero(self._counters[name], route=route, model=model)
        for reason in REASONS_TO_MOVE:
            start_at_zero(self._counters["moves"], model=model, reason=reason)
        for outcome in PREFILL_OUTCOMES:
            start_at_zero(self._counters["prefills"], model=model, outcome=outcome)

    def totals(self) -> ArmTotals:
        self.publish()
        return {arm: dict(amounts) for arm, amounts in self._totals.items()}

    def count(self, record: Record) -> None:
        route, model, outcome, counts = record.route, record.arm, record.outcome, self._new_counts
        if outcome not in ("ok", "cancelled"):
            counts["error_replies", str(record.status)] += 1
        if record.cut:
            counts["cut_streams", record.cut] += 1
        if route is None or model is None:
            return
        counts["requests", route, model, record.constraint or "none", outcome] += 1
        totals, tokens, seconds = self._new_totals[route, model], record.tokens, record.seconds
        totals["requests"] += 1
        totals["errors"] += outcome in FAULTS or outcome == "overloaded"
        totals["refusals"] += outcome == "refused"
        totals["resumes"] += record.resumes
        totals["takeovers"] += record.takeovers
        totals["prompt_tokens"] += tokens.prompt
        totals["cached_tokens"] += tokens.cached
        totals["completion_tokens"] += tokens.completion
        totals["calls"] += record.calls
        totals["misfit_calls"] += record.misfit_calls
        totals["answers"] += record.answers
        totals["misfit_answers"] += record.misfit_answers
        if record.own_arm:
            self._new_totals[route, record.own_arm]["fallbacks"] += 1
        for kind in record.left_out:
            counts["left_out", model, kind] += 1
        for prefill in record.prefills:
            counts["prefills", model, prefill] += 1
        for reason in record.moves:
            counts["moves", model, reason] += 1
            totals[f"moved_{reason}"] += 1
        if seconds.first_token is not None:
            self._first_token.observe(seconds.first_token, tags={"route": route, "model": model})
            totals["first_tokens"] += 1
            totals["first_token_s"] += seconds.first_token
            totals["generation_seconds"] += seconds.generation

    def count_score(self, route: str, model: str, score: float) -> None:
        self._new_totals[route, model]["scores"] += 1
        self._new_totals[route, model]["score_points"] += score

    def count_lost(self, records: int) -> None:
        self._new_counts["lost_records",] += records

    def publish(self) -> None:
        counts = self._new_counts
        for arm, amounts in self._new_totals.items():
            for name, amount in amounts.items():
                self._totals[arm][name] += amount
                if name in _OF_AN_ARM:
                    counts[name, *arm] += amount
        for (name, *values), amount in counts.items():
            if amount > 0:
                tags = dict(zip(_COUNTERS[name][1], values, strict=True))
                self._counters[name].inc(amount, tags=tags)
        self._new_totals.clear()
        counts.clear()
