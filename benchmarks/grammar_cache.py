"""What the grammar cache costs and saves: `python -m benchmarks.grammar_cache`.

Runs the service's cache, an engine's loader and a real Redis, without Ray or a model's weights.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

from guiderail.deployments.preprocessor.preparation import constrain
from guiderail.grammar_cache.cache import GrammarCache
from guiderail.grammar_cache.compiler.pool import CompilerPool
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.grammar_cache.loader import GrammarLoader
from guiderail.grammar_cache.records import Limits
from guiderail.parsers.dialects.chat.decoder import decode_chat
from guiderail.parsers.registry import load_family
from tests.support.model_files import glm_files
from tests.support.redis_server import RedisServer

OPENER = Constraint(ConstraintType.REGEX, Syntax.REGEX, "opens the connection")


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def made_up_tools(count):
    def parameters(n):
        return record(
            **{
                f"path_{n}": {"type": "string"},
                f"limit_{n}": {"type": "integer", "minimum": 1, "maximum": 100 + n},
                "mode": {"enum": ["read", "write", f"mode_{n}"]},
                "tags": {"type": "array", "items": {"type": "string"}},
            }
        )

    return [
        {"type": "function", "function": {"name": f"tool_{n}", "parameters": parameters(n)}}
        for n in range(count)
    ]


COSTLY = record(
    **{mark: {"type": "string", "pattern": f"^[a-z {mark}]{{1,12}}$"} for mark in "012345"}
)
SMALL = record(name={"type": "string"}, age={"type": "integer"})
TAG = {
    "type": "tag",
    "begin": "<person>",
    "content": {"type": "json_schema", "json_schema": SMALL},
    "end": "</person>",
}
KINDS = {
    "regex, a date": {"regex": r"\d{4}-\d\d-\d\d"},
    "regex, 40 letters": {"regex": "[a-z ]{1,40}"},
    "ebnf, sums": {"ebnf": 'root ::= term ("+" term)*\nterm ::= [0-9]+ | "(" root ")"'},
    "json_schema, small": {"json_schema": json.dumps(SMALL)},
    "structural_tag": {"structural_tag": json.dumps({"type": "structural_tag", "format": TAG})},
}


def constraint_of(family, fields):
    body = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]} | fields
    return constrain(family, decode_chat(body).generation.prompts[0], "full")


@asynccontextmanager
async def service(table, redis_url):
    pool = CompilerPool()
    await pool.set_tables({table.digest: table})
    cache = GrammarCache(pool, redis_url, Limits(timeout_s=120, memory_mb=4096), expiry_s=3600)
    try:
        yield cache
    finally:
        await cache.close()
        pool.close()


async def service_wait(cache, table, constraint):
    started = time.perf_counter()
    await cache.ensure(table.digest, constraint)
    return time.perf_counter() - started


def engine_wait(table, redis_url, constraint, warm_keys=0, quick=False):
    """On a new engine. Without a Redis, that is the time to compile there."""
    with closing(GrammarLoader(table, redis_url)) as engine:
        engine.warm(warm_keys)
        engine.get(OPENER)
        started = time.perf_counter()
        engine.get(constraint, quick=quick)
        return time.perf_counter() - started


async def measure_kind(cache, table, constraint, rounds):
    unseen_s = await service_wait(cache, table, constraint)
    await cache.settle()
    quick = cache.is_quick(constraint.key(table.digest))
    pairs = [
        (
            engine_wait(table, cache.redis_url, constraint, quick=quick),
            engine_wait(table, None, constraint),
        )
        for _ in range(rounds)
    ]
    seen_s, compile_s = map(statistics.median, zip(*pairs, strict=True))
    return {
        "service_unseen_s": unseen_s,
        "engine_seen_s": seen_s,
        "engine_compile_s": compile_s,
        "ratio": seen_s / compile_s,
    }


async def measure_all(family, kinds, rounds, redis_url):
    table, costly = (
        family.vocabulary.table,
        constraint_of(family, {"json_schema": json.dumps(COSTLY)}),
    )
    async with service(table, redis_url) as cache:
        await cache.ensure(table.digest, OPENER)
        rows = {
            name: await measure_kind(cache, table, constraint_of(family, fields), rounds)
            for name, fields in kinds.items()
        }
        row = rows["json_schema, costly"] = await measure_kind(cache, table, costly, rounds=1)
    first_s = row["service_unseen_s"] + row["engine_seen_s"]
    restart = {"first_s": first_s}
    async with service(table, redis_url) as cache:
        for name, warm_keys in (("warmed", 64), ("not_warmed", 0)):
            wait_s = await service_wait(cache, table, costly)
            wait_s += engine_wait(table, redis_url, costly, warm_keys)
            restart |= {f"{name}_s": wait_s, f"{name}_ratio": wait_s / first_s}
    return {"vocabulary": len(table.tokens), "kinds": rows, "restart": restart}


def measure(source=None, toolsets=None, rounds=9):
    """Wall times in seconds. `toolsets` maps a name to a list of tools."""
    toolsets = toolsets or {"made-up": made_up_tools(20)}
    kinds = KINDS | {
        f"{len(tools)} tools, {name}": {"tools": tools} for name, tools in toolsets.items()
    }
    family = load_family(str(source or glm_files()))
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        return asyncio.run(measure_all(family, kinds, rounds, redis.url))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", help="a model's folder or hub name; default: the test GLM")
    parser.add_argument("--toolsets", type=Path, help='JSON lines of {"id": ..., "tools": [...]}')
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    lines = options.toolsets.read_text().splitlines() if options.toolsets else []
    toolsets = {line["id"]: line["tools"] for line in map(json.loads, lines)}
    result = measure(options.source, toolsets, options.rounds)

    print(f"{result['vocabulary']:,} tokens; times in ms\n")
    print("| Grammar | Service, unseen | Engine, seen | Engine compiles | Seen / compiles |")
    print("|---|---|---|---|---|")
    for name, row in result["kinds"].items():
        *times, ratio = row.values()
        print(f"| {name} | {' | '.join(f'{1000 * s:,.1f}' for s in times)} | {ratio:.2f} |")
    restart = result["restart"]
    print(f"\nThe costly schema first added {1000 * restart['first_s']:,.0f} ms. After a restart:")
    for name in ("warmed", "not_warmed"):
        wait_ms, ratio = 1000 * restart[f"{name}_s"], restart[f"{name}_ratio"]
        print(f"  {name.replace('_', ' ')}: {wait_ms:,.1f} ms, {ratio:.4f} of that")


if __name__ == "__main__":
    main()
