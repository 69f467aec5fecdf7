"""Whether a canary fails, and by its own fault. Plain functions over a guard's tally.

A request can be the cause of its own error or misfit. So a rate must be over its limit without any
one tenant. Where only one uses the route, that tenant must fare better on the other arms.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from guiderail.deployments.ingress.record import FAULTS, Record
from guiderail.deployments.ingress.verdict.conversations import ROUNDING, Watch
from guiderail.deployments.ingress.verdict.intervals import Sample
from guiderail.deployments.settings import NO_TENANT, Guard


class Judgement(NamedTuple):
    trips: bool
    conversations: int
    reason: str | None = None
    """Also for a rate that is over its limit, but not shown to be the canary's fault."""


class _Rate(NamedTuple):
    words: str
    amount: str
    per: str
    limit: float | None
    needs_contrast: bool = False
    """Most refusals are deserved, so they count only beside the other arms'."""


def watches(record: Record, canary: str, tally: str) -> Iterator[Watch]:
    """A full queue, a quota and a malformed body say nothing about an arm."""
    if record.placing == "pinned" or not record.reached_arm or record.status == 429:
        return
    tenant = record.tenant or NO_TENANT
    if record.own_arm == canary:
        yield Watch(tally, f"canary {tenant}", requests=1, errors=1)
    elif record.own_arm:
        return
    yield Watch(
        tally,
        f"{'canary' if record.arm == canary else 'others'} {tenant}",
        requests=1,
        errors=int(record.outcome in FAULTS),
        refusals=int(record.outcome == "refused"),
        checked=record.calls + record.answers,
        misfits=record.misfit_calls + record.misfit_answers,
    )


def judge(guard: Guard, tally: Mapping[str, float], *, one_tenant: bool) -> Judgement:
    """`one_tenant` says that the cluster has no other, who could be harmed by a false alarm."""
    tenants = _witnesses(tally)

    def sample(side: str, rate: _Rate, of: Collection[str]) -> Sample:
        total, size = (
            sum(tally.get(f"{side} {tenant} {name}", 0) for tenant in of)
            for name in (rate.amount, rate.per)
        )
        return Sample.of_sum(total, size)

    def is_to_blame(rate: _Rate, limit: float, of: Collection[str], contrast: bool) -> bool:
        canary = sample("canary", rate, of)
        return canary.exceeds(limit) and (not contrast or canary.beats(sample("others", rate, of)))

    rates = (
        _Rate("error rate", "errors", "conversations", guard.max_error_rate),
        _Rate("misfit rate", "misfits", "checked", guard.max_misfit_rate),
        _Rate(
            "rate of errors and refusals", "failures", "conversations", guard.max_error_rate, True
        ),
    )
    conversations, doubt = round(sample("canary", rates[0], tenants).size), None
    for rate in rates if conversations >= guard.min_conversations else ():
        limit, contrast = rate.limit, rate.needs_contrast
        if limit is None or not is_to_blame(rate, limit, tenants, contrast):
            continue
        users = {tenant for tenant in tenants if _on_the_route(tally, tenant, rate.per) > 0}
        if len(users) > 1:
            trips = all(is_to_blame(rate, limit, users - {one}, contrast) for one in users)
        else:
            is_fine_elsewhere = sample("others", rate, users).mean <= limit
            needs_contrast = contrast or not (one_tenant and is_fine_elsewhere)
            trips = is_to_blame(rate, limit, users, needs_contrast)
        found = f"its {rate.words} is {sample('canary', rate, tenants).mean:.1%}"
        found += f", over {limit * 100:g}%"
        if trips:
            return Judgement(True, conversations, found)
        doubt = doubt or f"{found}, but one tenant's requests may be the cause"
    return Judgement(False, conversations, doubt)


def _witnesses(tally: Mapping[str, float]) -> set[str]:
    """A tenant that every arm has only ever refused speaks neither for the canary nor against."""

    def is_witness(tenant: str) -> bool:
        all_of_them, failures, errors = (
            _on_the_route(tally, tenant, name) for name in ("conversations", "failures", "errors")
        )
        return all_of_them - (failures - errors) > ROUNDING

    return set(filter(is_witness, {field.split(" ")[1] for field in tally if " " in field}))


def _on_the_route(tally: Mapping[str, float], tenant: str, name: str) -> float:
    return tally.get(f"canary {tenant} {name}", 0) + tally.get(f"others {tenant} {name}", 0)
