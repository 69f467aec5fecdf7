"""What replicas gain from each other: compiled grammars."""

import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from benchmarks.figures import Row
from benchmarks.load import chat, first_token_ms
from benchmarks.servers import endpoint
from benchmarks.tools import COMPILE_BEHIND_S, costly_answer
from tests.support.cluster import Cluster
from tests.support.redis_server import RedisServer

Start = Callable[[dict[str, Any]], AbstractContextManager[Cluster]]


def restart(start: Start, name: str, model: dict[str, Any], rounds: int) -> Row:
    requests = [costly_answer() for _ in range(rounds)]
    waits = []
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as store:
        for _ in range(2):
            with start({"redis_url": store.url, "models": {name: model}}) as cluster:
                to = endpoint(cluster, name)
                plain_ms = min(first_token_ms(to, chat(max_tokens=2)) for _ in range(5))
                waits.append([first_token_ms(to, request) - plain_ms for request in requests])
                time.sleep(COMPILE_BEHIND_S + 2)  # engines report their uses in batches
    work = "Wait added by a costly schema after a restart"
    return Row(work, "ms", waits[1], waits[0], "its first wait", at_most=0.2)
