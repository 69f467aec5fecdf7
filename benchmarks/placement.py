"""Where conversations run: rules compared in simulation, and our own on real engines.

A trace has one JSON line for each turn, a session's in order: `session`, `think_s`, `input_length`,
`output_length`, `keep` (tokens that repeat the turn before), and `shared` (tokens that all
sessions of its `group` open with).
"""

import argparse
import asyncio
import gzip
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

from benchmarks.figures import Row
from benchmarks.growth import text_of
from benchmarks.load import Endpoint, ask, chat, session
from benchmarks.simulated_pool import INFINITE, OURS, RULES, Load, Session, simulate

_USERS = 12
_PLOTTED_USERS = (4, 8, 12, 16, 20)
_TURNS, _OPENING_WORDS, _TURN_WORDS = 8, 2000, 100


def read_trace(path: Path) -> list[Session]:
    sessions = defaultdict(list)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        for turn in map(json.loads, lines):
            sessions[turn["session"]].append(turn)
    return list(sessions.values())


def simulated(sessions: Sequence[Session], sizes: Sequence[int] = (8, 64)) -> Iterator[Row]:
    for size in sizes:
        outcomes = {rule: simulate(sessions, rule, Load(size, _USERS)) for rule in RULES}
        ours = outcomes.pop(OURS)
        for rule, other in outcomes.items():
            least, most = (1 - 1 / other.cached_percent, 2) if rule == INFINITE else (None, None)
            cached = [ours.cached_percent], [other.cached_percent]
            waits = [mean(ours.first_token_s)], [mean(other.first_token_s)]
            where = f"{size} simulated replicas"
            yield Row(f"Cached prompt tokens, {where}", "%", *cached, rule, at_least=least)
            yield Row(f"Mean first token, {where}", "s", *waits, rule, at_most=most)


def plot_against_users(sessions: Sequence[Session], path: Path, size: int = 8) -> None:
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for rule in RULES:
        outcomes = [simulate(sessions, rule, Load(size, users)) for users in _PLOTTED_USERS]
        axes.plot(_PLOTTED_USERS, [mean(one.first_token_s) for one in outcomes], "o-", label=rule)
    axes.set(yscale="log", xticks=_PLOTTED_USERS, ylabel="Mean time to first token, s")
    axes.set_xlabel(f"Users a replica, on {size} simulated replicas")
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.legend()
    figure.savefig(path, dpi=100)


def live(to: Endpoint, kv_tokens: int, rounds: int) -> Iterator[Row | str]:
    """As many conversations at once as fill three quarters of the pool's cache by their end."""
    _, _, final_tokens = asyncio.run(_converse(to, 1))
    count = round(0.75 * kv_tokens / final_tokens)
    totals = [asyncio.run(_converse(to, count)) for _ in range(rounds)]
    found = [100 * cached / computed for cached, computed, _ in totals]
    work = "Earlier turns' tokens found in the cache, 3 replicas and 2 ingresses"
    yield Row(work, "%", found, [100] * rounds, "all of them", at_least=0.98)
    yield f"Live placement: {count} conversations filled {totals[0][2] / kv_tokens:.0%} of the KV."


async def _converse(to: Endpoint, count: int) -> tuple[int, int, int]:
    """The tokens that were cached, those that earlier turns computed, and those held at the end."""

    async def converse() -> tuple[int, int, int]:
        messages, prompts, cached = [], [], 0
        for turn in range(_TURNS):
            words = text_of(_TURN_WORDS if turn else _OPENING_WORDS)
            messages.append({"role": "user", "content": words})
            usage = (await ask(http, to, chat(max_tokens=4, messages=messages))).usage
            messages.append({"role": "assistant", "content": "Noted."})
            prompts.append(usage["prompt_tokens"])
            cached += usage["prompt_tokens_details"]["cached_tokens"]
            await asyncio.sleep(random.random() / 2)
        return cached, sum(prompts[:-1]), prompts[-1]

    # A connection for each turn, so that a conversation passes through both ingresses.
    async with session(keep_alive=False) as http:
        totals = await asyncio.gather(*(converse() for _ in range(count)))
    cached, computed, held = map(sum, zip(*totals, strict=True))
    return cached, computed, held


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Plots first-token time against users.")
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    plot_against_users(read_trace(options.trace), options.picture)
