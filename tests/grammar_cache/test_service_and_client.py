"""The two deployment classes, joined by a handle that calls the service in this process."""

import asyncio

import pytest
import pytest_asyncio
from msgspec.structs import replace
from ray.exceptions import ActorUnavailableError
from ray.serve.exceptions import BackPressureError

from guiderail.deployments import messages
from guiderail.deployments.grammar_service import client as grammar_client
from guiderail.deployments.grammar_service import deployment as grammar_service
from guiderail.deployments.grammar_service.client import GrammarClient
from guiderail.deployments.grammar_service.deployment import GrammarService
from guiderail.deployments.preprocessor.deployment import Preprocessor
from guiderail.errors import RequestError
from guiderail.grammar_cache.compiler.pool import CompilerPool
from guiderail.parsers.dialects.tools import custom_tool
from guiderail.parsers.registry import load_family
from tests.support.cache_cases import cheap, costly, eventually, regex
from tests.support.grammars import answer, chat, family, taking, tool
from tests.support.model_files import smollm2_files

pytestmark = pytest.mark.asyncio(loop_scope="session")


class Method:
    deployment_name = "GrammarService"

    def __init__(self, target):
        self.target = target
        self.calls = 0
        self.faults = []
        self.open = asyncio.Event()
        self.open.set()

    def remote(self, *arguments):
        self.calls += 1
        return asyncio.create_task(self._call(arguments))

    async def _call(self, arguments):
        await self.open.wait()
        if self.faults:
            raise self.faults.pop()
        return await self.target(*arguments)


class Handle:
    def __init__(self, service):
        self.service = service
        self.compile, self.stats = Method(service.compile), Method(service.stats)


@pytest.fixture(scope="module")
def digest():
    return load_family(str(smollm2_files())).vocabulary.table.digest


@pytest.fixture
def config(redis):
    return {"models": {"small": {"source": str(smollm2_files())}}, "redis_url": redis.url}


@pytest_asyncio.fixture(loop_scope="session")
async def handle(shared_workers, config, monkeypatch):
    monkeypatch.setattr(grammar_service, "CompilerPool", lambda: CompilerPool(shared_workers))
    service = GrammarService()
    await service.reconfigure(config)
    yield Handle(service)
    await service._cache.close()


@pytest.fixture
def ensure(handle, digest):
    client = GrammarClient(handle)
    return lambda constraint, model="small": client.ensure("request", model, digest, constraint)


async def error_of(call):
    with pytest.raises(RequestError) as caught:
        await call
    return caught.value


async def test_callers_share_one_call_and_a_known_key_needs_none(handle, ensure, redis, digest):
    constraint = cheap()
    leaver, *others = (asyncio.create_task(ensure(constraint)) for _ in range(5))
    await asyncio.sleep(0)
    leaver.cancel()
    await asyncio.gather(*others)
    assert redis.keys("guiderail:grammar:*") == [constraint.key(digest)]
    await ensure(constraint)
    assert handle.compile.calls == 1
    assert (await handle.service.stats())["regex"]["compiles"] == 1


async def test_a_bad_grammar_is_a_400_every_time(ensure):
    for _ in range(2):
        error = await error_of(ensure(regex("(a")))
        assert (error.status, error.param, error.code) == (400, None, "invalid_grammar")


async def test_a_key_in_use_returns_to_an_emptied_redis_behind_the_request(
    handle, ensure, redis, digest, monkeypatch
):
    monkeypatch.setattr(grammar_client, "RECHECK_S", 0)
    constraint = cheap()
    await ensure(constraint)
    redis.client.flushall()
    handle.compile.open.clear()
    await ensure(constraint)
    handle.compile.open.set()
    await eventually(lambda: redis.client.exists(constraint.key(digest)))


async def test_a_lost_replica_is_retried_and_a_full_one_is_a_429(handle, ensure):
    handle.compile.faults = [ActorUnavailableError("gone", None)]
    await ensure(cheap())
    assert handle.compile.calls == 2
    handle.compile.faults = [BackPressureError(1, 1)]
    assert (await error_of(ensure(cheap()))).status == 429


async def test_a_slow_service_is_awaited_and_an_absent_one_is_a_503(handle, ensure, monkeypatch):
    monkeypatch.setattr(grammar_client, "REPLACEMENT_WAIT_S", 0.6)
    handle.compile.open.clear()
    slow = asyncio.create_task(ensure(cheap()))
    await eventually(lambda: handle.stats.calls > 3)
    assert not slow.done()
    handle.stats.open.clear()
    assert (await error_of(slow)).status == 503


async def test_a_model_added_in_place_is_served_beside_one_that_cannot_load(
    handle, ensure, config, tmp_path, digest
):
    for _ in range(2):
        await handle.service.reconfigure(config | {"models": {}})
    early = asyncio.create_task(ensure(cheap()))
    await eventually(lambda: handle.compile.calls > 1)

    config["models"]["broken"] = {"source": str(tmp_path)}
    await handle.service.reconfigure(config)
    await early
    broken = GrammarClient(handle).ensure("request", "broken", "its digest", cheap())
    assert (await error_of(broken)).status == 503


async def test_limits_and_redis_change_in_place(handle, ensure, config, redis):
    changed = config | {"redis_url": redis.url[:-1] + "1", "grammars": {"compile_timeout_s": 0.05}}
    await handle.service.reconfigure(changed)
    assert "0.05 s" in (await error_of(ensure(regex(".{0,100}")))).message
    assert list(redis.client.info("keyspace")) == ["db1"]


async def test_engines_are_told_which_grammars_are_not_worth_a_look_in_redis(ensure, monkeypatch):
    monkeypatch.setattr("guiderail.grammar_cache.cache._QUICK_S", 0.04)  # far from both
    quick, slow = cheap(), costly()
    assert [await ensure(one) for one in (quick, slow, quick)] == [True, False, True]


async def test_a_cheap_tool_grammar_is_compiled_behind_the_request(handle, ensure, redis, digest):
    constraint = family("smollm2").constraint(chat(tool(taking({"type": "integer"}))), "full")
    handle.compile.open.clear()
    assert await ensure(constraint)
    handle.compile.open.set()
    await eventually(lambda: redis.client.exists(constraint.key(digest)))
    assert (await handle.service.stats())["full_assistant_ebnf"]["compiles"] == 1


async def test_a_grammar_that_only_seemed_cheap_is_refused_from_then_on(handle, digest):
    client = GrammarClient(handle)
    broken = replace(regex("(a"), estimated_s=0.01)
    await client.ensure("request", "small", digest, broken)
    await eventually(lambda: not client._calls)
    assert (await error_of(client.ensure("request", "small", digest, broken))).status == 400


async def test_many_limits_on_strings_and_a_clients_own_grammar_wait_for_a_verdict():
    counted = [taking({"type": "string", "pattern": f"^[^{mark}]{{1,30}}$"}) for mark in "!?#%"]
    tools = [tool(schema, f"f{n}", strict=True) for n, schema in enumerate(counted)]
    turns = chat(*tools), chat(tool({}), answer=answer("regex", "a"))
    assert not any(family("smollm2").constraint(turn, "full").is_cheap(30) for turn in turns)


async def prepared_in_a_hurry(handle, config, turn, fallback):
    """Only `fallback` gets time to compile, so that no verdict hangs on the machine's speed."""
    digest = family("smollm2").vocabulary.table.digest
    await handle.service._cache.ensure(digest, fallback)
    config["grammars"] = {"compile_timeout_s": 0.001}
    await handle.service.reconfigure(config)
    preprocessor = Preprocessor(handle)
    await preprocessor.reconfigure(config)
    request = messages.encode(messages.PrepareRequest("request", "small", turn))
    return messages.prepare_replies.decode(await preprocessor.prepare(request))


async def test_a_refused_tool_grammar_falls_back_to_the_native_form(handle, config):
    counted = {f"p{n}": {"type": "string", "pattern": f"^[^{n}]{{1,30}}$"} for n in range(4)}
    turn = chat(tool({"properties": counted}, strict=True))
    names = family("smollm2").constraint(turn, "names")

    prepared = await prepared_in_a_hurry(handle, config, turn, names)

    assert (await handle.service.stats())["full_assistant_ebnf"]["refusals"] == 1
    assert prepared.constraint == names


@pytest.mark.parametrize(
    ("odd", "unenforced"),
    [("start: /(?=a)b/", ["odd"]), ("start: /[^a]{1,100}[^b]{1,100}/", ["plain", "odd"])],
    ids=["inexpressible", "too costly"],
)
async def test_a_lark_grammar_that_cannot_be_enforced_is_named_and_fails_no_request(
    handle, config, odd, unenforced
):
    form = {"type": "grammar", "syntax": "lark"}
    tools = [
        custom_tool({"name": name, "format": form | {"definition": definition}}, "tools")
        for name, definition in {"plain": 'start: "zebra"', "odd": odd}.items()
    ]
    served = [replace(t, input_grammar=None) if t.name in unenforced else t for t in tools]
    fallback = family("smollm2").constraint(chat(*served), "full")

    prepared = await prepared_in_a_hurry(handle, config, chat(*tools), fallback)

    assert prepared.left_out == tuple(f"grammar:{name}" for name in unenforced)
    assert prepared.constraint == fallback
