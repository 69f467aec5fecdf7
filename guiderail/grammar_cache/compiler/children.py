"""The pool's hold on its processes: the fork server, and the workers forked from it."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import psutil

from guiderail.grammar_cache.compiler.protocol import (
    FORK,
    LENGTH,
    SET_TABLES,
    Message,
    Ready,
    Tables,
    framed,
)
from guiderail.grammar_cache.token_table import TokenTable

_IDLE_WORKERS = 2
_LOWEST_PRIORITY = 19
_PRIORITY_STEP = 10


class ChildDiedError(Exception):
    pass


class _Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @property
    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    def send(self, message: msgspec.Struct) -> None:
        if self.is_open:
            self._writer.write(framed(message))

    async def receive(self, kind: type[Message]) -> Message:
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return msgspec.msgpack.decode(await self._reader.readexactly(length), type=kind)
        except (EOFError, OSError):
            raise ChildDiedError from None

    def close(self) -> None:
        self._writer.close()


class Worker:
    def __init__(self, channel: _Channel, pid: int, generation: int) -> None:
        self.channel = channel
        self.generation = generation
        self._process = psutil.Process(pid)

    def cpu_seconds(self) -> float:
        try:
            times = self._process.cpu_times()
        except psutil.Error:
            raise ChildDiedError from None
        return times.user + times.system

    def lower_priority(self) -> None:
        """For good: only root could raise it again."""
        with suppress(psutil.Error, OSError):
            niceness = self._process.nice() + _PRIORITY_STEP
            for thread in self._process.threads():  # each has a priority of its own on Linux
                with suppress(ProcessLookupError):
                    os.setpriority(os.PRIO_PROCESS, thread.id, min(niceness, _LOWEST_PRIORITY))
                    # Ray starts its workers near the end of the scale; this is what lies below.
                    if niceness > _LOWEST_PRIORITY:
                        os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))

    def kill(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
        self.channel.close()


class Workers:
    """Lends out workers that hold every vocabulary. A dead fork server is started again.

    The kernel ends the fork server with the thread that started it, which is the event loop's.
    """

    def __init__(self) -> None:
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._tables: Mapping[str, TokenTable] = {}
        self._server_holds: frozenset[str] | None = None
        self._updating = asyncio.Lock()
        self._generation = 0
        self._idle: list[Worker] = []
        self._restocking: asyncio.Task[None] | None = None

    async def set_tables(self, tables: Mapping[str, TokenTable]) -> None:
        self._tables = dict(tables)
        await self._update_server()
        await self._restock()

    async def take(self, table_digest: str) -> Worker:
        if table_digest not in self._tables:
            raise ChildDiedError
        while self._idle:
            worker = self._idle.pop()
            if worker.channel.is_open:
                return worker
            worker.kill()
        server = self._server
        try:
            return await self._fork()
        except ChildDiedError:
            if self._server is server:  # Or another caller has replaced it already.
                self._stop_server()
            return await self._fork()

    def give_back(self, worker: Worker) -> None:
        self._idle.append(worker)
        if worker.generation != self._generation:
            self._idle.pop().kill()
        elif len(self._idle) > _IDLE_WORKERS:
            self._idle.pop(0).kill()

    def discard(self, worker: Worker) -> None:
        worker.kill()
        if self._server is not None and (self._restocking is None or self._restocking.done()):
            self._restocking = asyncio.create_task(self._restock())

    def discard_idle(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    def close(self) -> None:
        if self._restocking is not None:
            self._restocking.cancel()
        self._stop_server()

    async def _restock(self) -> None:
        with suppress(ChildDiedError):
            if not self._idle:
                self.give_back(await self._fork())

    async def _fork(self) -> Worker:
        await self._update_server()
        generation = self._generation
        channel, pid = await self._ask(FORK)
        try:
            return Worker(channel, pid, generation)
        except psutil.Error:
            channel.close()
            raise ChildDiedError from None

    async def _update_server(self) -> None:
        async with self._updating:
            if self._server is None or self._server[0].poll() is not None:
                self._stop_server()
                self._server = _start_server()
            if self._server_holds == frozenset(self._tables):
                return
            held = self._server_holds or frozenset()
            tables = {key: None if key in held else table for key, table in self._tables.items()}
            self._server_holds = None  # Unknown, should this be cancelled.
            channel, _ = await self._ask(SET_TABLES, Tables(tables))
            channel.close()
            self._server_holds = frozenset(tables)
            self._generation += 1
            self.discard_idle()

    async def _ask(self, command: bytes, body: Tables | None = None) -> tuple[_Channel, int]:
        if self._server is None:
            raise ChildDiedError
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                socket.send_fds(self._server[1], [command], [theirs.fileno()])
        except OSError:
            ours.close()
            raise ChildDiedError from None
        channel = _Channel(*await asyncio.open_unix_connection(sock=ours))
        try:
            if body is not None:
                channel.send(body)
            return channel, (await channel.receive(Ready)).pid
        except BaseException:
            channel.close()
            raise

    def _stop_server(self) -> None:
        self.discard_idle()
        if self._server is not None:
            (process, control), self._server, self._server_holds = self._server, None, None
            process.kill()
            control.close()
            asyncio.get_running_loop().run_in_executor(None, process.wait)


def _start_server() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    module = f"{__package__}.fork_server"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
            # A process that forks must not have threads, and these libraries would start some.
            | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
    return process, ours
