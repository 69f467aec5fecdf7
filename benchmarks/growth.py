"""CPU and memory outside the engine: per request, per token, and as the work grows tenfold."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import psutil
import redis

from benchmarks.figures import Row
from benchmarks.load import Endpoint, chat, run
from benchmarks.tools import Tools, unseen
from guiderail.deployments.settings import FRONT_APP, engine_app
from tests.support.cluster import Cluster

_WORDS = "tide harbour moon current anchor vessel chart depth wind swell buoy channel".split()  # noqa: SIM905


@dataclass(frozen=True)
class Cost:
    cpu_s: Counter[str]
    """By part, less what the part uses when idle."""
    peak_mb: float

    @property
    def total_ms(self) -> float:
        return 1000 * sum(self.cpu_s.values())


class Meter:
    """Watches the processes that a request passes through, but for vLLM's EngineCore."""

    def __init__(self, cluster: Cluster, model: str) -> None:
        def replicas(app: str, deployment: str) -> list[psutil.Process]:
            return [psutil.Process(one["pid"]) for one in cluster.replicas(app, deployment)]

        self._parts = {
            "HAProxy": [one for one in cluster.processes() if one.name() == "haproxy"],
            "Ingress": replicas(FRONT_APP, "Ingress"),
            "Preprocessor": replicas(FRONT_APP, "Preprocessor"),
            "Grammar service": replicas(FRONT_APP, "GrammarService"),
            "Engine replica": replicas(engine_app(model), "Engine"),
        }
        self._last_seen: dict[str, dict[int, float]] = {part: {} for part in self._parts}
        before = self._cpu_s()
        time.sleep(10)
        self._idle = {part: (used - before[part]) / 10 for part, used in self._cpu_s().items()}

    def cost(self, work: Callable[[], object]) -> Cost:
        before, started, peak = self._cpu_s(), time.monotonic(), self.memory_mb()
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            while not working.done():
                peak = max(peak, self.memory_mb())
                self._cpu_s()
                time.sleep(0.05)
            working.result()
        seconds, after = time.monotonic() - started, self._cpu_s()
        used = {part: after[part] - before[part] - self._idle[part] * seconds for part in after}
        return Cost(Counter(used), peak)

    def memory_mb(self) -> float:
        processes = [process for part in self._parts.values() for process in part]
        return sum(process.memory_info().rss for process in processes) / 1e6

    def _cpu_s(self) -> dict[str, float]:
        """A compiler's child that has ended keeps the time that it was last seen with."""
        for part, processes in self._parts.items():
            if part == "Grammar service":
                processes = [*processes, *(c for one in processes for c in one.children(True))]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    self._last_seen[part][process.pid] = sum(process.cpu_times()[:2])
        return {part: sum(seen.values()) for part, seen in self._last_seen.items()}


def text_of(tokens: int) -> str:
    return " ".join(random.choices(_WORDS, k=tokens))


def tenfold(meter: Meter, to: Endpoint, tools: Tools, rounds: int) -> Iterator[Row]:
    def prompt(scale: int) -> object:
        # Too long for the context, but under the million tokens past it at which counting stops.
        return run(to, [chat(text_of(90_000 * scale), max_tokens=1) for _ in range(4)], status=400)

    def tool_set(scale: int) -> object:
        tenths = [tools[start :: 10 // scale] for start in range(10 // scale)]
        run(to, [chat(max_tokens=1, tools=unseen(tenths[i % len(tenths)])) for i in range(10)])
        return time.sleep(2)  # The grammar service compiles behind the requests.

    def output(scale: int) -> object:
        return run(to, [chat(max_tokens=200 * scale, ignore_eos=True)])

    def streams(scale: int) -> object:
        bodies = [chat(max_tokens=100, ignore_eos=True) for _ in range(6 * scale)]
        return run(to, bodies, streams=len(bodies))

    works = {
        "prompt, to 900,000 words": prompt,
        f"tools, to {len(tools)}": tool_set,
        "output, to 2,000 tokens": output,
        "streams, to 60": streams,
    }
    for name, work in works.items():
        costs = [
            [meter.cost(lambda: work(scale)) for scale in (1, 10)]  # noqa: B023 (called at once)
            for _ in range(rounds)
        ]
        for unit, field in (("CPU ms", "total_ms"), ("peak MB", "peak_mb")):
            small, large = ([getattr(pair[i], field) for pair in costs] for i in (0, 1))
            yield Row(f"Ten times the {name}", unit, large, small, "a tenth", at_most=11)


def long_run(meter: Meter, to: Endpoint, tools: Tools) -> Row:
    def memory_after_requests() -> float:
        run(to, [chat(max_tokens=4, tools=tools) for _ in range(1000)], streams=8)
        return meter.memory_mb()

    early, *_, late = (memory_after_requests() for _ in range(5))
    return Row("Memory after 5,000 requests", "MB", [late], [early], "after 1,000", at_most=1.03)


def unit_costs(meter: Meter, cluster: Cluster, to: Endpoint, tools: Tools) -> str:
    """A table of each part's CPU, from which a cluster is sized."""
    history = [{"role": role, "content": text_of(100)} for role in ("user", "assistant") * 15]

    def agent_turn() -> dict[str, object]:
        request = chat(max_tokens=1, tools=tools)
        return request | {"messages": history + request["messages"]}

    def per(count: int, work: Callable[[], object]) -> dict[str, float]:
        costs = [meter.cost(work) for _ in range(3)]
        return {part: median(one.cpu_s[part] for one in costs) / count for part in costs[0].cpu_s}

    prompt_tokens = run(to, [agent_turn()])[0][0].usage["prompt_tokens"]
    short = per(200, lambda: run(to, [chat(max_tokens=1) for _ in range(200)], streams=8))
    with redis.Redis.from_url(cluster.redis_url) as store:
        commands = store.info()["total_commands_processed"]
        agent = per(200, lambda: run(to, [agent_turn() for _ in range(200)], streams=8))
        commands = store.info()["total_commands_processed"] - commands
    answers = [chat(max_tokens=400, ignore_eos=True) for _ in range(16)]
    token = per(16 * 400, lambda: run(to, answers, streams=16))
    lines = [
        f"| CPU | ms a short request | ms an agent turn ({prompt_tokens:,} tokens, "
        f"{len(tools)} tools) | µs a token |\n|---|---|---|---|"
    ]
    for part in short:
        values = (1e3 * short[part], 1e3 * agent[part], 1e6 * token[part])
        lines.append(f"| {part} | {' | '.join(f'{max(value, 0):.1f}' for value in values)} |")
    return "\n".join([*lines, f"\nRedis commands for each agent turn: {commands / 600:.2f}"])
