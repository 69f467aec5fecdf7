"""Looks into a KV directory and into /dev/shm, and damages files."""

import os
import random
from contextlib import suppress
from pathlib import Path

import psutil


def files_in(directory):
    return sorted(Path(directory).glob("*/?/*.kv"))


def bytes_in(directory):
    """As `du` counts them."""
    total = 0
    for folder, folders, files in os.walk(directory):
        for name in folders + files:
            with suppress(FileNotFoundError):
                total += os.lstat(Path(folder, name)).st_blocks * 512
    return total


def most_bytes_in(directory, writers):
    """At one instant. A count beside running writers would add up files that never coexisted."""
    processes = [psutil.Process(writer.pid) for writer in writers]
    for process in processes:
        process.suspend()
    try:
        while any(process.status() != psutil.STATUS_STOPPED for process in processes):
            os.sched_yield()
        return bytes_in(directory)
    finally:
        for process in processes:
            process.resume()


def host_tiers_in_shm():
    return set(Path("/dev/shm").glob("vllm_offload_*"))


def _rewrite(change):
    def damage(paths):
        for path in paths:
            path.write_bytes(change(path.read_bytes()))

    return damage


def _exchange(paths):
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(content)


DAMAGES = {
    "zeroed": _rewrite(lambda content: bytes(len(content))),
    "cut": _rewrite(lambda content: content[: len(content) // 2]),
    "grown": _rewrite(lambda content: content + b"\0"),
    "one bit": _rewrite(lambda content: bytes([content[0] ^ 1]) + content[1:]),
    "noise": _rewrite(lambda content: random.Random(0).randbytes(len(content))),
    "another block's": _exchange,
}
