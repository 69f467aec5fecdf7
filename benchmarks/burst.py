"""How soon a burst that is too large for a pool hears so. Run as `python -m benchmarks.burst`."""

import asyncio
import os
import statistics
import time
import uuid
from collections import Counter
from dataclasses import replace
from urllib.parse import urlsplit

import orjson

from benchmarks.load import Endpoint, chat, session
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster

REQUESTS = 600
_ROUNDS = 3
_PROMPT = "the tide turns at noon, and a boat that waits for it leaves the harbour first. " * 100


async def burst(to: Endpoint, refusal: int) -> str:
    """Those that are admitted keep their places until every request has its status."""
    url = f"http://127.0.0.1:{to.port}/v1/chat/completions"
    headers = {"Authorization": f"Bearer {to.key}", "Content-Type": "application/json"}
    fields = {"model": to.model, "stream": True, "max_tokens": 2000, "ignore_eos": True}
    bodies = [orjson.dumps(chat(f"{uuid.uuid4()} {_PROMPT}", **fields)) for _ in range(REQUESTS)]
    async with session() as http:
        started = time.perf_counter()
        held = []

        async def ask(body: bytes) -> tuple[int, float]:
            held.append(response := await http.post(url, data=body, headers=headers))
            return response.status, time.perf_counter() - started

        answers = await asyncio.gather(*map(ask, bodies))
    statuses = Counter(status for status, _ in answers)
    waits = [seconds for status, seconds in answers if status == refusal]
    median = statistics.median(waits)
    return f"{dict(statuses)}; a {refusal}: median {median:.2f} s, at most {max(waits):.2f} s"


def main() -> None:
    with running_cluster({"models": {"tiny": {"source": str(tiny_glm())}}}) as cluster:
        to = Endpoint(urlsplit(cluster.url).port or 0, "tiny", cluster.api_key)
        # A wrong key is refused before any work of ours, so it shows what the machine can do.
        for target, refusal in [(replace(to, key="wrong"), 401), (to, 429)] * _ROUNDS:
            time.sleep(5)
            print(
                f"load {os.getloadavg()[0]:.1f}:", asyncio.run(burst(target, refusal)), flush=True
            )


if __name__ == "__main__":
    main()
