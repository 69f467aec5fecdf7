"""Our counters and gauges are kept by prometheus_client, as vLLM's are, and copied to Ray."""

import asyncio
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Metric
from ray.serve.context import _get_internal_replica_context
from ray.util.metrics import Counter, Gauge

Collect = Callable[[], Iterable[Metric]]
OURS = CollectorRegistry()

# Ray drops a gauge that was not set since its last report.
_PUBLISH_S = 1.0


def counter(name: str, description: str, *labels: str) -> prometheus_client.Counter:
    """Name each series with `labels` early: Prometheus misses a rise unless it has seen the 0."""
    return prometheus_client.Counter(name, description, labels, "guiderail", registry=OURS)


def gauge(name: str, description: str, *labels: str) -> prometheus_client.Gauge:
    return prometheus_client.Gauge(name, description, labels, "guiderail", registry=OURS)


@cache
def publish_ours(collect: Collect = OURS.collect, **tags: str) -> asyncio.Task[None] | None:
    """Starts once, and only in a replica. Adds the labels that Serve gives a replica's metrics."""
    if (here := _get_internal_replica_context()) is None:
        return None
    tags |= {"application": here.app_name, "deployment": here.deployment}
    return asyncio.create_task(publish(collect, "guiderail_", replica=here.replica_tag, **tags))


async def publish(collect: Collect, prefix: str, **tags: str) -> None:
    """Keeps Ray's exporter up to date with the metrics whose names start with `prefix`.

    A node's agent replays each observation of a Ray histogram, which for vLLM's is once a token.
    So a histogram goes as the series that it consists of, under their usual names.
    """
    metrics: dict[str, Any] = {}
    totals: dict[tuple[str, ...], float] = {}
    while True:
        for family in collect():
            is_unused = family.type == "histogram" and not _observations(family)
            if is_unused or not family.name.startswith(prefix):
                continue
            for name, labels, value, *_ in family.samples:
                if name.endswith("_created"):
                    continue
                labels = labels | tags
                if name not in metrics:
                    is_counter = family.type == "counter"
                    kind, own_name = (Counter, family.name) if is_counter else (Gauge, name)
                    metrics[name] = kind(
                        own_name.replace(":", "_"), family.documentation, (*labels,)
                    )
                if family.type != "counter":
                    metrics[name].set(value, labels)
                elif value != totals.get(series := (name, *labels.values())):
                    metrics[name]._record(value - totals.get(series, 0), tags=labels)
                    totals[series] = value
            await asyncio.sleep(0)
        await asyncio.sleep(_PUBLISH_S)


def _observations(histogram: Any) -> float:
    return float(sum(one.value for one in histogram.samples if one.name.endswith("_count")))
