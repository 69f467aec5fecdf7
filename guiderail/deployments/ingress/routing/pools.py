"""The calls that an ingress makes to engine pools."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import cache
from typing import Any, Union

import ray
from ray import serve
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from guiderail import limits
from guiderail.deployments import bulk, messages
from guiderail.deployments.calls import REPLICA_LOST, RETRY_PAUSE_S, detached
from guiderail.deployments.ingress.routing.gathering import merged, rest_s
from guiderail.deployments.ingress.routing.homes import Homes
from guiderail.deployments.ingress.routing.turn_state import overloaded
from guiderail.deployments.ingress.routing.view import PoolView, view_of
from guiderail.deployments.link import LinkLost, Unreachable
from guiderail.deployments.linked import links_to
from guiderail.deployments.messages import Declined, Delta, EngineLoad, EngineReply, EngineRequest
from guiderail.deployments.settings import ENGINE_DEPLOYMENT, engine_app

_FIRST_PUSH_WAIT_S = 5.0
_BROADCAST_WAIT_S = 10.0

Sendable = Union[bytes, "ray.ObjectRef[bulk.Payload]"]


class Pools:
    def __init__(self) -> None:
        self.homes = Homes()
        self._streams = 0
        self._wakers: dict[str, asyncio.Task[bool]] = {}

    def view(self, model: str) -> PoolView:
        return view_of(engine_app(model))

    async def watch(self, model: str) -> None:
        """A handle subscribes to its pool. Until the first push, the pool would pass for down."""
        _handle(model)
        if not self.view(model).is_known:
            await self.view(model).changed(_FIRST_PUSH_WAIT_S)

    async def generate(
        self, model: str, replica: str, request: EngineRequest
    ) -> AsyncGenerator[EngineReply, None]:
        """Just ends if the replica is lost."""
        payload = await sendable(await bulk.encode(request))
        link = links_to(engine_app(model)).get(replica)
        has_written = False
        if link and isinstance(payload, bytes):
            batches = link.call(payload, lambda: rest_s(self._streams) if has_written else 0)
        else:
            batches = _through_serve(model, replica, payload)
        self._streams += 1
        try:
            async with aclosing(batches):
                async for batch in batches:
                    for reply in merged(map(messages.engine_replies.decode, batch)):
                        has_written |= isinstance(reply, Delta) and bool(reply.token_ids)
                        yield reply
        except BackPressureError:
            yield Declined(replica, "full")
        except (DeploymentUnavailableError, Unreachable):
            yield Declined(replica, "dead")
        except (LinkLost, *REPLICA_LOST):
            pass
        finally:
            self._streams -= 1

    async def wait_in_line(self, model: str, most_s: float) -> None:
        """At an empty pool. Serve scales on the calls that wait there, and bounds their number."""
        if not await _knock(model, most_s):
            raise overloaded(model)

    def wake(self, model: str, patience_s: float) -> None:
        """Keeps one call waiting at an empty pool, which makes Serve start a replica."""
        if model not in self._wakers or self._wakers[model].done():
            self._wakers[model] = detached(_knock(model, patience_s), f"wake-{model}")

    async def loads(self, model: str) -> list[EngineLoad]:
        """From the replicas themselves, so not late as the view is."""
        replies = await broadcast(_handle(model), "load") if self.view(model).replicas else []
        return [messages.engine_loads.decode(reply) for reply in replies]


async def sendable(payload: bulk.Payload) -> Sendable:
    """A large payload travels through Ray's object store, as a socket would hold both loops."""
    if isinstance(payload, bytes) and len(payload) <= limits.HUGE_BYTES:
        return payload
    return await asyncio.to_thread(ray.put, payload)


async def broadcast(handle: Any, method: str) -> list[Any]:
    """What the replicas of a deployment answer, without those that fail."""
    try:
        replies = await handle.broadcast(method).results_async(
            timeout_s=_BROADCAST_WAIT_S, return_exceptions=True
        )
    except (TimeoutError, *REPLICA_LOST):
        return []
    return [reply for reply in replies if not isinstance(reply, BaseException)]


@cache
def _handle(model: str) -> Any:
    # Checking that the pool exists would block the event loop on the controller.
    handle = serve.get_deployment_handle(ENGINE_DEPLOYMENT, engine_app(model), _check_exists=False)
    return handle.options(request_serialization="pickle", response_serialization="pickle")


async def _through_serve(
    model: str, replica: str, payload: Sendable
) -> AsyncGenerator[list[bytes], None]:
    by_reference = {} if isinstance(payload, bytes) else {"_by_reference": True}
    method = _handle(model).options(
        method_name="generate", stream=True, session_id=replica, **by_reference
    )
    replies = method.remote(payload)
    try:
        async for reply in replies:
            yield [reply]
    finally:
        replies.cancel()


async def _knock(model: str, most_s: float) -> bool:
    """False if too many wait already."""
    response = _handle(model).load.remote()
    try:
        with suppress(TimeoutError, *REPLICA_LOST):
            await asyncio.wait_for(response, most_s)
    except BackPressureError:
        return False
    finally:
        response.cancel()
    await asyncio.sleep(RETRY_PAUSE_S)
    return True
