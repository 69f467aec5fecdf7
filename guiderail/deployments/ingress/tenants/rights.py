"""What follows from a caller's tenant, for one request. It does no I/O."""

from dataclasses import replace
from typing import Any

from msgspec import structs

from guiderail.deployments.claims import Claim
from guiderail.deployments.ingress.contract import Caller, PackedPrompt
from guiderail.deployments.settings import NO_TENANT, ServingSettings
from guiderail.errors import RequestError
from guiderail.parsers.dialects.generation import Generation

_SALT_PREFIX = "tenant:"
_SAME_FOR_ALL = ("replica", "max_model_len", "max_running", "max_queued", "serving_since")


def claim_of(settings: ServingSettings, tenant: str | None, *, is_flex: bool) -> Claim:
    """A request may ask for less than its tenant's priority, and never for more."""
    own = settings.tenant(tenant)
    return Claim(tenant, own.share, is_flex or own.priority == "batch")


def check_pin(settings: ServingSettings, tenant: str | None, arm: str) -> None:
    """To pin an arm is to name its model, which the right to a route does not include."""
    if not settings.tenant(tenant).among([arm]):
        message = f"Tenant {tenant!r} may pin only an arm that is among its models."
        raise RequestError(message, param="x-guiderail-arm", code="arm_not_allowed", status=403)


def salted(generation: Generation[PackedPrompt], tenant: str | None) -> Generation[PackedPrompt]:
    """Everything that is cached of a prompt is found by its salt, and no client can forge one."""
    salt = generation.sampling.cache_salt or ""
    if tenant is None and not salt.startswith(_SALT_PREFIX):
        return generation
    salt = f"{_SALT_PREFIX}{tenant or ''}:{salt}"
    return replace(generation, sampling=structs.replace(generation.sampling, cache_salt=salt))


def readable(by_tenant: dict[str, Any], caller: Caller) -> dict[str, Any]:
    return {
        name: figures
        for name, figures in by_tenant.items()
        if caller.may_read(None if name == NO_TENANT else name)
    }


def status_for(status: dict[str, Any], settings: ServingSettings, caller: Caller) -> dict[str, Any]:
    """A tenant gets no total, since less its own part that would be the others' usage."""
    is_whole = caller.admin or caller.tenant is None

    def replica(figures: dict[str, Any]) -> dict[str, Any]:
        kept = figures if is_whole else {name: figures[name] for name in _SAME_FOR_ALL}
        return kept | {"tenants": readable(figures.get("tenants", {}), caller)}

    pools = {
        name: (pool if is_whole else {}) | {"replicas": list(map(replica, pool["replicas"]))}
        for name, pool in status["models"].items()
    }
    if is_whole:
        return status | {"models": pools}
    named = settings.names_for(caller.tenant)
    return {
        "models": {name: pool for name, pool in pools.items() if name in named},
        "arms": [
            {key: arm[key] for key in ("route", "model", "weight")}
            for arm in status["arms"]
            if arm["route"] in named
        ],
        "redis_is_down": status["redis_is_down"],
    }
