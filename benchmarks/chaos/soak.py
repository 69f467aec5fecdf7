"""The same load with no fault and no rest, while the memory of each kind of process is watched."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import median

import psutil

from benchmarks.chaos.cases import Case, with_unseen_grammar
from benchmarks.chaos.client import Client
from benchmarks.chaos.faults import Server
from benchmarks.chaos.rounds import Round, answer, cases_for
from benchmarks.load import chat, run, session
from guiderail import limits
from guiderail.grammar_cache.loader import MEMORY_BYTES

MOST_GROWTH, MOST_GROWTH_MB = 0.03, 8
"""Memory is flat if it grows by no more than one of these."""
_SAMPLES = 100
# Somewhat less than an unseen grammar takes in an engine.
_GRAMMAR_BYTES = 260_000

Memory = dict[str, float]


def fill_bounded_stores(server: Server) -> None:
    """The engines' grammars and the requests' records, whose filling would look like a leak."""
    grammars = len(server.processes()["engine"]) * MEMORY_BYTES // _GRAMMAR_BYTES
    # Each in a conversation of its own, so that they spread over the engines.
    spread = (with_unseen_grammar(1) | {"messages": chat()["messages"]} for _ in range(grammars))
    run(server.to, spread, streams=16)
    run(server.to, [chat("Hello.", max_tokens=1)] * (limits.KEPT_RECORDS - grammars), streams=64)


async def soak(server: Server, seconds: float, result: Round) -> list[Memory]:
    until, samples = time.monotonic() + seconds, []

    async def repeat(case: Case) -> None:
        while time.monotonic() < until:
            result.answers.append(await answer(case, Client(http, server.to)))

    async with session() as http, asyncio.TaskGroup() as load:
        for case in cases_for(server):
            load.create_task(repeat(case))
        while time.monotonic() < until:
            samples.append({kind: _megabytes(some) for kind, some in server.processes().items()})
            await asyncio.sleep(seconds / _SAMPLES)
    return samples


def growth(samples: Sequence[Memory]) -> Iterator[tuple[str, float, float, bool]]:
    """Each kind, its median in the second fifth and in the last, and whether that is flat."""
    fifth = max(1, len(samples) // 5)
    for kind in sorted(samples[0]):
        early, late = (
            median(sample.get(kind, 0) for sample in some)
            for some in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        yield kind, early, late, late - early <= max(MOST_GROWTH * early, MOST_GROWTH_MB)


def _megabytes(processes: list[psutil.Process]) -> float:
    """Resident, without the pages of files, which come and go with the machine's cache."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total / 1e6
