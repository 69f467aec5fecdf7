"""What a request adds to its tenant's usage, as the ledger and the metrics have it."""

from collections.abc import Mapping
from typing import Any

from guiderail.deployments.ingress.record import Record
from guiderail.deployments.ingress.tenants.ledger import Totals
from guiderail.deployments.metrics import counter, gauge
from guiderail.deployments.settings import NO_TENANT, ServingSettings
from guiderail.errors import OVER_QUOTA

_TOKENS = ("prompt", "cached", "completion", "reasoning")
_OUTCOMES = {"requests": "served", "over_quota": "over_quota", "overloaded": "overloaded"}
FIGURES = ("requests", *(f"{kind}_tokens" for kind in _TOKENS), "over_quota", "overloaded")
UNLISTED = "(unlisted)"
"""The one label of all tenants that only the keys file names, so the config bounds the labels."""

TURNS = gauge("tenant_turns", "Turns under way.", "tenant")
_REQUESTS = counter("tenant_requests", "Served, or refused with 429.", "tenant", "model", "outcome")
_USED = counter("tenant_tokens", "Tokens of ended requests.", "tenant", "model", "kind")


def amounts_of(record: Record) -> dict[str, int]:
    """A request has tokens once it is accepted, however it ends."""
    if record.tokens.prompt:
        tokens = {f"{kind}_tokens": getattr(record.tokens, kind) for kind in _TOKENS}
        return tokens | {"requests": 1}
    if record.status == 429:
        return {"over_quota" if record.reason == OVER_QUOTA else "overloaded": 1}
    return {}


def report(totals: Totals, settings: ServingSettings) -> dict[str, Any]:
    """By tenant, with those that have used nothing yet."""

    def summed(*rows: Mapping[str, int]) -> dict[str, Any]:
        return {figure: sum(row.get(figure, 0) for row in rows) for figure in FIGURES}

    unused: Totals = {name: {} for name in settings.tenants}
    return {
        tenant: summed(*models.values())
        | {"models": {model: summed(row) for model, row in sorted(models.items())}}
        for tenant, models in sorted((unused | totals).items())
    }


def expect(settings: ServingSettings) -> None:
    for tenant in (NO_TENANT, UNLISTED, *settings.tenants):
        TURNS.labels(tenant)
        for model in settings.models:
            count(tenant, model, dict.fromkeys(FIGURES, 0))


def label_of(tenant: str, settings: ServingSettings) -> str:
    return tenant if tenant == NO_TENANT or tenant in settings.tenants else UNLISTED


def count(label: str, model: str, amounts: Mapping[str, int]) -> None:
    for figure, amount in amounts.items():
        if figure in _OUTCOMES:
            _REQUESTS.labels(label, model, _OUTCOMES[figure]).inc(amount)
        else:
            _USED.labels(label, model, figure.removesuffix("_tokens")).inc(amount)
