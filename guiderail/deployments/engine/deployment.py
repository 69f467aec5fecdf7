"""An engine pool's Serve deployment: a shell round `EngineReplica`."""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from ray import serve

from guiderail.deployments import bulk
from guiderail.deployments.engine.config.vllm_arguments import (
    check_engine_settings,
    set_environment,
)
from guiderail.deployments.engine.trial import Trial
from guiderail.deployments.linked import Linked
from guiderail.deployments.messages import encode
from guiderail.deployments.metrics import publish, publish_ours
from guiderail.deployments.pressure import PRESSURE, pressure
from guiderail.deployments.settings import (
    STALL_TIMEOUT_S,
    Device,
    EngineSettings,
    redis_url_on_node,
)


class Engine(Linked):
    async def __init__(  # type: ignore[misc]
        self,
        model: str,
        settings: dict[str, Any],
        device: Device,
        redis_url: str | None,
        warm_keys: int,
    ) -> None:
        super().__init__(self.generate)
        bulk.favour_the_loop()
        _keep_serves_log_open()
        parsed = EngineSettings.model_validate(settings)
        check_engine_settings(parsed, device)
        set_environment(parsed, device)
        from vllm.envs import enable_envs_cache

        from guiderail.deployments.engine.prefiller import replica_class

        self._replica = replica_class(parsed)(
            model,
            parsed,
            device,
            replica_id=serve.get_replica_context().replica_id.unique_id,
            redis_url=redis_url_on_node(redis_url),
            warm_keys=warm_keys,
        )
        self._trial = Trial(name := self._replica.load().replica)
        self._publisher = asyncio.create_task(publish(REGISTRY.collect, "vllm:", ReplicaId=name))
        self._preemptions = 0
        publish_ours(self._figures, model=model)
        enable_envs_cache()  # vLLM would read the environment for each token.
        # Otherwise each full collection walks all of torch and vLLM, and pauses every stream.
        gc.freeze()

    async def reconfigure(self, config: dict[str, Any]) -> None:
        self._replica.max_queued = config["max_queued"]
        self._replica.give_up_after(config.get("stall_timeout_s", STALL_TIMEOUT_S))

    async def generate(self, payload: bulk.Payload, **_hints: Any) -> AsyncGenerator[bytes, None]:
        """An EngineRequest in, EngineReplies out. An earlier release's ingress adds keywords."""
        request = bulk.decode_request(payload)
        replies = self._replica.generate(request)
        async with aclosing(self._trial.of(replies) if request.on_trial else replies) as replies:
            async for reply in replies:
                yield encode(reply)

    async def load(self) -> bytes:
        return encode(self._replica.load())

    async def record_routing_stats(self) -> dict[str, Any]:
        """Serve pushes this to every ingress, and its controller reads `resident_tokens`."""
        load = self._replica.load()
        held = load.holdings.resident_tokens if load.holdings else 0
        return {"taken_at": time.time(), "load": encode(load), "resident_tokens": held}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._replica.load()
        before, self._preemptions = self._preemptions, load.preemptions
        needed = pressure(load, has_preempted=load.preemptions > before)
        return await super().record_autoscaling_stats() | {PRESSURE: needed}

    async def check_health(self) -> None:
        self._replica.check_health()

    async def __del__(self) -> None:
        """Serve calls this once its own calls have ended, also after a start that failed."""
        if hasattr(self, "_replica"):
            await self._link.drain()
            await self._replica.drain()
            self._replica.shutdown()

    def _figures(self) -> Iterator[Metric]:
        load, ours = self._replica.load(), "guiderail_engine_"
        yield Gauge(f"{ours}running_requests", "Requests in the batch.", load.running)
        yield Gauge(f"{ours}queued_requests", "Admitted requests that wait.", load.queued)
        yield Gauge(f"{ours}since_step_seconds", "Near 0 while it is idle.", load.since_step_s)
        if load.holdings and load.holdings.kv_tokens:
            share = load.holdings.resident_tokens / load.holdings.kv_tokens
            yield Gauge(f"{ours}resident_share", "KV of active conversations.", share)
        yield Counter(f"{ours}drafted_tokens", "Draft tokens checked.", load.drafted_tokens)
        yield Counter(f"{ours}accepted_tokens", "Draft tokens accepted.", load.accepted_tokens)
        yield Counter(f"{ours}orphaned_turns", "Whose ingress vanished.", self._link.orphaned)
        prompts = Counter(f"{ours}prompt_tokens", "By their KV's source.", labels=["source"])
        for source, tokens in load.prompt_tokens.items():
            prompts.add_metric([source], tokens)
        yield prompts


def _keep_serves_log_open() -> None:
    """vLLM's logging set-up closes every handler of the process.

    A new controller asks Serve's handler for its file, and replaces a replica that cannot say.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        handler.close = handler.flush  # type: ignore[method-assign]
