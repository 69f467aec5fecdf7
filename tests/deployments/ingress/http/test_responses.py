import asyncio
import json
import random

import httpx
import openai
import pytest
import zstandard

from guiderail.deployments.ingress.http import response_store
from guiderail.deployments.settings import API_KEYS_VARIABLE
from tests.support.cache_cases import eventually
from tests.support.redis_server import RedisServer
from tests.support.replayed_api import HELLO, ReplayedApi, refusal, turn_text
from tests.support.sse import documents

JOBS = {
    "type": "namespace",
    "name": "mcp__jobs",
    "description": "The batch queue.",
    "tools": [{"type": "function", "name": "list"}, {"type": "custom", "name": "submit"}],
}
PATCH = {"type": "custom", "name": "patch"}


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def said(api):
    return [(m.role, m.reasoning, *m.content) for m in api.pipeline.conversation.messages]


async def test_namespaced_and_custom_tools_go_out_and_come_back(api):
    text = '*** Begin\n\t"é" \\ 😀\n'
    calls = [("mcp__jobs__list", {}), ("patch", {"input": text})]
    api.pipeline.output = turn_text("glm47", "Hm.", "", calls)
    events = documents((await api.responses(tools=[JOBS, PATCH], stream=True)).content)
    _, listing, patch = output = events[-1]["response"]["output"]
    assert (listing["type"], listing["namespace"], listing["name"]) == (
        "function_call",
        "mcp__jobs",
        "list",
    )
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", text)
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 1
    assert "".join(deltas) == text
    assert "The batch queue." in api.pipeline.conversation.tools[0].declaration

    result = {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "ok"}
    await api.responses(tools=[JOBS, PATCH], input=[*HELLO, *output, result])
    _, turn, answered = api.pipeline.conversation.messages
    assert [(call.name, json.loads(call.arguments)) for call in turn.tool_calls] == calls
    assert (turn.reasoning, answered.tool_call_id) == ("Hm.", patch["call_id"])


@pytest.mark.parametrize(
    ("choice", "mode", "names"),
    [
        (PATCH, "required", ["patch"]),
        ({"type": "function", "name": "list"}, "required", ["mcp__jobs__list"]),
        (
            {"type": "function", "name": "list", "namespace": "mcp__jobs"},
            "required",
            ["mcp__jobs__list"],
        ),
        ({"type": "allowed_tools", "mode": "auto", "tools": [PATCH]}, "auto", ["patch"]),
        (
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "namespace", "name": "mcp__jobs"}],
            },
            "required",
            ["mcp__jobs__list", "mcp__jobs__submit"],
        ),
    ],
)
async def test_tool_choice_narrows_the_calls_and_not_the_prompt(api, choice, mode, names):
    await api.responses(tools=[JOBS, PATCH], tool_choice=choice)
    conversation = api.pipeline.conversation
    assert (conversation.tool_choice, [t.name for t in conversation.callable_tools]) == (
        mode,
        names,
    )
    assert len(conversation.tools) == 3


@pytest.mark.parametrize(
    ("body", "param", "word"),
    [
        ({"tools": [JOBS, {"name": "mcp__jobs__list"}]}, "tools[1].name", "another tool"),
        ({"tools": [PATCH], "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
            "input_file",
        ),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "msg_1"),
        ({"input": None}, "input", "required"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "resp_1"),
        ({"background": True}, "background", "without Redis"),
        ({"max_output_tokens": 0}, "max_output_tokens", "from 1"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(api, body, param, word):
    response = await api.responses(**body)
    assert refusal(response) == param
    assert word in response.json()["error"]["message"]


async def test_reasoning_comes_back_from_its_packed_form(api):
    api.pipeline.output = "Hm é.</think>So."
    response = (await api.responses(include=["reasoning.encrypted_content"], store=False)).json()
    thought, message = response["output"]
    del thought["content"]
    await api.responses(input=[thought, message])
    assert said(api) == [("assistant", "Hm é.", "So.")]
    assert (await api.http.get(f"/v1/responses/{response['id']}")).status_code == 404


@pytest.mark.parametrize("in_redis", [False, True])
async def test_a_stored_response_belongs_to_its_key(api, in_redis, request, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "mine,yours")
    mine, yours = {"x-api-key": "mine"}, {"x-api-key": "yours"}
    other = api
    if in_redis:
        url = request.getfixturevalue("redis").url
        api, other = ReplayedApi(redis_url=url), ReplayedApi(redis_url=url)
    api.pipeline.output = other.pipeline.output = "Hm.</think>So."
    stream = await api.responses(instructions="Once only.", stream=True, headers=mine)
    first = documents(stream.content)[-1]["response"]
    path = f"/v1/responses/{first['id']}"
    following = {"previous_response_id": first["id"], "input": "More"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]

    assert (await other.http.get(path, headers=yours)).status_code == 404
    assert (await other.http.delete(path, headers=yours)).status_code == 404
    assert refusal(await other.responses(**following, headers=yours)) == "previous_response_id"
    assert refusal(await other.responses(input=references, headers=yours)) == "input[0].id"

    assert (await other.http.get(path, headers=mine)).json() == first
    turn = ("assistant", "Hm.", "So.")
    await other.responses(input=references, headers=mine)
    assert said(other) == [turn]
    second = (await other.responses(**following, headers=mine)).json()
    assert (await other.http.delete(path, headers=mine)).json()["deleted"]
    assert (await api.http.get(path, headers=mine)).status_code == 404

    await api.responses(previous_response_id=second["id"], input=[], headers=mine)
    assert said(api) == [("user", None, "Hello"), turn, ("user", None, "More"), turn]


async def test_a_stored_response_expires(api, redis):
    api.configure(response_expiry_s=0.01)
    response = (await api.responses()).json()
    await asyncio.sleep(0.02)
    assert (await api.http.get(f"/v1/responses/{response['id']}")).status_code == 404

    api.configure(response_expiry_s=100, redis_url=redis.url)
    await api.responses()
    (key,) = redis.client.keys(f"{response_store.KEY_PREFIX}:*")
    assert 0 < redis.client.ttl(key) <= 100


@pytest.fixture(params=["memory", "redis"])
def stored_in(api, request):
    if request.param == "redis":
        api.configure(redis_url=request.getfixturevalue("redis").url)


async def reply_to(api, previous, text):
    response = (await api.responses(previous_response_id=previous, input=text)).json()
    assert response["store"], response
    return response["id"]


def asked(api):
    return [content[0] for role, _, *content in said(api) if role == "user"]


async def test_a_conversation_takes_room_in_proportion_to_its_length(api, redis):
    def room():
        return sum(len(v) for key in redis.keys("*") for v in redis.client.hgetall(key).values())

    api.configure(responses_redis_url=redis.url)
    noise, previous, sizes = random.Random(1), None, []
    for turn in range(1, 41):
        await reply_to(api, previous, "An attempt that is given up")
        previous = await reply_to(api, previous, noise.randbytes(1000).hex())
        sizes += [room()] if turn % 20 == 0 else []
    assert sizes[1] < 2.1 * sizes[0]
    assert len(redis.keys("guiderail:turns:*")) == 1


async def test_every_branch_has_its_own_history_whatever_is_deleted(api, stored_in):
    dice, histories = random.Random(2), {None: []}
    for turn in range(60):
        previous = dice.choice(list(histories)[-4:])
        response_id = await reply_to(api, previous, str(turn))
        histories[response_id] = [*histories[previous], str(turn)]
        assert asked(api) == histories[response_id]
        if previous and dice.random() < 0.3:
            assert (await api.http.delete(f"/v1/responses/{previous}")).is_success
            del histories[previous]


async def test_a_turn_renews_all_that_its_history_needs(api, redis):
    api.configure(redis_url=redis.url, response_expiry_s=100)
    first = await reply_to(api, None, "a")
    for branch in "bc":
        last = first
        for _ in range(3):
            last = await reply_to(api, last, branch)
    api.configure(redis_url=redis.url, response_expiry_s=1000)
    last = await reply_to(api, last, "d")
    redis.client.delete(*(key for key in redis.keys("*") if redis.client.ttl(key) <= 100))
    assert len(redis.keys()) == 3
    await reply_to(api, last, "e")
    assert asked(api) == list("acccde")


async def test_a_deleted_response_that_nothing_continues_leaves_no_trace(api, redis):
    api.configure(redis_url=redis.url)
    await api.http.delete(f"/v1/responses/{await reply_to(api, None, 'a')}")
    assert redis.keys() == []


async def test_an_evicted_history_is_missed_and_never_taken_for_another(api, redis):
    api.configure(redis_url=redis.url)
    first = await reply_to(api, None, "a")
    last = await reply_to(api, await reply_to(api, first, "b"), "c")
    redis.client.delete(*redis.keys("guiderail:turns:*"))
    await reply_to(api, await reply_to(api, first, "x"), "y")
    assert refusal(await api.responses(previous_response_id=last)) == "previous_response_id"


async def test_a_history_that_is_evicted_during_a_turn_is_stored_again(api, redis):
    api.configure(redis_url=redis.url)
    second = await reply_to(api, await reply_to(api, None, "a"), "b")
    api.pipeline.admission.clear()
    third = asyncio.create_task(reply_to(api, second, "c"))
    await eventually(lambda: asked(api) == list("abc"))
    redis.client.flushall()
    api.pipeline.admission.set()
    await reply_to(api, await third, "d")
    assert asked(api) == list("abcd")


async def test_a_record_that_holds_its_whole_conversation_is_continued(api, redis):
    api.configure(redis_url=redis.url)
    output = [{"type": "message", "role": "assistant", "content": "So."}]
    record = {"response": {"output": output}, "items": [{"role": "user", "content": "a"}, *output]}
    packed = {name: zstandard.compress(json.dumps(one).encode()) for name, one in record.items()}
    redis.client.hset("guiderail:response:v1:anonymous:resp_old", mapping=packed)
    await reply_to(api, await reply_to(api, await reply_to(api, "resp_old", "b"), "c"), "d")
    assert asked(api) == list("abcd")
    assert said(api)[1][2] == "So."


@pytest.fixture
def sdk(api):
    http = httpx.AsyncClient(transport=httpx.ASGITransport(api.app))
    return openai.AsyncOpenAI(base_url="http://api/v1", api_key="none", http_client=http).responses


async def test_input_items_are_listed_page_by_page_with_the_earlier_turns(api, sdk):
    api.pipeline.output = "</think>So."
    first = await sdk.create(model="glm47", input="a")
    again = {"type": "item_reference", "id": first.output[0].id}
    items = [{"role": "user", "content": [{"text": "b"}]}, again, {"role": "user", "content": "c"}]
    second = await sdk.create(model="glm47", input=items, previous_response_id=first.id)
    listed = [item async for item in sdk.input_items.list(second.id, limit=2, order="asc")]
    assert [item.content[0].text for item in listed] == ["a", "So.", "b", "So.", "c"]
    assert len({item.id for item in listed}) == 5
    assert listed[1] == first.output[0]
    for item in listed:
        type(item).model_validate(item.to_dict())
    assert (await sdk.input_items.list(second.id)).data == listed[::-1]

    for query in ({"limit": 101}, {"order": "up"}, {"after": "msg_1"}):
        response = await api.http.get(f"/v1/responses/{second.id}/input_items", params=query)
        assert [refusal(response)] == list(query)
    assert (await api.http.get("/v1/responses/resp_1/input_items")).status_code == 404


async def test_input_tokens_are_those_that_the_response_then_has(api, sdk, monkeypatch):
    first = await sdk.create(model="glm47", input="a")
    asked = {"input": "b", "previous_response_id": first.id, "tools": [PATCH], "instructions": "Hm"}
    used = (await sdk.create(model="glm47", **asked)).usage.input_tokens
    assert (await sdk.input_tokens.count(model="glm47", **asked)).input_tokens == used
    assert refusal(await api.http.post("/v1/responses/input_tokens", json=asked)) == "model"
    monkeypatch.setattr(api.pipeline, "model_names", lambda: ["glm47"])
    assert (await sdk.input_tokens.count(**asked)).input_tokens == used


@pytest.mark.parametrize("more", [None, "b", [{"role": "user", "content": "b"}]])
async def test_a_compacted_conversation_goes_on_from_its_summary(api, sdk, more):
    first = await sdk.create(model="glm47", input="a")
    api.pipeline.output = "Hm.</think>The tide turned."
    compacted = await sdk.compact(model="glm47", previous_response_id=first.id, input=more)
    type(compacted).model_validate(compacted.to_dict())
    assert asked(api)[:-1] == (["a", "b"] if more else ["a"])
    await sdk.create(model="glm47", input=[*compacted.output, *HELLO])
    summary, hello = asked(api)
    assert ("The tide turned." in summary, hello) == (True, "Hello")


async def test_no_history_is_given_up_for_an_empty_summary(api):
    api.pipeline.output, api.pipeline.finish = "Still thinking", "length"
    response = await api.post("/v1/responses/compact", input=HELLO)
    assert (response.status_code, response.json()["error"]["code"]) == (422, "no_summary")
    for nothing in (None, [], 7):
        assert refusal(await api.post("/v1/responses/compact", input=nothing)) == "input"


async def test_a_hung_redis_costs_the_storing_and_not_the_answer(api, redis, monkeypatch):
    api.configure(redis_url=f"{redis.url}?socket_timeout=3600")  # or the client gives up by itself
    stored = (await api.responses()).json()
    with monkeypatch.context() as patch:
        patch.setattr(response_store, "WAIT_S", 0.1)
        redis.hang()
        async with asyncio.timeout(30):
            unstored = (await api.responses()).json()
            continued = await api.responses(previous_response_id=stored["id"])
        redis.resume()
    assert (stored["store"], unstored["store"], unstored["status"]) == (True, False, "completed")
    assert (continued.status_code, continued.headers["retry-after"]) == (503, "5")
    assert (await api.responses(previous_response_id=stored["id"])).status_code == 200
