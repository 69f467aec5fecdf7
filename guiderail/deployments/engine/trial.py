"""Tells a turn that crashes engines from those that were only beside it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from guiderail.deployments.messages import Declined, Delta, EngineReply

Replies = AsyncGenerator[EngineReply, None]


@dataclass
class Trial:
    """A replica holds one turn on trial at a time, until that has written its next token."""

    replica: str
    _holder: Replies | None = None

    async def of(self, replies: Replies) -> Replies:
        if self._holder:
            yield Declined(self.replica, "busy")
            return
        self._holder = replies
        try:
            async with aclosing(replies):
                async for reply in replies:
                    if self._holder is replies and isinstance(reply, Delta) and reply.token_ids:
                        self._holder = None
                    yield reply
        finally:
            if self._holder is replies:
                self._holder = None
