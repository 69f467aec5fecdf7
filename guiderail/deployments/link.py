"""Calls between replicas, over one connection for each pair of them.

A Serve call costs milliseconds, and each of its replies as much as all else that a token needs.
Here, whatever the calls have to say in one pass of the event loop travels as one frame: for an
engine, that is one frame a step. Serve still starts, lists, drains and scales the replicas.

A caller opens with the replica's secret, which it has from Serve. After that, a frame is its
length and then a msgpack list of `[call, bytes]`, in which nil ends a call and false fails it.
"""

import asyncio
import hmac
import logging
import secrets
import socket
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from itertools import count
from typing import NamedTuple

import msgspec

logger = logging.getLogger("ray.serve")

Handler = Callable[[bytes], AsyncGenerator[bytes, None]]
_Item = tuple[int, bytes | bool | None]

# After a frame for this many calls, later replies gather for a moment, so that each client gets
# several tokens in one write. A call's first replies and its end never wait.
_CROWD = 32
_REST_S = 0.025
_PROMPT_REPLIES = 2
_BEAT_S = 1.0
_GREETING_S = 10.0
# A caller whose node has lost power acknowledges nothing. Its calls must not run on for ever.
_UNACKNOWLEDGED_MS = 60_000
_GONE = (OSError, EOFError)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[_Item]).decode


class Address(NamedTuple):
    host: str
    port: int
    secret: str


class LinkLost(ConnectionError):
    """The replica may have had the call."""


class Unreachable(LinkLost):
    """It has not."""


class _Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._waiting: list[_Item] = []
        self._due: asyncio.Handle | None = None
        self._is_late = False
        self._rests_until = 0.0
        options = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS
        writer.get_extra_info("socket").setsockopt(*options)

    def send(self, call: int, content: bytes | bool | None, *, may_wait: bool = False) -> None:
        self._waiting.append((call, content))
        if self._due is None or (self._is_late and not may_wait):
            self._schedule(self._rests_until - time.monotonic() if may_wait else 0)

    def flush(self) -> None:
        items, self._waiting = self._waiting, []
        if self._due:
            self._due.cancel()
            self._due = None
        if not self._writer.is_closing():
            frame = _encode(items)
            self._writer.writelines((len(frame).to_bytes(4), frame))
        self._rests_until = time.monotonic() + _REST_S * (len(dict(items)) >= _CROWD)

    def _schedule(self, delay_s: float) -> None:
        if self._due:
            self._due.cancel()
        loop, self._is_late = asyncio.get_running_loop(), delay_s > 0
        self._due = (
            loop.call_later(delay_s, self.flush) if delay_s > 0 else loop.call_soon(self.flush)
        )

    async def receive(self) -> list[_Item]:
        size = int.from_bytes(await self._reader.readexactly(4))
        return _decode(await self._reader.readexactly(size))

    def close(self) -> None:
        self.flush()
        self._writer.close()


class LinkServer:
    """Runs the handler for each call, and closes it when the caller cancels or is gone."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._secret = secrets.token_hex(32)
        self._server: asyncio.Server | None = None
        self._wires: set[_Wire] = set()
        self._calls = 0
        self._call_seconds = 0.0
        self._counted_from = self._counted_until = time.monotonic()

    async def listen(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._serve, host, 0, limit=1 << 20)
        return Address(host, self._server.sockets[0].getsockname()[1], self._secret)

    def mean_calls(self) -> float:
        """Since this was last asked. A sample would miss the calls that never wait."""
        self._count(0)
        mean = self._call_seconds / max(self._counted_until - self._counted_from, 1e-3)
        self._call_seconds, self._counted_from = 0.0, self._counted_until
        return mean

    async def drain(self) -> None:
        while self._calls:  # noqa: ASYNC110 (once in a replica's life)
            await asyncio.sleep(0.1)
        if self._server:
            self._server.close()
        for wire in self._wires:
            wire.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(*_GONE):
            async with asyncio.timeout(_GREETING_S):
                greeting = await reader.readexactly(len(self._secret))
            if hmac.compare_digest(greeting, self._secret.encode()):
                await self._take_calls(_Wire(reader, writer))
        writer.close()

    async def _take_calls(self, wire: _Wire) -> None:
        calls: dict[int, asyncio.Task[None]] = {}
        beat = asyncio.create_task(_beat(wire))
        self._wires.add(wire)

        def start(call: int, payload: bytes) -> None:
            def ended(_: object) -> None:
                del calls[call]
                self._count(-1)

            self._count(1)
            calls[call] = asyncio.create_task(self._answer(wire, call, payload))
            calls[call].add_done_callback(ended)

        try:
            while True:
                for call, payload in await wire.receive():
                    if isinstance(payload, bytes):
                        start(call, payload)
                    elif call in calls:
                        calls[call].cancel()
        finally:
            self._wires.remove(wire)
            for task in (beat, *calls.values()):
                task.cancel()

    async def _answer(self, wire: _Wire, call: int, payload: bytes) -> None:
        try:
            async with aclosing(self._handler(payload)) as replies:
                sent = 0
                async for reply in replies:
                    wire.send(call, reply, may_wait=sent >= _PROMPT_REPLIES)
                    sent += 1
        except Exception:
            logger.exception("A call failed")
            wire.send(call, False)
        else:
            wire.send(call, None)

    def _count(self, more: int) -> None:
        now = time.monotonic()
        self._call_seconds += self._calls * (now - self._counted_until)
        self._calls, self._counted_until = self._calls + more, now


async def _beat(wire: _Wire) -> None:
    while True:
        wire.flush()
        await asyncio.sleep(_BEAT_S)


class _Inbox:
    __slots__ = ("arrival", "items")

    def __init__(self) -> None:
        self.items: deque[bytes | bool | LinkLost | None] = deque()
        self.arrival: asyncio.Future[None] | None = None

    def put(self, item: bytes | bool | LinkLost | None) -> None:
        self.items.append(item)
        if self.arrival and not self.arrival.done():
            self.arrival.set_result(None)


class Link:
    """A caller's side. It connects at the first call, and again after a loss."""

    def __init__(self, address: Address, silent_s: float) -> None:
        """A replica that sends not even a beat for `silent_s` has lost its calls."""
        self.address = address
        self.lost_at = -float("inf")
        self._silent_s = silent_s
        self._wire: _Wire | None = None
        self._inboxes: dict[int, _Inbox] = {}
        self._unsent: dict[int, bytes] = {}
        self._serials = count()
        self._reader: asyncio.Task[None] | None = None

    @property
    def calls(self) -> int:
        return len(self._inboxes)

    async def call(self, payload: bytes) -> AsyncGenerator[bytes, None]:
        """Raises LinkLost. Closing it cancels the call."""
        call, loop = next(self._serials), asyncio.get_running_loop()
        inbox = self._inboxes[call] = _Inbox()
        if self._wire:
            self._wire.send(call, payload)
        else:
            self._unsent[call] = payload
            self._reader = self._reader or loop.create_task(self._read())
        try:
            while True:
                if not inbox.items:
                    inbox.arrival = loop.create_future()
                    await inbox.arrival
                if not isinstance(item := inbox.items.popleft(), bytes):
                    break
                yield item
        finally:
            was_sent = self._unsent.pop(call, None) is None
            if self._inboxes.pop(call, None) and was_sent and self._wire:
                self._wire.send(call, None)
        if isinstance(item, LinkLost):
            raise item
        if item is not None:
            raise RuntimeError("The call failed. Its replica's log has the cause.")

    async def _read(self) -> None:
        try:
            with suppress(*_GONE):
                async with aclosing(self._frames()) as frames:
                    async for frame in frames:
                        self._deliver(frame)
        finally:
            loss = LinkLost if self._wire else Unreachable
            for inbox in self._inboxes.values():
                inbox.put(loss())
            self._wire = self._reader = None
            self._inboxes, self._unsent, self.lost_at = {}, {}, time.monotonic()

    def _deliver(self, frame: list[_Item]) -> None:
        for call, content in frame:
            find = self._inboxes.get if isinstance(content, bytes) else self._inboxes.pop
            if inbox := find(call, None):
                inbox.put(content)

    async def _frames(self) -> AsyncGenerator[list[_Item], None]:
        host, port, secret = self.address
        async with asyncio.timeout(_GREETING_S):
            reader, writer = await asyncio.open_connection(host, port, limit=1 << 20)
        try:
            writer.write(secret.encode())
            wire = _Wire(reader, writer)
            async with asyncio.timeout(_GREETING_S):
                await wire.receive()  # Another process may have the port by now.
            self._wire = wire
            for call, payload in self._unsent.items():
                wire.send(call, payload)
            self._unsent.clear()
            while True:
                async with asyncio.timeout(self._silent_s):
                    frame = await wire.receive()
                yield frame
        finally:
            writer.transport.abort()
