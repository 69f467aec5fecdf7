"""Opens what the released main left in Redis. `write_stored.py` says how `stored.json` was made."""

import json
from base64 import b64decode
from importlib.metadata import version
from pathlib import Path

import pytest

from guiderail.deployments.settings import API_KEYS_VARIABLE
from guiderail.errors import RequestError
from guiderail.grammar_cache.cache import GrammarCache
from guiderail.grammar_cache.loader import GrammarLoader
from guiderail.grammar_cache.store import RedisStore
from tests.released.write_stored import API_KEY, BAD, CALLS, COSTLY, LIMITS, QUICK, TABLE
from tests.support.cache_cases import masks_along_a_walk
from tests.support.redis_server import RedisServer
from tests.support.replayed_api import ReplayedApi, refusal, turn_text

STORED = json.loads(Path(__file__).with_name("stored.json").read_text())
FIRST, SECOND = STORED["responses"]
SO_FAR = [
    ("user", None, ("High tide?",), []),
    ("assistant", "Look it up.", (), CALLS),
    ("tool", None, ("12:04",), []),
    ("tool", None, ("Noted.",), []),
    ("assistant", "Found.", ("At 12:04.",), []),
]

same_xgrammar = pytest.mark.skipif(
    version("xgrammar") != STORED["xgrammar"], reason="each release of xgrammar has its own keys"
)


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        for key, value in STORED["redis"]["string"].items():
            server.client.set(key, b64decode(value))
        for key, fields in STORED["redis"]["hash"].items():
            server.client.hset(key, mapping={name: b64decode(it) for name, it in fields.items()})
        for key, scores in STORED["redis"]["zset"].items():
            server.client.zadd(key, scores)
        for key in server.keys("*"):
            server.client.expire(key, 3600)
        yield server


@pytest.fixture
def api(redis, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, f"{API_KEY},another")
    api = ReplayedApi(redis_url=redis.url)
    api.http.headers["x-api-key"] = API_KEY
    return api


def said(api):
    return [
        (m.role, m.reasoning, m.content, [(c.name, json.loads(c.arguments)) for c in m.tool_calls])
        for m in api.pipeline.conversation.messages
    ]


@same_xgrammar
def test_an_engine_loads_the_compiled_grammar_and_it_gives_the_right_masks(redis):
    engine, alone = GrammarLoader(TABLE, redis.url), GrammarLoader(TABLE, None)
    assert engine.warm(10) == 2
    for constraint in (COSTLY, QUICK):
        expected = masks_along_a_walk(alone.get(constraint), seed=0)
        assert masks_along_a_walk(engine.get(constraint), seed=0) == expected
    engine.close()
    counts = RedisStore(redis.url).counts()["regex"]
    assert (counts["compiles"], counts["engine_loads"], counts["engine_compiles"]) == (1, 1, 0)


@same_xgrammar
async def test_the_service_gives_the_stored_verdicts_with_no_compiler(redis):
    cache = GrammarCache(None, redis.url, LIMITS, expiry_s=3600)
    for constraint in (COSTLY, QUICK):
        assert await cache.ensure(TABLE.digest, constraint) in STORED["redis"]["string"]
    with pytest.raises(RequestError, match="parenthesis is not closed"):
        await cache.ensure(TABLE.digest, BAD)
    await cache.close()


async def test_a_response_is_fetched_whole_and_deleted_by_its_own_key_alone(api):
    for response in (FIRST, SECOND):
        path = f"/v1/responses/{response['id']}"
        assert (await api.http.get(path, headers={"x-api-key": "another"})).status_code == 404
        assert (await api.http.get(path)).json() == response
        assert (await api.http.delete(path)).json()["deleted"]
        assert refusal(await api.http.get(path), 404) is None


async def test_a_conversation_goes_on_for_two_more_turns_without_its_first_response(api):
    await api.http.delete(f"/v1/responses/{FIRST['id']}")
    api.pipeline.output = turn_text("glm47", "Again.", "At 18:20.")

    third = (await api.responses(previous_response_id=SECOND["id"], input="And low?")).json()
    asked = [*SO_FAR, ("user", None, ("And low?",), [])]
    assert said(api) == asked

    await api.responses(previous_response_id=third["id"], input="Thanks.")
    answer = ("assistant", "Again.", ("At 18:20.",), [])
    assert said(api) == [*asked, answer, ("user", None, ("Thanks.",), [])]


async def test_an_item_is_found_by_reference(api):
    references = [{"type": "item_reference", "id": item["id"]} for item in SECOND["output"]]
    await api.responses(input=[*references, {"role": "user", "content": "Thanks."}])
    assert said(api) == [SO_FAR[-1], ("user", None, ("Thanks.",), [])]
