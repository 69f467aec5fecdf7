"""Calls from one deployment to another."""

import asyncio
import contextvars
import logging
import uuid
from collections.abc import Coroutine
from typing import Any, TypeVar

import grpc
from ray.exceptions import RayActorError, TaskCancelledError
from ray.serve import context
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from guiderail.errors import RequestError

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

REPLICA_LOST = (RayActorError, TaskCancelledError, DeploymentUnavailableError, grpc.RpcError)
"""What a call raises when its replica, not its request, is at fault."""

RETRY_PAUSE_S = 0.25
_MOST_ATTEMPTS = 3


def detached(work: Coroutine[Any, Any, T], request_id: str) -> asyncio.Task[T]:
    """Starts `work` as a request of its own, under the same public id. The caller cancels it.

    Serve's router tells waiting calls apart by their request's internal id, so of two concurrent
    calls under one request, one can wait for ever.
    """
    own = contextvars.Context()
    own.run(
        context._set_request_context, request_id=request_id, _internal_request_id=uuid.uuid4().hex
    )
    return asyncio.get_running_loop().create_task(work, context=own)


async def call_with_retry(method: Any, payload: Any, patience_s: float) -> bytes:
    """Calls a method that is safe to repeat, on another replica or a new one if the first dies.

    Each attempt has `patience_s`, because a node that loses power closes no connection.
    """
    name = method.deployment_name
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        response = method.remote(payload)
        try:
            async with asyncio.timeout(patience_s):
                reply: bytes = await response
            return reply
        except BackPressureError:
            raise RequestError(f"{name} is overloaded", code="overloaded", status=429) from None
        except (TimeoutError, *REPLICA_LOST) as loss:
            response.cancel()
            logger.warning("Lost a replica of %s: %s", name, type(loss).__name__)
            await asyncio.sleep(RETRY_PAUSE_S * attempt)
        except asyncio.CancelledError:
            response.cancel()
            raise
    raise RequestError(f"No replica of {name} answered", code="unavailable", status=503)
