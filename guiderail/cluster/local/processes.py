"""Ownership of a process tree, on Linux."""

import ctypes
import os
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 3
# Redis writes its grammars and their use counts to disk when it is asked to stop.
_REDIS_GRACE_S = 20
_GIVE_UP_S = 60


def adopt_orphans() -> None:
    """Keeps a process among our descendants even when its parent dies or it starts a session."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


def reap_children() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def stop_descendants() -> None:
    """Looks again until none is left, since Ray replaces what dies."""
    asked: set[psutil.Process] = set()
    started = time.monotonic()
    while descendants := psutil.Process().children(recursive=True):
        waited = time.monotonic() - started
        if waited > _GIVE_UP_S:  # Stuck in the kernel, with SIGKILL pending.
            return
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                if process not in asked:
                    asked.add(process)
                    process.terminate()
                elif waited > (_REDIS_GRACE_S if process.name() == "redis-server" else _GRACE_S):
                    process.kill()
        time.sleep(0.1)
        reap_children()
