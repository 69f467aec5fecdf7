"""An engine pool's Serve deployment: a shell round `EngineReplica`."""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from prometheus_client import REGISTRY
from ray import serve
from ray.serve import metrics

from guiderail.deployments.engine.config.vllm_arguments import (
    check_engine_settings,
    set_environment,
)
from guiderail.deployments.engine.trial import Trial
from guiderail.deployments.linked import Linked
from guiderail.deployments.messages import PROMPT_SOURCES, EngineLoad, encode, engine_requests
from guiderail.deployments.metrics import publish, start_at_zero
from guiderail.deployments.pressure import PRESSURE, pressure
from guiderail.deployments.settings import (
    STALL_TIMEOUT_S,
    Device,
    EngineSettings,
    redis_url_on_node,
)

_METRICS_PERIOD_S = 1.0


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
        self._publisher = asyncio.create_task(publish(REGISTRY, "vllm:", ReplicaId=name))
        self._preemptions = 0
        self._reporter = asyncio.create_task(self._report(_LoadMetrics(model)))
        enable_envs_cache()  # vLLM would read the environment for each token.
        # Otherwise each full collection walks all of torch and vLLM, and pauses every stream.
        gc.freeze()

    async def reconfigure(self, config: dict[str, Any]) -> None:
        self._replica.max_queued = config["max_queued"]
        self._replica.give_up_after(config.get("stall_timeout_s", STALL_TIMEOUT_S))

    async def generate(self, payload: bytes, **_hints: Any) -> AsyncGenerator[bytes, None]:
        """An EngineRequest in, EngineReplies out. An earlier release's ingress adds keywords."""
        request = engine_requests.decode(payload)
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

    async def _report(self, load_metrics: "_LoadMetrics") -> None:
        while True:
            load_metrics.update(self._replica.load(), self._link.orphaned)
            await asyncio.sleep(_METRICS_PERIOD_S)


def _keep_serves_log_open() -> None:
    """vLLM's logging set-up closes every handler of the process.

    A new controller asks Serve's handler for its file, and replaces a replica that cannot say.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        handler.close = handler.flush  # type: ignore[method-assign]


class _LoadMetrics:
    def __init__(self, model: str) -> None:
        def metric(kind: Any, name: str, description: str, *tags: str) -> Any:
            made = kind(f"guiderail_engine_{name}", description, tag_keys=("model", *tags))
            made.set_default_tags({"model": model})
            return made

        self._running = metric(metrics.Gauge, "running_requests", "Requests in the batch.")
        self._queued = metric(metrics.Gauge, "queued_requests", "Admitted requests that wait.")
        self._resident = metric(metrics.Gauge, "resident_share", "KV of active conversations.")
        self._since_step = metric(metrics.Gauge, "since_step_seconds", "Near 0 while it is idle.")
        self._drafted = metric(metrics.Counter, "drafted_tokens", "Draft tokens checked.")
        self._accepted = metric(metrics.Counter, "accepted_tokens", "Draft tokens accepted.")
        self._orphaned = metric(metrics.Counter, "orphaned_turns", "Whose ingress vanished.")
        self._prompts = metric(
            metrics.Counter, "prompt_tokens", "Prompt tokens, by their KV's source.", "source"
        )
        for source in PROMPT_SOURCES:
            start_at_zero(self._prompts, model=model, source=source)
        start_at_zero(self._drafted, model=model)
        start_at_zero(self._accepted, model=model)
        start_at_zero(self._orphaned, model=model)
        self._last, self._last_orphaned = EngineLoad("", 0, 0, 0), 0

    def update(self, load: EngineLoad, orphaned: int) -> None:
        self._running.set(load.running)
        self._queued.set(load.queued)
        self._since_step.set(load.since_step_s)
        if load.holdings and load.holdings.kv_tokens:
            self._resident.set(load.holdings.resident_tokens / load.holdings.kv_tokens)
        if drafted := load.drafted_tokens - self._last.drafted_tokens:
            self._drafted.inc(drafted)
        if accepted := load.accepted_tokens - self._last.accepted_tokens:
            self._accepted.inc(accepted)
        for source, tokens in load.prompt_tokens.items():
            if new := tokens - self._last.prompt_tokens.get(source, 0):
                self._prompts.inc(new, {"source": source})
        if orphaned > self._last_orphaned:
            self._orphaned.inc(orphaned - self._last_orphaned)
        self._last, self._last_orphaned = load, orphaned
