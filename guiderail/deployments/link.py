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
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from itertools import count
from typing import NamedTuple

import msgspec

logger = logging.getLogger("ray.serve")

Handler = Callable[[bytes], AsyncGenerator[bytes, None]]
_Item = tuple[int, bytes | bool | None]

_BEAT_S = 1.0
_GREETING_S = 10.0
# A caller whose node has lost power acknowledges nothing. Its calls must not run on for ever.
_UNACKNOWLEDGED_MS = 60_000
_FAILED = "The call failed. Its replica's log has the cause."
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
        options = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS
        writer.get_extra_info("socket").setsockopt(*options)

    def send(self, call: int, content: bytes | bool | None) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self.flush)
        self._waiting.append((call, content))

    def flush(self) -> None:
        items, self._waiting = self._waiting, []
        if not self._writer.is_closing():
            frame = _encode(items)
            self._writer.writelines((len(frame).to_bytes(4), frame))

    async def receive(self) -> list[_Item]:
        size = int.from_bytes(await self._reader.readexactly(4))
        return _decode(await self._reader.readexactly(size))

    def close(self) -> None:
        self.flush()
        self._writer.close()


class LinkServer:
    """Runs the handler for each call, and closes it when the caller cancels or is gone."""

    def __init__(self, handler: Handler) -> None:
        self.orphaned = 0
        """Calls whose caller vanished."""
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
            self.orphaned += len(calls)
            for task in (beat, *calls.values()):
                task.cancel()

    async def _answer(self, wire: _Wire, call: int, payload: bytes) -> None:
        try:
            async with aclosing(self._handler(payload)) as replies:
                async for reply in replies:
                    wire.send(call, reply)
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
    def __init__(self) -> None:
        self.replies: list[bytes] = []
        self.is_over = False
        self.failure: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._arrival = self._loop.create_future()
        self._rests_until = 0.0

    def arrival(self, rest_s: float) -> asyncio.Future[None]:
        self._arrival, self._rests_until = self._loop.create_future(), time.monotonic() + rest_s
        return self._arrival

    def put(self, reply: bytes) -> None:
        self.replies.append(reply)
        if len(self.replies) > 1:
            return
        if (rest_s := self._rests_until - time.monotonic()) > 0:
            self._loop.call_later(rest_s, self._wake)
        else:
            self._wake()

    def end(self, failure: Exception | None) -> None:
        self.is_over, self.failure = True, failure
        self._wake()

    def _wake(self) -> None:
        if not self._arrival.done():
            self._arrival.set_result(None)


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

    async def call(
        self, payload: bytes, rest_s: Callable[[], float] = float
    ) -> AsyncGenerator[list[bytes], None]:
        """Yields the replies that have come, which gather for `rest_s` unless the call ends.

        Raises LinkLost. Closing it cancels the call.
        """
        call, loop = next(self._serials), asyncio.get_running_loop()
        inbox = self._inboxes[call] = _Inbox()
        if self._wire:
            self._wire.send(call, payload)
        else:
            self._unsent[call] = payload
            self._reader = self._reader or loop.create_task(self._read())
        try:
            while inbox.replies or not inbox.is_over:
                if inbox.replies:
                    replies, inbox.replies = inbox.replies, []
                    yield replies
                else:
                    await inbox.arrival(rest_s())
        finally:
            was_sent = self._unsent.pop(call, None) is None
            if self._inboxes.pop(call, None) and was_sent and self._wire:
                self._wire.send(call, None)
        if inbox.failure:
            raise inbox.failure

    async def _read(self) -> None:
        try:
            with suppress(*_GONE):
                async with aclosing(self._frames()) as frames:
                    async for frame in frames:
                        self._deliver(frame)
        finally:
            loss = LinkLost if self._wire else Unreachable
            for inbox in self._inboxes.values():
                inbox.end(loss())
            self._wire = self._reader = None
            self._inboxes, self._unsent, self.lost_at = {}, {}, time.monotonic()

    def _deliver(self, frame: list[_Item]) -> None:
        for call, content in frame:
            if isinstance(content, bytes):
                if inbox := self._inboxes.get(call):
                    inbox.put(content)
            elif inbox := self._inboxes.pop(call, None):
                inbox.end(None if content is None else RuntimeError(_FAILED))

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
