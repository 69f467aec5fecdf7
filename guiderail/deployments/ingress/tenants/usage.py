"""What a request adds to its tenant's usage, as the ledger and the metrics have it."""

from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from typing import Any

from ray.serve.metrics import Counter, Gauge

from guiderail.deployments.ingress.record import Record
from guiderail.deployments.ingress.tenants.ledger import Totals
from guiderail.deployments.metrics import start_at_zero
from guiderail.deployments.settings import NO_TENANT, ServingSettings
from guiderail.errors import OVER_QUOTA

_TOKENS = ("prompt", "cached", "completion", "reasoning")
_OUTCOMES = {"requests": "served", "over_quota": "over_quota", "overloaded": "overloaded"}
FIGURES = ("requests", *(f"{kind}_tokens" for kind in _TOKENS), "over_quota", "overloaded")
UNLISTED = "(unlisted)"
"""The one label of all tenants that only the keys file names, so the config bounds the labels."""


def amounts_of(record: Record) -> dict[str, int]:
    """A request has tokens once it is accepted, however it ends."""
    if record.tokens.prompt:
        tokens = {f"{kind}_tokens": getattr(record.tokens, kind) for kind in _TOKENS}
        return tokens | {"requests": 1}
    if record.status == 429:
        return {"over_quota" if record.reason == OVER_QUOTA else "overloaded": 1}
    return {}


def usage_report(totals: Totals, settings: ServingSettings) -> dict[str, Any]:
    """By tenant, with those that have used nothing yet."""

    def summed(*rows: Mapping[str, int]) -> dict[str, Any]:
        return {figure: sum(row.get(figure, 0) for row in rows) for figure in FIGURES}

    unused: Totals = {name: {} for name in settings.tenants}
    return {
        tenant: summed(*models.values())
        | {"models": {model: summed(row) for model, row in sorted(models.items())}}
        for tenant, models in sorted((unused | totals).items())
    }


class UsageMetrics:
    def __init__(self) -> None:
        requests = Counter(
            "guiderail_tenant_requests",
            "Requests that were served, or got a 429.",
            tag_keys=("tenant", "model", "outcome"),
        )
        tokens = Counter(
            "guiderail_tenant_tokens",
            "Tokens of ended requests.",
            tag_keys=("tenant", "model", "kind"),
        )
        self._series = {name: (requests, {"outcome": label}) for name, label in _OUTCOMES.items()}
        """By figure, its counter and the tag that tells it from the others there."""
        self._series |= {f"{kind}_tokens": (tokens, {"kind": kind}) for kind in _TOKENS}
        self._turns = Gauge("guiderail_tenant_turns", "Turns under way.", tag_keys=("tenant",))
        self.under_way = {NO_TENANT: 0, UNLISTED: 0}
        """Turns, by each label."""
        self._unpublished: dict[tuple[str, str], Tally[str]] = defaultdict(Tally)

    def expect(self, settings: ServingSettings) -> None:
        self.under_way = dict.fromkeys(settings.tenants, 0) | self.under_way
        for tenant, model in product(self.under_way, settings.models):
            for counter, tag in self._series.values():
                start_at_zero(counter, tenant=tenant, model=model, **tag)

    def label(self, tenant: str) -> str:
        return tenant if tenant in self.under_way else UNLISTED

    def add(self, tenant: str, model: str, amounts: Mapping[str, int]) -> None:
        self._unpublished[self.label(tenant), model].update(amounts)

    def publish(self) -> None:
        """Call it often: Ray drops a gauge that was not set since its last report."""
        for label, turns in self.under_way.items():
            self._turns.set(turns, tags={"tenant": label})
        while self._unpublished:
            (label, model), amounts = self._unpublished.popitem()
            for figure, amount in (+amounts).items():
                counter, tag = self._series[figure]
                counter.inc(amount, tags={"tenant": label, "model": model, **tag})
