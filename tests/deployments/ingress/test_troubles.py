import asyncio
import time
from unittest.mock import patch

from msgspec.structs import replace

from guiderail.deployments.ingress import troubles
from guiderail.deployments.ingress.routing.view import FRESH_S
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

    with patch.object(troubles.Gauge, "set") as set_gauge:
        publisher = asyncio.create_task(troubles.publish_troubles(look))
        await until(lambda: set_gauge.called)
        publisher.cancel()
    values = {call.kwargs["tags"]["kind"]: call.args[0] for call in set_gauge.call_args_list}
    assert (values["silent_models"], values["missing_models"], sum(values.values())) == (1, 0, 1)
