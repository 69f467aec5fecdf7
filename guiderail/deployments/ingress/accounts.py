"""The one place where a request ends, and its record goes to all that is made of it."""

import asyncio
import contextvars
import logging
import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from guiderail.deployments.ingress.http.keys import count_tenants
from guiderail.deployments.ingress.record import Entry
from guiderail.deployments.ingress.records.guards import Guards
from guiderail.deployments.ingress.records.inquiries import Inquiries
from guiderail.deployments.ingress.records.ledger import BATCH_S, NO_KEY, Filing, Ledger
from guiderail.deployments.ingress.records.meters import LOST_RECORDS, ArmTotals, Meters
from guiderail.deployments.ingress.records.runs import note_run, rounded
from guiderail.deployments.ingress.routing.replica_order import REASONS_TO_MOVE
from guiderail.deployments.ingress.streams.run import EngineRun
from guiderail.deployments.ingress.verdict.conversations import add_request
from guiderail.deployments.settings import FrontSettings

if TYPE_CHECKING:
    from guiderail.deployments.ingress.records.spans import Spans

logger = logging.getLogger("ray.serve")

_to_json = msgspec.json.Encoder().encode


class Accounts:
    """The log and Redis hear of requests in batches."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Entry], None]] = []
        """Each gets every request once, with its record complete."""
        self.revisions: dict[str, str] = {}
        self._meters = Meters()
        self._ledger = Ledger(LOST_RECORDS.inc)
        self.guards = Guards(self._ledger, count_tenants)
        self.inquiries = Inquiries(self._ledger, self.guards, self._meters, self._flush)
        self._spans: Spans | None = None
        self._otlp_endpoint: str | None = None
        self._batch: list[Filing] = []

    async def configure(self, settings: FrontSettings) -> None:
        await self._trace_to(settings.tracing.otlp_endpoint)
        self._ledger.redis.use(settings.responses_redis_url_on_node())
        await self.guards.configure(settings)
        self.inquiries.settings = settings
        self.revisions |= {name: model.fingerprint() for name, model in settings.models.items()}
        own_routes = {name: {name: 1.0} for name in settings.models}
        for route, arms in (own_routes | settings.routes).items():
            for model in arms:
                self.expect(route, model)

    def expect(self, route: str, model: str) -> None:
        self._meters.expect(route, model)

    def totals(self) -> ArmTotals:
        return {arm: dict(amounts) for arm, amounts in self._meters.totals.items()}

    def closed(self, entry: Entry, run: EngineRun) -> None:
        if run.counts:
            note_run(entry, run)
        self.release(entry)

    def release(self, entry: Entry) -> None:
        entry.holds -= 1
        if entry.holds > 0:
            return
        record, edit = entry.record, None
        record.request_id, record.route = entry.request_id, entry.route
        record.seconds.total = rounded(time.monotonic() - entry.started_at)
        if record.arm:
            revision = self.revisions.get(record.arm)
            record.revision = record.revision or revision
            watches = self.guards.watches(record) if record.revision == revision else []
            edit = partial(add_request, record, self.revisions.get(record.own_arm or ""), watches)
        if not self._batch:
            # In a context of its own, or Serve would mark the batch as this request's.
            loop = asyncio.get_running_loop()
            loop.call_later(BATCH_S, self._flush, context=contextvars.Context())
        self._batch.append(Filing(entry.owner or NO_KEY, record, _to_json(record).decode(), edit))
        self._meters.count(record)
        if self._spans:
            self._spans.send(entry)
        for listener in self.listeners:
            listener(entry)

    async def close(self) -> None:
        """When the ingress stops, after its last request."""
        self.guards.close()
        self._flush()
        await asyncio.gather(self._ledger.close(), self._trace_to(None))

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch:
            logger.info("Ended requests:\n%s", "\n".join(filing.text for filing in batch))
            self._ledger.file(batch)

    async def _trace_to(self, endpoint: str | None) -> None:
        if endpoint != self._otlp_endpoint:
            old, self._otlp_endpoint = self._spans, endpoint
            self._spans = await asyncio.to_thread(_spans_to, endpoint) if endpoint else None
            if old:
                await asyncio.to_thread(old.close)


def _spans_to(endpoint: str) -> "Spans":
    from guiderail.deployments.ingress.records.spans import Spans

    return Spans(endpoint)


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
