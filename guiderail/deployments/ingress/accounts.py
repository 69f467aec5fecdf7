"""The one place where a request ends, and its record goes to all that is made of it."""

import asyncio
import contextvars
import logging
import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from guiderail.deployments.ingress.record import Entry
from guiderail.deployments.ingress.records.meters import ArmTotals, Meters
from guiderail.deployments.ingress.records.runs import note_run, rounded
from guiderail.deployments.ingress.routing.replica_order import REASONS_TO_MOVE
from guiderail.deployments.ingress.streams.run import EngineRun
from guiderail.deployments.settings import FrontSettings

logger = logging.getLogger("ray.serve")

BATCH_S = 0.5

_to_json = msgspec.json.Encoder().encode


class Accounts:
    def __init__(self) -> None:
        self.listeners: list[Callable[[Entry], None]] = []
        """Each gets every request once, with its record complete."""
        self._meters = Meters()
        self._revisions: dict[str, str] = {}
        self._lines: list[bytes] = []

    def configure(self, settings: FrontSettings) -> None:
        self._revisions |= {name: model.fingerprint() for name, model in settings.models.items()}
        own_routes = {name: {name: 1.0} for name in settings.models}
        for route, arms in (own_routes | settings.routes).items():
            for model in arms:
                self.expect(route, model)

    def expect(self, route: str, model: str) -> None:
        self._meters.expect(route, model)

    def totals(self) -> ArmTotals:
        return self._meters.totals()

    def closed(self, entry: Entry, run: EngineRun) -> None:
        if run.counts:
            note_run(entry, run)
            self.release(entry)

    def release(self, entry: Entry) -> None:
        entry.holds -= 1
        if entry.holds > 0:
            return
        record = entry.record
        record.request_id, record.route = entry.request_id, entry.route
        record.revision = self._revisions.get(record.arm or "")
        record.seconds.total = rounded(time.monotonic() - entry.started_at)
        if not self._lines:
            # In a context of its own, or Serve would mark the batch as this request's.
            loop = asyncio.get_running_loop()
            loop.call_later(BATCH_S, self.flush, context=contextvars.Context())
        self._lines.append(_to_json(record))
        self._meters.count(record)
        for listener in self.listeners:
            listener(entry)

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        if lines:
            logger.info("Ended requests:\n%s", b"\n".join(lines).decode())
        self._meters.publish()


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

    counts = "requests", "errors", "refusals", "fallbacks", "calls"
    return {name: total[name] for name in counts} | {
        "first_token_s": ratio(total["first_token_s"], "first_tokens"),
        "tokens_per_s": ratio(total["completion_tokens"], "generation_seconds"),
        "fitting_share": ratio(total["calls"] - total["misfit_calls"], "calls"),
    }
