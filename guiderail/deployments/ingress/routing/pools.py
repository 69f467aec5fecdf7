"""The engine pools, as one ingress replica sees them."""

import asyncio
import logging
import time
from collections.abc import Collection
from typing import Any, Union

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from guiderail.deployments import messages
from guiderail.deployments.calls import REPLICA_LOST, detached
from guiderail.deployments.messages import EngineLoad
from guiderail.deployments.settings import ENGINE_DEPLOYMENT, engine_app

logger = logging.getLogger("ray.serve")

_COUNTS_FRESH_S = 1.0
_CONTROLLER_WAIT_S = 5.0
_BROADCAST_WAIT_S = 10.0
_BYTES_BY_VALUE = 8 << 20

Sendable = Union[bytes, "ray.ObjectRef[bytes]"]


class Pools:
    def __init__(self) -> None:
        self._generators: dict[str, Any] = {}
        self._wakers: dict[str, asyncio.Task[EngineLoad | None]] = {}
        self._running: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        self._counted_at = -_COUNTS_FRESH_S
        self._counting: asyncio.Task[None] | None = None

    def generate(
        self, model: str, payload: Sendable, affinity: str | None, avoid: Collection[str]
    ) -> Any:
        if model not in self._generators:
            self._generators[model] = _handle(model).options(
                method_name="generate",
                stream=True,
                request_serialization="pickle",
                response_serialization="pickle",
            )
        generator = self._generators[model]
        if not isinstance(payload, bytes):
            generator = generator.options(_by_reference=True)
        return generator.remote(payload, affinity=affinity, avoid=tuple(avoid))

    async def running(self, model: str) -> int:
        """Running replicas as of the last second, or as last known if the controller is away."""
        if counting := self._recount():
            await asyncio.wait([counting], timeout=_CONTROLLER_WAIT_S)
        return self._running.get(engine_app(model), 0)

    async def is_down(self, model: str) -> bool:
        """Never waits to hear that a pool which was up still is."""
        self._recount()
        return not self._running.get(engine_app(model)) and not await self.running(model)

    async def size(self, model: str) -> int:
        """Replicas in any state, so a dead one counts until its replacement does."""
        await self.running(model)
        return self._sizes.get(engine_app(model), 0)

    async def oldest(self, model: str, besides: Collection[str]) -> str | None:
        """The working replica that has served longest, on which all ingress replicas agree."""
        ages = [
            (load.serving_since, load.replica)
            for load in await self.loads(model)
            if load.serving_since and load.replica not in besides
        ]
        return min(ages)[1] if ages else None

    def wake(self, model: str, patience_s: float) -> None:
        """Keeps one call waiting at an empty pool, which makes Serve start a replica."""
        if model not in self._wakers or self._wakers[model].done():
            self._wakers[model] = detached(_load_of_one(model, patience_s), f"wake-{model}")

    async def loads(self, model: str) -> list[EngineLoad]:
        if not await self.running(model):
            return []
        replies = await broadcast(_handle(model), "load")
        return [messages.engine_loads.decode(reply) for reply in replies]

    async def context(self, model: str) -> int | None:
        """The model's context length, from one replica. A sleeping model is left asleep."""
        if await self.is_down(model):
            return None
        reply = await _load_of_one(model, _BROADCAST_WAIT_S)
        return reply.max_model_len if reply else None

    def _recount(self) -> asyncio.Task[None] | None:
        if time.monotonic() - self._counted_at < _COUNTS_FRESH_S:
            return None
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
        return self._counting

    async def _count(self) -> None:
        try:
            status = await asyncio.to_thread(serve.status)
            pools = {
                name: pool.replica_states
                for name, app in status.applications.items()
                if (pool := app.deployments.get(ENGINE_DEPLOYMENT))
            }
            self._running = {name: states.get("RUNNING", 0) for name, states in pools.items()}
            self._sizes = {name: sum(states.values()) for name, states in pools.items()}
        except (RayError, RayServeException) as error:
            logger.warning("Serve's controller gave no status: %s", type(error).__name__)
        self._counted_at = time.monotonic()


async def sendable(payload: bytes) -> Sendable:
    """A large payload travels through Ray's object store, as gRPC copies it on both event loops."""
    return payload if len(payload) <= _BYTES_BY_VALUE else await asyncio.to_thread(ray.put, payload)


async def broadcast(handle: Any, method: str) -> list[Any]:
    """What the replicas of a deployment answer, without those that fail."""
    try:
        replies = await handle.broadcast(method).results_async(
            timeout_s=_BROADCAST_WAIT_S, return_exceptions=True
        )
    except (TimeoutError, *REPLICA_LOST):
        return []
    return [reply for reply in replies if not isinstance(reply, BaseException)]


def _handle(model: str) -> Any:
    # Checking that the pool exists would block the event loop on the controller.
    return serve.get_deployment_handle(ENGINE_DEPLOYMENT, engine_app(model), _check_exists=False)


async def _load_of_one(model: str, patience_s: float) -> EngineLoad | None:
    response = _handle(model).load.remote()
    try:
        async with asyncio.timeout(patience_s):
            return messages.engine_loads.decode(await response)
    except (TimeoutError, RayServeException, *REPLICA_LOST):
        return None
    finally:
        response.cancel()
