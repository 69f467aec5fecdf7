"""What the largest inputs cost: images, a million tokens, and a long stored conversation."""

import asyncio
import json
import multiprocessing
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import Any

import redis

from benchmarks import huge
from benchmarks.figures import Row
from benchmarks.load import post
from benchmarks.servers import endpoint
from benchmarks.sharing import Start
from guiderail.deployments.messages import Admitted, EngineRequest
from guiderail.parsers.conversation import PlainPrompt
from tests.support.checkpoints import idle_model, tiny_k3
from tests.support.engines import request_for, running_engine
from tests.support.model_files import family_of
from tests.support.redis_server import RedisServer

_MILLION = 1_000_000
_TURNS = 200
_TURN_BYTES = 2000


def beside_images(start: Start, rounds: int) -> Iterator[Row]:
    """The front takes the model for one that reads images. Its engine refuses them undecoded."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(shutil.copytree(tiny_k3(), folder, dirs_exist_ok=True), "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"vision_config": {}}))
        with (
            start({"models": {"k3": {"source": folder}}}) as cluster,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender,
        ):
            to = endpoint(cluster, "k3")
            huge.wait_ms(sender, None, to)  # An engine's first steps are slow.
            yield from huge.beside_idle(sender, list(huge.IMAGES), to, rounds)


def stored_conversation(start: Start) -> Row:
    def held_mb(client: redis.Redis) -> float:
        kinds = ("guiderail:response:*", "guiderail:turns:*")
        keys = [key for kind in kinds for key in client.scan_iter(kind)]
        return sum(client.memory_usage(key, samples=0) for key in keys) / 1e6

    held, last = [], None
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(folder) as store,
        redis.Redis.from_url(store.url) as client,
        start(
            {"redis_url": store.url, "models": {"idle": {"source": str(idle_model())}}}
        ) as cluster,
    ):
        to = endpoint(cluster, "idle")
        for turn in range(1, _TURNS + 1):
            body = {"input": huge.prose(_TURN_BYTES), "max_output_tokens": 1}
            last = post(to, "/v1/responses", body | {"previous_response_id": last})["id"]
            if turn % (_TURNS // 2) == 0:
                held.append([held_mb(client)])
    work = f"Redis memory for a stored conversation of {_TURNS} turns of 2 KB"
    return Row(work, "MB", held[1], held[0], "half of them", at_most=2.2)


def admission(rounds: int) -> Row:
    """An engine replica by itself. Its streams wait for the longest turn of its event loop."""
    context = _MILLION + 1000
    settings = {
        "max_model_len": context,
        "hf_overrides": {"max_position_embeddings": context},
        "kv_cache_memory_bytes": 2 << 30,
    }

    def request(tokens: int) -> EngineRequest:
        prompt = PlainPrompt(tuple(random.choices(range(1000, 40_000), k=tokens)))
        return request_for(family_of(idle_model()), prompt, max_tokens=1)

    async def pauses() -> list[list[float]]:
        beside_the_table = {"VLLM_LOGGING_STREAM": "ext://sys.stderr"}
        with running_engine(idle_model(), engine=settings, env=beside_the_table) as engine:
            return [
                [await _longest_turn_ms(engine, request(tokens)) for _ in range(rounds)]
                for tokens in (_MILLION // 10, _MILLION)
            ]

    tenth, whole = asyncio.run(pauses())
    work = "Longest pause of an engine's streams while it admits a million tokens"
    return Row(work, "CPU ms", whole, tenth, "a tenth", at_most=11)


async def _longest_turn_ms(engine: Any, request: EngineRequest) -> float:
    async def admit() -> None:
        async with aclosing(engine.generate(request)) as replies:
            if not isinstance(reply := await anext(replies), Admitted):
                raise RuntimeError(f"the prompt was not admitted: {reply}")

    admitting, longest = asyncio.create_task(admit()), 0.0
    while not admitting.done():
        started = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - started)
    await admitting
    return 1000 * longest
