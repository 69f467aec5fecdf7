"""A process that imports xgrammar and builds its vocabularies once, then forks workers on demand.

Those two steps take seconds and half a gigabyte; a fork takes milliseconds and shares the memory.
"""

import ctypes
import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from guiderail.grammar_cache.compiler.protocol import FORK, Ready, Tables, framed, receive

_PR_SET_PDEATHSIG = 1


def main(control: socket.socket, parent_pid: int) -> None:
    _die_with(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the workers.

    gc.disable()
    from xgrammar import TokenizerInfo

    from guiderail.grammar_cache.compiler.worker import serve

    own_pid = os.getpid()
    vocabularies: dict[str, TokenizerInfo] = {}
    while True:
        command, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not command:
            return
        with socket.socket(fileno=descriptors[0]) as channel, suppress(EOFError, OSError):
            if command != FORK:
                vocabularies = {
                    digest: vocabularies[digest] if table is None else table.tokenizer_info()
                    for digest, table in receive(channel, Tables).by_digest.items()
                }
                gc.freeze()  # Or a worker's collector would touch, and so copy, every shared page.
                channel.sendall(framed(Ready(own_pid)))
            elif os.fork() == 0:
                try:
                    _die_with(own_pid)
                    control.close()
                    gc.enable()
                    serve(channel, vocabularies)
                finally:
                    _exit()


def _die_with(parent_pid: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        _exit()


def _exit() -> NoReturn:
    os._exit(0)  # Unloading torch takes a second, and there is nothing to save.


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    _exit()
