"""Short requests beside another tenant's flood of long ones, and what they cost the pool."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import aiohttp
import orjson

from benchmarks.figures import Row, alternate
from benchmarks.load import Body, Endpoint, chat, session

KEYS = "sk-flood flood\nsk-short short\n"
PLACES = {"max_queued": 8, "engine": {"max_num_seqs": 8}}
_FLOODERS, _LONG_TOKENS, _SHORT_TOKENS = 32, 600, 8
_FILL_S, _SHORT_REQUESTS, _BETWEEN_S = 3, 20, 0.5


@dataclass
class _Round:
    tokens: int = 0
    seconds: list[float] = field(default_factory=list)
    """Of each short request that was served, to its end."""

    async def ask(self, http: aiohttp.ClientSession, to: Endpoint, tokens: int) -> bool:
        body: Body = chat(model=to.model, max_tokens=tokens, ignore_eos=True)
        body |= {"stream": True, "return_token_ids": True}
        url = f"http://127.0.0.1:{to.port}/v1/chat/completions"
        async with http.post(url, json=body, headers={"x-api-key": to.key}) as response:
            if response.status == 429:
                return False
            response.raise_for_status()
            async for line in response.content:
                for choice in orjson.loads(line[6:])["choices"] if line[:7] == b"data: {" else ():
                    self.tokens += len(choice.get("token_ids") or ())
        return True

    async def tokens_per_s(self, flood: Endpoint, short: Endpoint | None) -> float:
        async def pour() -> None:
            while True:
                if not await self.ask(http, flood, _LONG_TOKENS):
                    await asyncio.sleep(1)

        async def one_short(to: Endpoint, after_s: float) -> None:
            await asyncio.sleep(after_s)
            started = time.perf_counter()
            if await self.ask(http, to, _SHORT_TOKENS):
                self.seconds.append(time.perf_counter() - started)

        async with session() as http, asyncio.TaskGroup() as tasks:
            flooders = [tasks.create_task(pour()) for _ in range(_FLOODERS)]
            await asyncio.sleep(_FILL_S)
            before, started = self.tokens, time.perf_counter()
            times = [number * _BETWEEN_S for number in range(_SHORT_REQUESTS)]
            shorts = [one_short(short, after_s) for after_s in times] if short else []
            await asyncio.gather(asyncio.sleep(_SHORT_REQUESTS * _BETWEEN_S), *shorts)
            rate = (self.tokens - before) / (time.perf_counter() - started)
            for flooder in flooders:
                flooder.cancel()
        return rate


def beside_a_flood(to: Endpoint, rounds: int) -> Iterator[Row | str]:
    flood, short = replace(to, key="sk-flood"), replace(to, key="sk-short")
    shared, unshared = _Round(), _Round()
    rates = alternate(
        rounds,
        lambda: asyncio.run(shared.tokens_per_s(flood, short)),
        lambda: asyncio.run(_Round().tokens_per_s(flood, None)),
    )
    yield Row("A flood and short requests", "tokens/s", *rates, "the flood alone", at_least=0.9)
    yield _summary("another tenant", shared.seconds, rounds * _SHORT_REQUESTS)
    asyncio.run(unshared.tokens_per_s(flood, flood))
    yield _summary("the flood's own tenant", unshared.seconds, _SHORT_REQUESTS)


def _summary(who: str, seconds: list[float], sent: int) -> str:
    served = f"Short requests of {who}: {len(seconds)} of {sent} served"
    if len(seconds) < 2:
        return f"{served}."
    tenths = statistics.quantiles(seconds, n=10, method="inclusive")
    times = f"median {tenths[4]:.2f} s, nine in ten {tenths[8]:.2f} s, longest {max(seconds):.2f} s"
    return f"{served}; {times}."
