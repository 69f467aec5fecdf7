import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from guiderail.grammar_cache.compiler import pool as pool_module
from guiderail.grammar_cache.compiler.lane import OverloadedError
from guiderail.grammar_cache.compiler.pool import Capacity, CompilerPool
from guiderail.grammar_cache.compiler.protocol import Job
from guiderail.grammar_cache.records import Limits
from tests.support.cache_cases import (
    LIMITS,
    cheap,
    costly,
    ebnf,
    endless,
    eventually,
    made_up_table,
    many_rules,
    regex,
    schema,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")

SMALL = Capacity(trial_places=2, costly_places=1, costly_queue=2, turn_s=0.03, trial_s=0.06)


def compile_in(pool, constraint, limits=LIMITS, export=False):
    return pool.compile(Job("key", made_up_table().digest, constraint, limits), export=export)


async def refusal_of(pool, constraint, limits=LIMITS):
    return (await compile_in(pool, constraint, limits)).verdict.refusal


def fork_server(parent=None):
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            if any(part.endswith(".fork_server") for part in child.cmdline()):
                return child
    return None


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def demoted_workers(parent=None):
    found = []
    for worker in server.children() if (server := fork_server(parent)) else []:
        with suppress(psutil.Error, OSError):
            lower = worker.nice() > server.nice() or os.sched_getscheduler(worker.pid)
            if lower and is_alive(worker):
                found.append(worker)
    return found


@asynccontextmanager
async def running(*jobs):
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await eventually(lambda: not demoted_workers())


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (regex("(a"), "Regex parsing error at position 3: The parenthesis is not closed."),
        (ebnf("root ::= x"), 'EBNF parser error at line 1, column 10: Rule "x" is not defined'),
        (schema({"type": "thing"}), 'Unsupported type "thing"'),
        (
            ebnf("root ::= Token(99999)"),
            "Token id 99999 in the grammar is out of the vocabulary range [0, 20258)",
        ),
        (ebnf('root ::= root "a"'), "no text can match it"),
    ],
)
async def test_a_refusal_gives_the_reason_alone(workers, constraint, reason):
    refusal = await refusal_of(CompilerPool(workers), constraint)
    assert refusal == f"The grammar does not compile: {reason}"


async def test_the_deadline_kills_the_worker_and_others_go_on(workers):
    pool = CompilerPool(workers, SMALL)
    refusal = await refusal_of(pool, endless(), Limits(0.2, 4096))
    assert refusal == "The grammar takes more than the time limit of 0.2 s to compile"
    await eventually(lambda: not demoted_workers())
    assert await refusal_of(pool, cheap()) is None


async def test_the_memory_cap_refuses_one_job_only(workers):
    workers.discard_idle()
    pool, large = CompilerPool(workers), many_rules(3000)
    assert "more than 1 MB of memory" in await refusal_of(pool, large, Limits(30, 1))
    assert await refusal_of(pool, large) is None


async def test_a_cheap_grammar_overtakes_any_number_of_costly_ones(workers):
    pool = CompilerPool(workers, Capacity(2, 256, 1, 256, turn_s=0.03, trial_s=3600))
    async with running(*(compile_in(pool, endless()) for _ in range(100))) as flood:
        await asyncio.sleep(0)
        for _ in range(3):
            assert await refusal_of(pool, cheap()) is None
        assert not any(task.done() for task in flood)
        await eventually(lambda: len(fork_server().children()) <= 4)


async def test_costly_grammars_lose_priority_and_queue_within_a_bound(workers):
    pool = CompilerPool(workers, SMALL)
    async with running(*(compile_in(pool, endless()) for _ in range(5))) as flood:
        await eventually(lambda: sum(task.done() for task in flood) == 2)
        assert all(isinstance(task.exception(), OverloadedError) for task in flood if task.done())
        assert len(demoted_workers()) == 1
        assert await refusal_of(pool, cheap()) is None


async def test_a_job_that_was_set_aside_finishes_later(workers):
    pool = CompilerPool(workers, SMALL)
    assert await asyncio.gather(*(refusal_of(pool, costly()) for _ in range(3))) == [None] * 3


async def test_a_burst_of_cheap_grammars_is_served_whole(workers):
    pool = CompilerPool(workers)
    assert await asyncio.gather(*(refusal_of(pool, cheap()) for _ in range(200))) == [None] * 200


async def test_a_second_death_is_blamed_on_the_grammar(workers):
    await eventually(lambda: not demoted_workers())  # an earlier test's may still be dying
    async with running(refusal_of(CompilerPool(workers, SMALL), endless())) as (job,):
        (first,) = await eventually(demoted_workers)
        first.kill()
        (second,) = await eventually(lambda: [it for it in demoted_workers() if it != first])
        assert not job.done()
        second.kill()
        assert "crashed the compiler" in await job


async def test_a_quadratic_export_is_not_attempted(workers):
    compilation = await compile_in(CompilerPool(workers), many_rules(1000), export=True)
    assert (compilation.verdict.refusal, compilation.compiled_form) == (None, None)


@pytest.mark.parametrize("limits", [Limits(9, 1 << 20), Limits(3600, 256)], ids=["time", "memory"])
async def test_an_export_that_would_pass_a_limit_is_not_begun(workers, monkeypatch, limits):
    monkeypatch.setattr(pool_module, "_LONG_COMPILE_S", 0)
    monkeypatch.setattr(pool_module, "_WAIT_FOR_LONG", 1e9)
    compilation = await compile_in(CompilerPool(workers), many_rules(3000), limits, export=True)
    assert (compilation.verdict.refusal, compilation.compiled_form) == (None, None)


async def test_an_export_that_runs_out_of_memory_is_no_refusal(workers, monkeypatch):
    monkeypatch.setattr(pool_module, "_EXPORT_MEMORY_PER_BYTE", 0)
    monkeypatch.setattr(pool_module, "_LONG_COMPILE_S", 0)
    monkeypatch.setattr(pool_module, "_WAIT_FOR_LONG", 1e9)
    pool = CompilerPool(workers)
    compilation = await compile_in(pool, many_rules(1000), Limits(30, 64), export=True)
    assert compilation.verdict.refusal is None
    assert await compilation.compiled_form is None
    assert await refusal_of(pool, cheap()) is None


async def test_the_death_of_the_fork_server_fails_no_job(workers):
    pool = CompilerPool(workers)
    async with running(*(refusal_of(pool, it) for it in (costly(), cheap(), cheap()))) as jobs:
        await asyncio.sleep(0)
        fork_server().kill()
        assert await asyncio.gather(*jobs) == [None] * 3


PARENT = """
import asyncio
from guiderail.grammar_cache.compiler.pool import CompilerPool
from guiderail.grammar_cache.compiler.protocol import Job
from tests.support.cache_cases import LIMITS, endless, made_up_table

async def main(table=made_up_table()):
    pool = CompilerPool()
    await pool.set_tables({table.digest: table})
    await pool.compile(Job("key", table.digest, endless(), LIMITS), export=False)

asyncio.run(main())
"""


async def test_no_child_outlives_a_killed_parent(pytestconfig):
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PARENT, cwd=pytestconfig.rootpath, stdin=subprocess.DEVNULL
    )
    try:
        await eventually(lambda: demoted_workers(parent.pid), seconds=120)
        children = psutil.Process(parent.pid).children(recursive=True)
    finally:
        parent.kill()
        await parent.wait()
    assert len(children) >= 2
    await eventually(lambda: not any(map(is_alive, children)), seconds=10)
