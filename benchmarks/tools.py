"""Tools and grammars: where the cluster should be faster."""

import asyncio
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

from benchmarks.chat import tokens_in_a_round
from benchmarks.figures import Row, alternate
from benchmarks.load import (
    Body,
    Endpoint,
    ask,
    chat,
    first_token_ms,
    read_prompt,
    run,
    session,
    tokenize,
    tokens_per_s,
)
from benchmarks.servers import Pair
from tests.support.cluster import write_config

Tools = list[dict[str, Any]]

_SETTINGS: dict[str, Any] = {
    "room_name": {"enum": ["living room", "kitchen", "master bedroom"]},
    "operating_mode": {"enum": ["heating", "cooling", "automatic"]},
    "fan_enabled": {"type": "boolean"},
}
THERMOSTAT = {
    "type": "function",
    "function": {
        "name": "set_thermostat",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": _SETTINGS,
            "required": list(_SETTINGS),
            "additionalProperties": False,
        },
    },
}
# For work that a server does behind a request, which must not fall into the next measurement.
_SETTLE_S = 0.5
COMPILE_BEHIND_S = 2.5
"""By then the grammar service has compiled a costly answer that did not wait for it."""
_PROBES = 10
_PROBE_PAUSE_S = 0.05
_schema_numbers = itertools.count()


def unseen(tools: Tools) -> Tools:
    """The tools as strict ones, under names that no cache holds."""
    suffix = uuid.uuid4().hex[:4]
    functions = [tool["function"] for tool in tools]
    return [
        {"type": "function", "function": one | {"name": f"{one['name']}_{suffix}", "strict": True}}
        for one in functions
    ]


def costly_answer() -> Body:
    """Each call has other lengths, since xgrammar's compiler remembers rules that it has seen."""
    extra = next(_schema_numbers)
    lengths = {"title": 300 + extra, "text": 2000 + extra}
    strings = {name: {"type": "string", "maxLength": most} for name, most in lengths.items()}
    schema = {"type": "object", "properties": strings, "required": list(strings)}
    answer = {"type": "json_schema", "json_schema": {"name": "note", "schema": schema}}
    return chat(max_tokens=2, response_format=answer)


def warm_up(pair: Pair) -> None:
    """Each server sets its compiler up at the first grammar, which no row should count."""
    for to in (pair.ours, pair.peer):
        run(to, [chat(max_tokens=2, tools=unseen([THERMOSTAT])) for _ in range(3)])


def fits(to: Endpoint, tools: Tools) -> bool:
    """With room to spare, since the peer spells a prompt in its own way."""
    prompt = tokenize(to, chat(tools=unseen(tools)))
    return bool(prompt["count"] < 0.9 * prompt["max_model_len"])


def unseen_tools(pair: Pair, toolsets: list[Tools]) -> Iterator[Row]:
    """A set is a round, and is sent once: the peer's compiler remembers the rules of its tools."""

    def added_ms(waiting: Iterator[Tools], to: Endpoint) -> float:
        request = chat(max_tokens=1, tools=unseen(next(waiting)))
        read_prompt(to, request)
        time.sleep(_SETTLE_S)
        unseen_ms = first_token_ms(to, request | {"tool_choice": "auto"})
        # The same prompt without a tool grammar comes second, as it would check the schemas.
        waits = []
        for _ in range(2):
            time.sleep(_SETTLE_S)
            waits.append(first_token_ms(to, request | {"tool_choice": "none"}))
        return unseen_ms - min(waits)

    def waits(sets: list[Tools]) -> list[list[float]]:
        sides = (partial(added_ms, iter(sets), to) for to in (pair.ours, pair.peer))
        return alternate(len(sets), *sides)

    for _, group in itertools.groupby(sorted(toolsets, key=len), key=_size_class):
        sets = list(group)
        work = f"Wait added by {len(sets[0])} to {len(sets[-1])} unseen strict tools"
        yield Row(work, "ms", *waits(sets), at_most=0.2)
    yield Row("Wait added by those sets again, under new names", "ms", *waits(toolsets))


def _size_class(tools: Tools) -> int:
    return (len(tools) >= 20) + (len(tools) >= 50)


def bystander(pair: Pair) -> Iterator[Row]:
    idle: dict[Endpoint, list[float]] = {pair.ours: [], pair.peer: []}

    async def waits_during_a_compile(to: Endpoint) -> list[float]:
        async with session() as http:
            costly = asyncio.create_task(ask(http, to, costly_answer()))
            waits = []
            while not (await asyncio.wait([costly], timeout=_PROBE_PAUSE_S))[0]:
                waits.append(1000 * (await ask(http, to, chat(max_tokens=2))).first_token_s)
            costly.result()
            return waits

    def busy_ms(to: Endpoint) -> float:
        idle[to].append(median(first_token_ms(to, chat(max_tokens=2)) for _ in range(9)))
        waits: list[float] = []
        for _ in range(_PROBES):  # A quick compile has room for few of them.
            if len(waits) < _PROBES:
                waits += asyncio.run(waits_during_a_compile(to))
                time.sleep(COMPILE_BEHIND_S)
        return sorted(waits)[len(waits) * 9 // 10]

    ours, peer = pair.alternate(busy_ms)
    work = "First token during another's costly compile, 90th percentile"
    yield Row(work, "ms", ours, idle[pair.ours], "idle", at_most=2)
    yield Row(work, "ms", ours, peer)


def forced_calls(pair: Pair, peer_name: str = "vllm serve") -> Row:
    named = {"type": "function", "function": {"name": "set_thermostat"}}
    fields = {"tools": [THERMOSTAT], "tool_choice": named, "parallel_tool_calls": False}

    # The tool is in the text too, for a template that would show the peer's model none.
    shown = f"You can call this tool: {json.dumps(THERMOSTAT)}"
    tokens: dict[Endpoint, float] = {}

    def request(room: str) -> Body:
        user = {"role": "user", "content": f"Heat the {room}, with the fan on."}
        return chat(max_tokens=200, messages=[{"role": "system", "content": shown}, user], **fields)

    def calls_per_s(to: Endpoint) -> float:
        replies, seconds = run(to, map(request, _SETTINGS["room_name"]["enum"]))
        if any(reply.finish_reason == "length" for reply in replies):
            raise RuntimeError(f"a call of {'ours' if to == pair.ours else peer_name} did not end")
        tokens[to] = median(reply.usage["completion_tokens"] for reply in replies)
        return len(replies) / seconds

    calls_per_s(pair.ours), calls_per_s(pair.peer)
    ours, peer = pair.alternate(calls_per_s)
    work = (
        f"Forced calls of {tokens[pair.ours]} tokens (peer: {tokens[pair.peer]}), {pair.ours.model}"
    )
    return Row(work, "calls/s", ours, peer, peer_name, at_least=1.5)


def grammar_cost(pair: Pair, tools: Tools) -> Row:
    """`tool_grammar` changes in place, so one engine serves both sides."""
    length = tokens_in_a_round(pair.ours)
    request = chat(tools=tools, max_tokens=length, min_tokens=length)
    original = pair.cluster.config

    def apply(config: dict[str, Any]) -> None:
        pair.cluster.cli("apply", write_config(pair.cluster.state_dir, config))

    def speed(level: str) -> float:
        config = pair.cluster.config
        model = config["models"][pair.ours.model]
        if model.get("tool_grammar", "full") != level:
            model["tool_grammar"] = level
            apply(config)
            time.sleep(4 * _SETTLE_S)
        run(pair.ours, [request | {"max_tokens": 2, "min_tokens": 0}])
        return tokens_per_s(pair.ours, [request] * 2, streams=1)

    full, off = alternate(pair.rounds, lambda: speed("full"), lambda: speed("off"))
    apply(original)
    work = f"Under the default tool grammar, {pair.ours.model}"
    return Row(work, "tokens/s", full, off, "grammar off", at_least=0.97)
