"""Child processes for work on a huge request, which on a thread would still pause every stream.

One copy of a 127 MiB string holds the interpreter for 0.1 s, and decoding makes many. Bytes pass
through a pipe without that lock.
"""

import asyncio
import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar, TypeVarTuple

import psutil

from guiderail import limits
from guiderail.errors import RequestError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# With two, one client's minutes of token counting keep no other huge request waiting.
_threads = ThreadPoolExecutor(2, "huge-requests")
_idle: list[subprocess.Popen[bytes]] = []
# Each holds up to a whole body in memory.
_places = threading.Semaphore(32)

_KEPT_UP_TO_BYTES = 1024 * limits.MIB
_NICENESS = 5
_MESSAGE_CHARACTERS = 2000


async def in_child(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Returns or raises what `work` does. All that passes, `work` included, is pickled."""
    if not _places.acquire(blocking=False):
        raise RequestError("Too many huge requests are waiting", code="overloaded", status=429)
    at_work: list[subprocess.Popen[bytes]] = []
    exchange = _threads.submit(_exchange, partial(work, *arguments), at_work)
    exchange.add_done_callback(lambda _: _places.release())
    try:
        succeeded, result = await asyncio.wrap_future(exchange)
    except asyncio.CancelledError:
        with suppress(IndexError):
            at_work.pop().kill()
        raise
    if not succeeded:
        raise result
    value: T = result
    return value


def end_idle_children() -> None:
    while child := _idle_child():
        _threads.submit(_end, child)


def _idle_child() -> subprocess.Popen[bytes] | None:
    with suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _end(child)
        return child
    return None


def _end(child: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), child:
        child.kill()


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _exchange(job: object, at_work: list[subprocess.Popen[bytes]]) -> Any:
    """A child stays for the next job, with its tokenizers, unless it has grown large.

    Whoever takes it out of `at_work` decides its fate, so a caller that leaves can kill it.
    """
    child = _idle_child() or subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert child.stdin
    assert child.stdout
    keep = False
    at_work.append(child)
    try:
        _send(job, child.stdin)
        outcome = pickle.load(child.stdout)
        with suppress(IndexError):
            keep = psutil.Process(at_work.pop().pid).memory_info().rss <= _KEPT_UP_TO_BYTES
        return outcome
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise ChildProcessError("The child process died, perhaps for want of memory") from error
    finally:
        (_idle.append if keep else _end)(child)


def _outcome(work: Callable[[], Any]) -> tuple[bool, Any]:
    try:
        return True, work()
    except RequestError as error:  # It may quote a huge value.
        message, param = error.message[:_MESSAGE_CHARACTERS], error.param
        param = param and param[:_MESSAGE_CHARACTERS]
        return False, RequestError(message, param=param, code=error.code, status=error.status)
    except Exception:
        return False, RuntimeError(traceback.format_exc())


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the replies.
    os.nice(_NICENESS)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.disable()  # It would walk a body's millions of values again and again.
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            _send(_outcome(pickle.load(sys.stdin.buffer)), replies)
            gc.collect()


if __name__ == "__main__":
    _serve()
