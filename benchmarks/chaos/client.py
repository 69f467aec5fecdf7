"""One caller of a server under faults, which notes its pauses and each time that it asks again."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
import orjson

from benchmarks.load import Body, Endpoint

ASKS_AGAIN_FOR_S = 60.0
PATIENCE_S = 180.0
_RETRY_S = 0.5

BROKEN = (aiohttp.ClientError, TimeoutError)


class Failed(Exception):
    """The server said that there will be no answer."""


@dataclass
class Client:
    http: aiohttp.ClientSession
    to: Endpoint
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Of its last request."""
    events: int = 0
    longest_pause_s: float = 0.0
    asked_again: bool = False
    _heard_at: float = field(default_factory=time.monotonic)

    async def whole(self, path: str, body: Body | None = None) -> Body:
        async with self._response(path, body) as response:
            reply = orjson.loads(await response.read())
        self._heard()
        return dict(reply)

    async def stream(self, path: str, body: Body | None = None) -> AsyncIterator[Body]:
        """A keep-alive ends no pause."""
        async with self._response(path, body and body | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    self._heard()
                    event = orjson.loads(line[6:])
                    if event.get("error") or event.get("type") in ("error", "response.failed"):
                        raise Failed(str(event)[:300])
                    yield event

    async def before_asking_again(self, problem: object, since: float) -> None:
        if time.monotonic() - since > ASKS_AGAIN_FOR_S:
            raise Failed(f"still {problem!r} after {ASKS_AGAIN_FOR_S:g} s")
        self.asked_again = True
        await asyncio.sleep(_RETRY_S)

    @asynccontextmanager
    async def _response(
        self, path: str, body: Body | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """As the SDKs do, it asks again after a 5xx or a broken connection, until it has a 200."""
        url, data = f"http://127.0.0.1:{self.to.port}{path}", None
        if body is not None:
            data = orjson.dumps(body | {"model": self.to.model})
        headers = {"Authorization": f"Bearer {self.to.key}", "Content-Type": "application/json"}
        first_failure = None
        while True:
            headers["x-request-id"] = self.request_id = uuid.uuid4().hex
            try:
                response = await self.http.request(
                    "GET" if data is None else "POST",
                    url,
                    data=data,
                    headers=headers,
                    timeout=aiohttp.ClientTimeout(total=PATIENCE_S),
                )
            except aiohttp.ClientError as error:
                problem: object = error
            else:
                async with response:
                    if response.status == 200:
                        yield response
                        return
                    problem = f"{response.status} {(await response.text())[:300]}"
                if response.status < 500:
                    raise Failed(problem)
            first_failure = first_failure or time.monotonic()
            await self.before_asking_again(problem, first_failure)

    def _heard(self) -> None:
        now = time.monotonic()
        self.longest_pause_s = max(self.longest_pause_s, now - self._heard_at)
        self.events, self._heard_at = self.events + 1, now
