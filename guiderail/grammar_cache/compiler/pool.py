"""Decides which compile runs when, and ends those that take too much.

Nothing tells a cheap grammar from a costly one but compiling it. So every job starts on trial,
newest first, and gives its place to a newer job after a short turn. A job that outlasts its trial
is costly: it goes on at low priority in a lane of its own, or is killed and queues for that lane.
"""

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from guiderail.grammar_cache.compiler.children import ChildDiedError, Worker, Workers
from guiderail.grammar_cache.compiler.lane import Lane
from guiderail.grammar_cache.compiler.protocol import Export, ExportOrder, Job, Message, Verdict
from guiderail.grammar_cache.token_table import TokenTable

_WATCH_EVERY_S = 0.02

# How long a request waits for an export, as a multiple of the compile that its engine is spared.
# A long compile there also slows the engine's other requests, so more is spent to spare it.
_LONG_COMPILE_S = 0.1
_WAIT_FOR_LONG = 2.0
_WAIT_FOR_SHORT = 0.5

_EXPORT_MEMORY_PER_BYTE = 20
_CRASHED = (
    "The grammar crashed the compiler: it is nested too deeply, or needs more than {} MB of memory"
)


@dataclass(frozen=True)
class Capacity:
    trial_places: int = 4
    trial_queue: int = 256
    costly_places: int = 4
    costly_queue: int = 32
    turn_s: float = 0.1
    trial_s: float = 0.5


@dataclass(frozen=True)
class Compilation:
    verdict: Verdict
    compiled_form: asyncio.Task[bytes | None] | None = None
    """Still being made, in the worker that compiled. Cancelling it frees that worker."""
    worth_waiting_for: bool = False
    """Whether a request is better off waiting for that form than having its engine compile."""


class _DisplacedError(Exception):
    pass


@dataclass
class _Run:
    job: Job
    arrival: int
    worker: Worker
    lane: Lane
    costly: bool = False


class CompilerPool:
    """Belongs to one event loop, and never blocks it."""

    def __init__(self, workers: Workers | None = None, capacity: Capacity | None = None) -> None:
        self._capacity = capacity = capacity or Capacity()
        self._trial = Lane(capacity.trial_places, capacity.trial_queue)
        self._costly = Lane(capacity.costly_places, capacity.costly_queue)
        self._arrivals = itertools.count()
        self._workers = workers or Workers()

    async def set_tables(self, tables: Mapping[str, TokenTable]) -> None:
        """Returns once a worker stands ready with these vocabularies, given by digest."""
        await self._workers.set_tables(tables)

    async def compile(self, job: Job, *, export: bool) -> Compilation:
        """Raises OverloadedError for a full queue, and ChildDiedError if no worker will start."""
        arrival = next(self._arrivals)
        costly = died_before = False
        while True:
            run = await self._start(job, arrival, costly)
            try:
                return await self._attempt(run, export)
            except _DisplacedError:
                pass
            except TimeoutError:
                limit_s = job.limits.timeout_s
                refusal = f"The grammar takes more than the time limit of {limit_s:g} s to compile"
                return Compilation(Verdict(limit_s, refusal))
            except ChildDiedError:
                # One death may have any cause. A second, in a fresh worker, is the grammar's.
                self._workers.discard_idle()
                if died_before:
                    return Compilation(Verdict(0, _CRASHED.format(job.limits.memory_mb)))
                died_before = True
            costly = run.costly

    def close(self) -> None:
        self._workers.close()

    async def _start(self, job: Job, arrival: int, costly: bool) -> _Run:
        lane = self._costly if costly else self._trial
        await lane.enter(arrival if costly else -arrival)
        try:
            worker = await self._workers.take(job.table_digest)
        except BaseException:
            lane.leave()
            raise
        if costly:
            worker.lower_priority()
        return _Run(job, arrival, worker, lane, costly)

    def _end(self, run: _Run, *, reusable: bool) -> None:
        # A worker that ran a costly job has lost its priority for good.
        if reusable and not run.costly:
            self._workers.give_back(run.worker)
        else:
            self._workers.discard(run.worker)
        run.lane.leave()

    async def _watch(self, run: _Run, kind: type[Message], *, optional: bool = False) -> Message:
        """Awaits the worker's reply. `optional` work stops as soon as its lane has a queue."""
        started_s = run.worker.cpu_seconds()
        reply = asyncio.create_task(run.worker.channel.receive(kind))
        try:
            while not (await asyncio.wait([reply], timeout=_WATCH_EVERY_S))[0]:
                spent_s = run.worker.cpu_seconds() - started_s
                if spent_s > run.job.limits.timeout_s:
                    raise TimeoutError
                if optional and run.lane.has_waiting:
                    raise _DisplacedError
                if not run.costly:
                    self._judge_trial(run, spent_s)
            return reply.result()
        finally:
            reply.cancel()

    def _judge_trial(self, run: _Run, spent_s: float) -> None:
        if spent_s > self._capacity.trial_s:
            run.costly = True
            if not self._costly.try_enter():
                raise _DisplacedError
            run.worker.lower_priority()
            run.lane = self._costly
            self._trial.leave()
        elif spent_s > self._capacity.turn_s and self._trial.is_wanted_before(-run.arrival):
            raise _DisplacedError

    async def _attempt(self, run: _Run, export: bool) -> Compilation:
        try:
            run.worker.channel.send(run.job)
            verdict = await self._watch(run, Verdict)
        except BaseException:
            self._end(run, reusable=False)
            raise
        limits = run.job.limits
        multiple = _WAIT_FOR_LONG if verdict.compile_s > _LONG_COMPILE_S else _WAIT_FOR_SHORT
        worth_waiting_for = verdict.export_s <= verdict.compile_s * multiple
        wanted = (
            export
            and verdict.refusal is None
            and (worth_waiting_for or run.costly)
            and verdict.export_s < limits.timeout_s
            and verdict.export_bytes * _EXPORT_MEMORY_PER_BYTE < limits.memory_mb << 20
        )
        run.worker.channel.send(ExportOrder(wanted))
        if not wanted:
            self._end(run, reusable=True)
            return Compilation(verdict)
        form = asyncio.create_task(self._export(run, optional=not worth_waiting_for))
        form.add_done_callback(
            lambda _: self._end(run, reusable=not form.cancelled() and run.worker.channel.is_open)
        )
        return Compilation(verdict, form, worth_waiting_for)

    async def _export(self, run: _Run, *, optional: bool) -> bytes | None:
        try:
            return (await self._watch(run, Export, optional=optional)).packed
        except (_DisplacedError, TimeoutError, ChildDiedError):
            run.worker.kill()
            return None
