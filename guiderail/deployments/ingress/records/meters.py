"""Records as Prometheus metrics, and as the totals of `status`."""

from collections.abc import Mapping
from functools import partial
from typing import get_args

from ray.serve.metrics import Histogram

from guiderail.deployments.ingress.record import FAULTS, Cut, Record
from guiderail.deployments.ingress.routing.handover import OUTCOMES as PREFILL_OUTCOMES
from guiderail.deployments.ingress.routing.replica_order import REASONS_TO_MOVE
from guiderail.deployments.metrics import counter

ArmTotals = Mapping[tuple[str, str], Mapping[str, float]]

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
_BY_ARM = {name: counter(name, description, *_ARM) for name, description in _OF_AN_ARM.items()}
_REQUESTS = counter("requests", "Ended requests that have an arm.", *_ARM, "constraint", "outcome")
_ERRORS = counter("error_replies", "Errors that were sent, whole or inside a stream.", "status")
_CUTS = counter("cut_streams", "Streams that an ingress ended early.", "cause")
_LEFT_OUT = counter("left_out", "Requests with something left out of the prompt.", "model", "kind")
_MOVES = counter("moves", "Turns that left their conversation's replica.", "model", "reason")
_PREFILLS = counter("prefills", "Turns with enough new tokens for a prefiller.", "model", "outcome")
LOST_RECORDS = counter("lost_records", "Records that Redis did not take in time.")


class Meters:
    def __init__(self) -> None:
        self.totals: dict[tuple[str, str], dict[str, float]] = {}
        self._first_token = Histogram(
            "guiderail_first_token_seconds",
            "Time from a request's arrival to its first token.",
            boundaries=_FIRST_TOKEN_BUCKETS_S,
            tag_keys=_ARM,
        )
        for status in _ERROR_STATUSES:
            _ERRORS.labels(status)
        for cause in get_args(Cut):
            _CUTS.labels(cause)

    def expect(self, route: str, model: str) -> None:
        for by_arm in _BY_ARM.values():
            by_arm.labels(route, model)
        for reason in REASONS_TO_MOVE:
            _MOVES.labels(model, reason)
        for outcome in PREFILL_OUTCOMES:
            _PREFILLS.labels(model, outcome)

    def count(self, record: Record) -> None:
        route, model, outcome = record.route, record.arm, record.outcome
        if outcome not in ("ok", "cancelled"):
            _ERRORS.labels(record.status).inc()
        if record.cut:
            _CUTS.labels(record.cut).inc()
        if route is None or model is None:
            return
        _REQUESTS.labels(route, model, record.constraint or "none", outcome).inc()
        add, tokens, seconds = partial(self.add, route, model), record.tokens, record.seconds
        add(requests=1, errors=outcome in (*FAULTS, "overloaded"), refusals=outcome == "refused")
        add(resumes=record.resumes, takeovers=record.takeovers, completion_tokens=tokens.completion)
        add(prompt_tokens=tokens.prompt, cached_tokens=tokens.cached)
        add(calls=record.calls, misfit_calls=record.misfit_calls)
        add(answers=record.answers, misfit_answers=record.misfit_answers)
        if record.own_arm:
            self.add(route, record.own_arm, fallbacks=1)
        for kind in record.left_out:
            _LEFT_OUT.labels(model, kind).inc()
        for prefill in record.prefills:
            _PREFILLS.labels(model, prefill).inc()
        for reason in record.moves:
            _MOVES.labels(model, reason).inc()
            add(**{f"moved_{reason}": 1})
        if (first_s := seconds.first_token) is not None:
            self._first_token.observe(first_s, tags={"route": route, "model": model})
            add(first_tokens=1, first_token_s=first_s, generation_seconds=seconds.generation)

    def add(self, route: str, model: str, **amounts: float) -> None:
        totals = self.totals.setdefault((route, model), {})
        for name, amount in amounts.items():
            totals[name] = totals.get(name, 0) + amount
            if amount > 0 and name in _BY_ARM:
                _BY_ARM[name].labels(route, model).inc(amount)
