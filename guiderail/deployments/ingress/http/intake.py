"""Bounds how long a body may take to arrive, and the bytes of all bodies at one ingress."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guiderail import limits
from guiderail.errors import RequestError


class Intake:
    """A body counts until its request ends, since a turn keeps its prompt in order to resume."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        now = asyncio.get_running_loop().time
        size, has_more, credit_s = 0, scope["type"] == "http", float(limits.BODY_PAUSE_S)

        async def receive_within_limits() -> Message:
            nonlocal size, has_more, credit_s
            if not has_more:
                return await receive()
            due_at = now() + credit_s
            try:
                async with asyncio.timeout_at(due_at):
                    message = await receive()
            except TimeoutError:
                problem = f"The request body fell {limits.BODY_PAUSE_S} s behind in arriving."
                raise RequestError(problem, code="body_timeout", status=408) from None
            more, has_more = len(message.get("body", b"")), message.get("more_body", False)
            credit_s = min(limits.BODY_PAUSE_S, due_at - now() + more / limits.BODY_BYTES_A_S)
            size, self._held = size + more, self._held + more
            is_huge = size > limits.HUGE_BYTES
            if more and self._held > (limits.HELD_HUGE_BYTES if is_huge else limits.HELD_BYTES):
                problem = "Too many large requests are under way"
                raise RequestError(problem, code="overloaded", status=429)
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._held -= size
