"""What a server costs outside vLLM's EngineCore, on a model so small that the engine is idle."""

import json
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import psutil

from benchmarks.figures import Row, number
from benchmarks.load import Body, Endpoint, chat, run

STREAMS = 128
_TOKENS = 300
_SHORT_REQUESTS = 1000
_TURNS = 16
_MESSAGES = 300
_IDLE_S = 8
# Ray's agent takes in a process's metrics up to two seconds late.
_SETTLE_S = 2.2
_PARTS = {
    "haproxy": "HAProxy",
    ":Ingress": "Ingress",
    ":Preprocessor": "Preprocessor",
    ":Engine": "Engine replica",
    "redis-server": "Redis",
}
_WORDS = "tide harbour moon current anchor vessel chart depth wind swell buoy channel".split()  # noqa: SIM905


@dataclass(frozen=True)
class Cost:
    """Of one unit of work."""

    cpu_s: Mapping[str, float]
    """By part, less what the part uses when idle."""
    seconds: float

    @property
    def total_s(self) -> float:
        return sum(self.cpu_s.values())


class Server:
    def __init__(self, to: Endpoint) -> None:
        self.to = to
        root = psutil.Process(to.pid)
        titles = {one: " ".join(one.cmdline()) for one in (root, *root.children(recursive=True))}
        self._parts = {
            process: next((part for sign, part in _PARTS.items() if sign in title), "The rest")
            for process, title in titles.items()
            if not title.startswith(("VLLM::EngineCore", "VLLM::Worker"))
        }
        self._seen: dict[psutil.Process, float] = {}
        before = self._cpu_s()
        time.sleep(_IDLE_S)
        self.idle = {part: (used - before[part]) / _IDLE_S for part, used in self._cpu_s().items()}

    def cost(self, work: Callable[[], int]) -> Cost:
        """`work` says how many units it did."""
        before, started = self._cpu_s(), time.monotonic()
        units, seconds = work(), time.monotonic() - started
        time.sleep(_SETTLE_S)
        after, watched_s = self._cpu_s(), time.monotonic() - started
        used = {part: after[part] - before[part] - self.idle[part] * watched_s for part in after}
        # Ray's timers cost less on a busy machine than on an idle one, which is no gain of ours.
        each = {part: max(0, cpu_s) / units for part, cpu_s in used.items()}
        return Cost(each, seconds / units)

    def _cpu_s(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for process, part in self._parts.items():
            with suppress(psutil.NoSuchProcess):
                self._seen[process] = sum(process.cpu_times()[:2])
            totals[part] += self._seen.get(process, 0)
        return totals


def many_streams(to: Endpoint) -> int:
    bodies = [chat(max_tokens=_TOKENS, ignore_eos=True, temperature=1) for _ in range(STREAMS)]
    return sum(reply.usage["completion_tokens"] for reply in run(to, bodies, STREAMS)[0])


def short_requests(to: Endpoint) -> int:
    return len(run(to, [chat(max_tokens=1) for _ in range(_SHORT_REQUESTS)], streams=16)[0])


class Conversation:
    """An agent's: calls and their results, of about 110,000 tokens in all."""

    def __init__(self, tools: list[Body]) -> None:
        self._random, self._tools = random.Random(0), tools
        self._messages: list[Body] = [{"role": "user", "content": self._text(200)}]
        while len(self._messages) < _MESSAGES - _TURNS:
            self._messages += self._exchange(len(self._messages))
        self.tokens = 0
        """In the middle of a run."""

    def turns(self, to: Endpoint, runs: int = 1) -> int:
        """Each turn adds a new call and its result. Each run goes on from the same history."""
        for _ in range(runs):
            bodies, messages = [], self._messages
            for _ in range(_TURNS):
                messages = messages + self._exchange(len(messages))
                bodies.append(chat(max_tokens=1, tools=self._tools) | {"messages": messages})
            self.tokens = run(to, bodies)[0][_TURNS // 2].usage["prompt_tokens"]
        return runs * _TURNS

    def _exchange(self, position: int) -> list[Body]:
        call_id, name = f"call_{position}", self._tools[0]["function"]["name"]
        function = {"name": name, "arguments": json.dumps({"room": self._text(10)})}
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": self._text(50), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": self._text(640)},
        ]

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=words))


def costs(
    servers: Mapping[str, Server], rounds: int, work: Callable[[Endpoint], int]
) -> dict[str, list[Cost]]:
    """The order flips every round, so that drift favours none."""
    measured: dict[str, list[Cost]] = {name: [] for name in servers}
    for index in range(rounds):
        for name, server in list(servers.items())[:: -1 if index % 2 else 1]:
            measured[name].append(server.cost(lambda: work(server.to)))  # noqa: B023 (called at once)
    return measured


def rows(
    work: str,
    unit: str,
    measured: Mapping[str, list[Cost]],
    of: Callable[[Cost], float],
    **target: float,
) -> Iterator[Row]:
    """The first server is ours, and the target is against the second."""
    (_, ours), *peers = ((name, list(map(of, one))) for name, one in measured.items())
    for index, (name, peer) in enumerate(peers):
        yield Row(work, unit, ours, peer, name, **({} if index else target))


def by_part(work: str, unit: str, scale: float, measured: list[Cost]) -> str:
    parts = {part: median(one.cpu_s[part] for one in measured) for part in measured[0].cpu_s}
    shown = (f"{part} {number(scale * cpu_s)}" for part, cpu_s in sorted(parts.items()))
    return f"{work}, by part ({unit}): {', '.join(shown)}"


def tokens_and_requests(ends: Mapping[str, Endpoint], rounds: int) -> Iterator[Row | str]:
    for to in ends.values():
        many_streams(to)
    time.sleep(_SETTLE_S)
    servers = {name: Server(to) for name, to in ends.items()}
    idle = (f"{name} {sum(server.idle.values()):.2f}" for name, server in servers.items())
    yield f"Idle, in cores, which the rows leave out: {', '.join(idle)}"
    tokens, ours = costs(servers, rounds, many_streams), next(iter(ends))
    work = f"A token, at {STREAMS} streams"
    yield from rows(work, "CPU µs", tokens, lambda cost: 1e6 * cost.total_s, at_most=1.0)
    yield from rows("Speed there", "tokens/s", tokens, lambda cost: 1 / cost.seconds, at_least=0.9)
    yield by_part(work, "CPU µs", 1e6, tokens[ours])
    short, work = costs(servers, rounds, short_requests), "A short request"
    yield from rows(work, "CPU ms", short, lambda cost: 1e3 * cost.total_s, at_most=1.5)
    yield by_part(work, "CPU ms", 1e3, short[ours])


def long_turns(ends: Mapping[str, Endpoint], rounds: int, tools: list[Body]) -> Iterator[Row | str]:
    talk = Conversation(tools)
    for to in ends.values():
        talk.turns(to)
    servers, ours = {name: Server(to) for name, to in ends.items()}, next(iter(ends))
    # A turn takes the peers long enough to time in fewer.
    turns = costs(servers, rounds, lambda to: talk.turns(to, 6 if to == ends[ours] else 1))
    work = f"One more turn of {talk.tokens:,} tokens in {_MESSAGES} messages"
    yield from rows(work, "CPU ms", turns, lambda cost: 1e3 * cost.total_s, at_most=0.07)
    yield by_part(work, "CPU ms", 1e3, turns[ours])
