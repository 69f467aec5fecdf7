"""The one load generator, for both servers. It is bounded, and talks to loopback only."""

import asyncio
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import httpx
import orjson

Body = dict[str, Any]


@dataclass(frozen=True)
class Endpoint:
    port: int
    model: str
    key: str = "none"
    pid: int = 0
    """Of the process from which all of the server descends."""


@dataclass
class Reply:
    status: int
    first_token_s: float = 0.0
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)


def chat(text: str | None = None, **fields: Any) -> Body:
    """Greedy, without thinking, and by default with a prompt that no prefix cache holds."""
    content = text or f"{uuid.uuid4().hex[:8]} Tell me a long story about the tides."
    return {
        "messages": [{"role": "user", "content": content}],
        "temperature": 0,
        "chat_template_kwargs": {"enable_thinking": False},
    } | fields


def session(*, keep_alive: bool = True) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive),
        timeout=aiohttp.ClientTimeout(total=600),
        read_bufsize=1 << 20,
    )


async def ask(http: aiohttp.ClientSession, to: Endpoint, body: Body, status: int = 200) -> Reply:
    streamed = {"model": to.model, "stream": True, "stream_options": {"include_usage": True}}
    data = orjson.dumps(body | streamed)
    headers = {"Authorization": f"Bearer {to.key}", "Content-Type": "application/json"}
    url = f"http://127.0.0.1:{to.port}/v1/chat/completions"
    started = time.perf_counter()
    async with http.post(url, data=data, headers=headers) as response:
        if response.status != status:
            raise RuntimeError(f"{to.model} answered {response.status}: {await response.text()}")
        reply = Reply(response.status)
        async for line in response.content:
            if line.startswith(b"data: {"):
                _read_chunk(reply, orjson.loads(line[6:]), time.perf_counter() - started)
    return reply


def _read_chunk(reply: Reply, chunk: Body, elapsed_s: float) -> None:
    if "error" in chunk:
        raise RuntimeError(f"a stream failed: {chunk['error']}")
    reply.usage = chunk.get("usage") or reply.usage
    for choice in chunk["choices"]:
        reply.finish_reason = choice.get("finish_reason")
        # The opening chunk names the role, and may precede the first token.
        has_token = any(value for name, value in choice["delta"].items() if name != "role")
        if not reply.first_token_s and (has_token or reply.finish_reason):
            reply.first_token_s = elapsed_s


def run(
    to: Endpoint, bodies: Iterable[Body], streams: int = 1, status: int = 200
) -> tuple[list[Reply], float]:
    """Sends the bodies over that many streams; returns the replies and the seconds taken."""
    waiting = iter(list(bodies))
    replies: list[Reply] = []

    async def send_all() -> float:
        async def one_stream() -> None:
            for body in waiting:
                replies.append(await ask(http, to, body, status))

        async with session() as http:
            started = time.perf_counter()
            await asyncio.gather(*(one_stream() for _ in range(streams)))
            return time.perf_counter() - started

    return replies, asyncio.run(send_all())


def post(to: Endpoint, path: str, body: Body) -> Body:
    url, headers = f"http://127.0.0.1:{to.port}{path}", {"Authorization": f"Bearer {to.key}"}
    body = body | {"model": to.model}
    reply = httpx.post(url, json=body, headers=headers, timeout=600, trust_env=False)
    return dict(reply.raise_for_status().json())


def tokenize(to: Endpoint, body: Body) -> Body:
    asked = {name: body[name] for name in ("messages", "tools", "chat_template_kwargs")}
    return post(to, "/tokenize", asked)


def read_prompt(to: Endpoint, body: Body) -> None:
    """Puts a chat request's prompt in the prefix cache, by a way that builds no grammar."""
    post(to, "/v1/completions", {"prompt": tokenize(to, body)["tokens"], "max_tokens": 1})


def first_token_ms(to: Endpoint, body: Body) -> float:
    return 1000 * run(to, [body])[0][0].first_token_s


def tokens_per_s(to: Endpoint, bodies: Iterable[Body], streams: int) -> float:
    replies, seconds = run(to, bodies, streams)
    return sum(reply.usage["completion_tokens"] for reply in replies) / seconds
