import asyncio
import time
from types import SimpleNamespace

from msgspec.structs import replace

from guiderail.deployments.ingress import troubles
from guiderail.deployments.ingress.census import Census
from guiderail.deployments.ingress.routing.view import FRESH_S
from guiderail.deployments.metrics import OURS
from tests.support.tenant_ingresses import two_ingresses, until


async def test_a_stalled_replica_is_named_as_such_until_its_reports_stop(tmp_path):
    async with two_ingresses(tmp_path, None) as front:
        ingress, stalled = front.ingresses[0], replace(front.engines.load(), is_stalled=True)
        ages_s = {"m": 0, "next": FRESH_S}
        for model, age_s in ages_s.items():
            reports = {"one": (0.0, stalled), "starting": None}
            ingress.pipeline._pools.view(model).update(reports, time.monotonic() - age_s)
        health = (await ingress.get("ops", "/health")).json()
    assert (health["stalled_models"], health["silent_models"]) == (["m"], ["next"])


async def test_the_gauge_is_set_for_each_kind_of_trouble():
    async def look():
        return {"silent_models": ["m"]}

    def value(kind):
        return OURS.get_sample_value("guiderail_trouble", {"kind": kind})

    publisher = asyncio.create_task(troubles.publish_troubles(look))
    await until(lambda: value("silent_models") == 1)
    publisher.cancel()
    assert (value("missing_models"), sum(map(value, troubles._KINDS))) == (0, 1)


def test_an_ingress_counts_itself_until_the_controller_lists_any():
    census = Census()
    counts = [census.ingresses()]
    for name, running in (("Ingress", 0), ("Preprocessor", 5), ("Ingress", 3)):
        census._count(name, SimpleNamespace(running_replicas=[None] * running))
        counts.append(census.ingresses())
    assert counts == [1, 1, 1, 3]
