import subprocess
import sys
import time

import psutil
import pytest

from tests.support.checkpoints import tiny_glm

# As in vLLM: the executor class is an argument of a spawned process, which then starts workers.
SPAWNER = """
import multiprocessing, subprocess, time
from guiderail.deployments.engine.core.process import guarded

def core(executor_class):
    assert executor_class is dict
    subprocess.Popen(["sleep", "600"])
    print("started", flush=True)
    time.sleep(600)

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=core, args=(guarded(dict),)).start()
    time.sleep(600)
"""
REPLICA = """
import asyncio, sys
from tests.support.engines import running_engine

async def main():
    with running_engine(sys.argv[1], tensor_parallel=2):
        print("started", flush=True)
        await asyncio.sleep(600)

asyncio.run(main())
"""


def survivors_of_a_sigkill(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as parent:
        try:
            assert b"started\n" in iter(parent.stdout.readline, b"")
            descendants = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
        assert len(descendants) >= 2
        deadline = time.monotonic() + 20
        while (alive := list(filter(is_alive, descendants))) and time.monotonic() < deadline:
            time.sleep(0.05)
    for process in alive:
        process.kill()
    return alive


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_core_that_is_still_starting_ends_with_its_replica(tmp_path):
    (tmp_path / "spawner.py").write_text(SPAWNER)
    assert survivors_of_a_sigkill(tmp_path / "spawner.py") == []


@pytest.mark.slow
def test_no_process_of_a_running_engine_outlives_its_replica():
    assert survivors_of_a_sigkill("-c", REPLICA, tiny_glm()) == []
