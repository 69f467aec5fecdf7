import asyncio

import prometheus_client

from guiderail.deployments import metrics


async def test_a_histogram_goes_as_its_series_and_a_counter_as_its_rises(monkeypatch):
    gauges, rises = {}, []

    class Metric:
        def __init__(self, name, description, tag_keys):
            self._name, self._keys = name, tag_keys

        def set(self, value, tags):
            assert tuple(tags) == self._keys and tags["replica"] == "r"
            gauges[self._name, tags.get("le")] = value

        def _record(self, value, tags):
            rises.append((self._name, value))

    for name, value in {"Gauge": Metric, "Counter": Metric, "_PUBLISH_S": 0}.items():
        monkeypatch.setattr(metrics, name, value)
    registry = prometheus_client.CollectorRegistry()
    waits = prometheus_client.Histogram("vllm:wait", "", buckets=[1], registry=registry)
    tokens = prometheus_client.Counter("vllm:tokens", "", registry=registry)
    prometheus_client.Gauge("foreign", "", registry=registry)
    publisher = asyncio.create_task(metrics.publish(registry.collect, "vllm:", replica="r"))
    await asyncio.sleep(0.01)
    assert not gauges
    for seconds in (0.5, 2):
        waits.observe(seconds)
        tokens.inc(3)
        await asyncio.sleep(0.01)
    publisher.cancel()
    assert rises == [("vllm_tokens", 0), ("vllm_tokens", 3), ("vllm_tokens", 3)]
    assert gauges == {
        ("vllm_wait_bucket", "1.0"): 1,
        ("vllm_wait_bucket", "+Inf"): 2,
        ("vllm_wait_count", None): 2,
        ("vllm_wait_sum", None): 2.5,
    }
