"""Made `stored.json`: what the released code leaves in Redis for some grammars and responses.

Run it only from a checkout of the release, with that checkout first on PYTHONPATH:

    python PATH/TO/write_stored.py > PATH/TO/stored.json
"""

import asyncio
import base64
import itertools
import json
import os
import string
import tempfile

from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.grammar_cache.records import Limits
from guiderail.grammar_cache.token_table import TokenTable

LIMITS = Limits(timeout_s=30, memory_mb=4096)
_WORDS = ["".join(word).encode() for word in itertools.product(string.ascii_lowercase, repeat=3)]
TABLE = TokenTable(
    (*(bytes([byte]) for byte in range(256)), b"<call>", b"<end>", *_WORDS),
    control_ids=frozenset({256, 257}),
    stop_ids=(257,),
)
COSTLY = Constraint(ConstraintType.REGEX, Syntax.REGEX, "[a-y ]{2,30}!")
QUICK = Constraint(ConstraintType.FULL_ASSISTANT_EBNF, Syntax.EBNF, 'root ::= Token(256) "tide"')
BAD = Constraint(ConstraintType.REGEX, Syntax.REGEX, "(tide")

API_KEY = "sk-released"
TOOLS = [{"type": "function", "name": "tide_table"}, {"type": "custom", "name": "note"}]
CALLS = [("tide_table", {"port": "Brest"}), ("note", {"input": "marée 🌊"})]


async def _store_grammars(redis_url):
    from guiderail.grammar_cache.cache import GrammarCache
    from guiderail.grammar_cache.compiler.pool import CompilerPool

    pool = CompilerPool()
    await pool.set_tables({TABLE.digest: TABLE})
    cache = GrammarCache(pool, redis_url, LIMITS, expiry_s=3600)
    for constraint in (COSTLY, QUICK, BAD):
        await asyncio.gather(cache.ensure(TABLE.digest, constraint), return_exceptions=True)
    await cache.settle()
    await cache.close()
    pool.close()


async def _store_responses(redis_url):
    from tests.support.replayed_api import ReplayedApi, turn_text

    os.environ["GUIDERAIL_API_KEYS"] = API_KEY
    api, headers = ReplayedApi(redis_url=redis_url), {"x-api-key": API_KEY}
    api.pipeline.output = turn_text("glm47", "Look it up.", "", CALLS)
    first = (await api.responses(input="High tide?", tools=TOOLS, headers=headers)).json()
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}
        for call, output in zip(first["output"][1:], ("12:04", "Noted."), strict=True)
    ]
    api.pipeline.output = turn_text("glm47", "Found.", "At 12:04.")
    second = await api.responses(previous_response_id=first["id"], input=results, headers=headers)
    return [first, second.json()]


def _contents(client):
    def text(value):
        return base64.b64encode(value).decode()

    readers = {
        "string": lambda key: text(client.get(key)),
        "hash": lambda key: {name.decode(): text(it) for name, it in client.hgetall(key).items()},
        "zset": lambda key: {
            it.decode(): n for it, n in client.zrange(key, 0, -1, withscores=True)
        },
    }
    contents = {kind: {} for kind in readers}
    for key in sorted(client.keys()):
        kind = client.type(key).decode()
        contents[kind][key.decode()] = readers[kind](key)
    return contents


async def _main():
    from importlib.metadata import version

    from tests.support.redis_server import RedisServer

    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        await _store_grammars(redis.url)
        responses = await _store_responses(redis.url)
        stored = {"xgrammar": version("xgrammar"), "redis": _contents(redis.client)}
    print(json.dumps(stored | {"responses": responses}, indent=1))


if __name__ == "__main__":
    asyncio.run(_main())
