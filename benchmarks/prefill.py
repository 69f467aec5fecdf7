"""How steady a stream stays while long prompts arrive, with a prefill pool and without."""

import asyncio
import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import mean
from typing import Any

from benchmarks.figures import Row
from benchmarks.growth import text_of
from benchmarks.load import Endpoint, ask, chat, session
from benchmarks.servers import endpoint
from tests.support.cluster import Cluster
from tests.support.traffic import loads

_PROMPT_WORDS, _PROMPTS = 1200, 2


def models(model: dict[str, Any]) -> dict[str, Any]:
    return {"apart": model | {"prefill": {"min_new_tokens": _PROMPT_WORDS // 2}}, "alone": model}


def bystander(cluster: Cluster, rounds: int) -> Iterator[Row]:
    def computed(name: str) -> int:
        return sum(load["prompt_tokens"]["computed"] for load in loads(cluster, name))

    figures: dict[str, list[tuple[float, ...]]] = {"apart": [], "alone": []}
    for index in range(1 + rounds):
        for name in list(figures)[:: -1 if index % 2 else 1]:
            before = computed(name)
            waits = asyncio.run(_waits_ms(endpoint(cluster, name)))
            figures[name].append((*waits, computed(name) - before))
    works = [
        (f"Longest gap in a stream while {_PROMPTS} long prompts arrive", "ms"),
        ("First token of those prompts", "ms"),
        ("Prompt tokens that the stream's engine computes meanwhile", "tokens"),
    ]
    for column, (work, unit) in enumerate(works):
        # In the first round, engines take their first steps and meet.
        sides = ([one[column] for one in side[1:]] for side in figures.values())
        yield Row(work, unit, *sides, "without `prefill`")


async def _waits_ms(to: Endpoint) -> tuple[float, float]:
    """The stream's longest gap, and the prompts' mean time to a first token."""
    url = f"http://127.0.0.1:{to.port}/v1/chat/completions"
    headers = {"Authorization": f"Bearer {to.key}"}
    endless = chat(model=to.model, stream=True, max_tokens=7000, ignore_eos=True, logprobs=True)

    async def prompts() -> list[float]:
        bodies = [chat(text_of(_PROMPT_WORDS), max_tokens=1) for _ in range(_PROMPTS)]
        return [(await ask(http, to, body)).first_token_s for body in bodies]

    async with (
        session() as http,
        http.post(url, json=endless, headers=headers, raise_for_status=True) as stream,
    ):
        for _ in range(5):
            await stream.content.readany()
        asking, times = asyncio.create_task(prompts()), [time.perf_counter()]
        while not asking.done():
            if not await stream.content.readany():
                raise RuntimeError("the stream ended before the prompts")
            times.append(time.perf_counter())
    return 1000 * max(b - a for a, b in pairwise(times)), 1000 * mean(asking.result())
