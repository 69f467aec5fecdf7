"""Looks into a KV directory and into /dev/shm, damages files, and kills a pool's engine."""

import os
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from guiderail.deployments.settings import ENGINE_DEPLOYMENT, engine_app
from tests.support.traffic import body, post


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


@dataclass
class Move:
    prompt_tokens: int
    cached_tokens: int
    has_same_answer: bool


def after_a_kill(cluster, model, openings):
    """Opens conversations, kills the engine that has most, and sends the next turn of those.

    Each next turn also runs under a salt, so with no cache, for an answer to compare with.
    """

    def turn(messages, **fields):
        greedy = {"temperature": 0, "max_tokens": 16, "logprobs": True}
        response = post(cluster, body(model, messages=messages, **greedy, **fields))
        return response.raise_for_status().headers["x-guiderail-replica"], response.json()

    by_replica = {}
    for opening in openings:
        messages = [{"role": "user", "content": opening}]
        replica, _ = turn(messages)
        messages += [{"role": "assistant", "content": "Noted."}, *body(model)["messages"]]
        by_replica.setdefault(replica, []).append(messages)
    victim = max(by_replica, key=lambda replica: len(by_replica[replica]))
    time.sleep(1)  # The directory is written behind a turn.
    replicas = cluster.replicas(engine_app(model), ENGINE_DEPLOYMENT)
    [actor] = [psutil.Process(one["pid"]) for one in replicas if one["replica_id"] == victim]
    for process in (*actor.children(recursive=True), actor):
        process.kill()

    moves = []
    for messages in by_replica[victim]:
        (replica, moved), (_, uncached) = turn(messages), turn(messages, cache_salt="fresh")
        assert replica != victim
        (tokens, logprobs), expected = _written(moved), _written(uncached)
        is_same = tokens == expected[0] and logprobs == pytest.approx(expected[1], abs=1e-3)
        cached = moved["usage"]["prompt_tokens_details"]["cached_tokens"]
        moves.append(Move(moved["usage"]["prompt_tokens"], cached, is_same))
    return moves


def _written(answer):
    tokens = answer["choices"][0]["logprobs"]["content"]
    assert tokens
    return [one["token"] for one in tokens], [one["logprob"] for one in tokens]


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
