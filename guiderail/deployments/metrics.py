"""What Ray's metrics lack."""

import asyncio
from typing import Any

from prometheus_client import CollectorRegistry
from ray.util.metrics import Counter, Gauge

# Ray drops a gauge that was not set since its last report.
_PUBLISH_S = 1.0


def start_at_zero(counter: Any, **tags: str) -> None:
    """Prometheus misses a counter's first rise unless it has seen it at 0; `inc` refuses 0."""
    counter._record(0, tags=tags)


async def publish(registry: CollectorRegistry, prefix: str, **tags: str) -> None:
    """Keeps Ray's exporter up to date with the metrics whose names start with `prefix`.

    A node's agent replays each observation of a Ray histogram, which for vLLM's is once a token.
    So a histogram goes as the series that it consists of, under their usual names.
    """
    metrics: dict[str, Any] = {}
    totals: dict[tuple[str, ...], float] = {}
    while True:
        for family in registry.collect():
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
