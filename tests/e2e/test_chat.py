"""Chat completions against real engines."""

import json
import re
import socket

import httpx
import openai
import pytest

from guiderail.parsers.dialects.chat.fold import fold_stream
from tests.support import traffic
from tests.support.openai_spec import assert_fits
from tests.support.sdks import CHAT_TIDE, PORTS, QUESTION, http_client, openai_client
from tests.support.sse import documents

MOON = traffic.function("moon", {"type": "object", "properties": {}})


@pytest.fixture(scope="module")
def http(cluster):
    with http_client(cluster) as client:
        yield client


@pytest.fixture
def ask(cluster):
    return lambda **fields: traffic.answer(cluster, traffic.body("tiny-glm", **fields))


@pytest.fixture
def say(ask):
    return lambda **fields: ask(**fields)["choices"][0]["message"]["content"]


def token_id(http, text):
    (only,) = http.post("/tokenize", json={"model": "tiny-glm", "prompt": text}).json()["tokens"]
    return only


@pytest.mark.parametrize("model", ["tiny-glm", "tiny-k3"])
def test_a_stream_folds_to_the_whole_response_and_both_fit_the_schema(http, model):
    body = {
        "model": model,
        "messages": QUESTION,
        "tools": [CHAT_TIDE],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "thinking_token_budget": 3,
        "temperature": 0,
        "stream_options": {"include_usage": True},
    }
    whole = http.post("/v1/chat/completions", json=body).json()
    stream = http.post("/v1/chat/completions", json=body | {"stream": True}).content
    folded = fold_stream(stream)
    for response in (whole, folded):
        assert response["choices"][0]["message"]["tool_calls"][0]["id"]
        response["choices"][0]["message"]["tool_calls"][0]["id"] = "fresh"
    assert folded["choices"] == whole["choices"]
    assert folded["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3
    assert_fits(whole, "CreateChatCompletionResponse")
    for chunk in documents(stream):
        assert_fits(chunk, "CreateChatCompletionStreamResponse")


def test_every_tool_choice_holds(http, ask):
    def called(**fields):
        message = ask(tools=[CHAT_TIDE, MOON], **fields)["choices"][0]["message"]
        return [call["function"]["name"] for call in message.get("tool_calls", [])]

    eager = {"logit_bias": {token_id(http, "<tool_call>"): 100}, "max_tokens": 60}
    one = eager | {"parallel_tool_calls": False}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CHAT_TIDE]}}
    assert len(called(**eager)) > 1
    assert len(called(**one)) == 1
    assert called(**one, tool_choice=subset) == ["tide_table"]
    assert called(**eager | {"max_tokens": 8}, tool_choice="none") == []
    assert called(tool_choice=MOON, parallel_tool_calls=False, max_tokens=60) == ["moon"]


@pytest.mark.parametrize(
    "field",
    [
        {"json_schema": {"enum": PORTS}},
        {"regex": '"(Brest|Cork)"'},
        {"ebnf": 'root ::= "\\"Brest\\"" | "\\"Cork\\""'},
        {
            "structural_tag": {
                "type": "structural_tag",
                "format": {"type": "const_string", "value": '"Cork"'},
            }
        },
        {"structured_outputs": {"choice": ['"Brest"', '"Cork"']}},
    ],
)
def test_each_constraint_field_binds_the_answer(say, field):
    assert json.loads(say(max_tokens=40, **field)) in PORTS


def test_a_json_object_starts_as_one(say):
    assert say(response_format={"type": "json_object"}, max_tokens=12).lstrip().startswith("{")


def test_choices_differ_and_a_seed_repeats_them(ask):
    def texts(seed):
        response = ask(n=3, seed=seed, temperature=1, regex="[a-z]+[.]", max_tokens=3)
        assert response["usage"]["completion_tokens"] == 9
        return [choice["message"]["content"] for choice in response["choices"]]

    first = texts(1)
    assert len(set(first)) == 3
    assert texts(1) == first != texts(50)


def test_sampling_values_reach_the_engine(http, ask, say):
    greedy = say(temperature=0)
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert say(temperature=1, **narrow) == greedy

    word, other = token_id(http, " tide"), token_id(http, " moon")
    close_race = {"temperature": 0, "logit_bias": {word: 100}}
    assert say(**close_race) == " tide" * 4
    penalised = {"temperature": 0, "logit_bias": {word: 100, other: 90}, "max_tokens": 12}
    assert " moon" not in say(**penalised)
    for penalty in ({"frequency_penalty": 2}, {"repetition_penalty": 2}):
        assert " moon" in say(**penalised, **penalty)

    stopped = ask(**close_race, stop_token_ids=[word])
    assert (stopped["choices"][0]["finish_reason"], stopped["usage"]["completion_tokens"]) == (
        "stop",
        1,
    )
    ending = {"logit_bias": {token_id(http, "<|user|>"): 100}, "max_tokens": 6}
    for fields, length in [({}, 1), ({"min_tokens": 3}, 4), ({"ignore_eos": True}, 6)]:
        assert ask(**ending, **fields)["usage"]["completion_tokens"] == length


def test_logprobs_cover_each_token(ask):
    response = ask(logprobs=True, top_logprobs=2, temperature=0, regex="[a-z]+[.]")
    (choice,) = response["choices"]
    entries = choice["logprobs"]["content"]
    assert "".join(entry["token"] for entry in entries) == choice["message"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [2] * 4
    assert all(entry["logprob"] < 0 for entry in entries)
    assert_fits(response, "CreateChatCompletionResponse")


def test_a_stop_string_ends_the_answer_and_the_engines_request_but_never_a_call(cluster, ask):
    response = ask(regex="high tide at [a-z ]*", stop=["e at"], max_tokens=8000, temperature=0)
    (choice,) = response["choices"]
    assert (choice["message"]["content"], choice["stop_sequence"]) == ("high tid", "e at")
    traffic.wait_until(lambda: traffic.in_flight(cluster, "tiny-glm") == 0, 5)

    forced = {"tools": [CHAT_TIDE], "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = ask(**forced, stop=["port", "r"], max_tokens=60)["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["port"] in PORTS


def test_a_repeated_prompt_reports_cached_tokens(cluster):
    body = traffic.body("tiny-k3", "The tide turns. " * 150, max_tokens=1)
    _, second = (traffic.answer(cluster, body)["usage"] for _ in range(2))
    assert 0 < second["prompt_tokens_details"]["cached_tokens"] < second["prompt_tokens"]


def test_a_long_prompt_is_refused_with_both_counts_and_a_long_limit_is_clamped(cluster, http, say):
    messages = [{"role": "user", "content": "tide " * 9000}]
    counts = http.post("/tokenize", json={"model": "tiny-glm", "messages": messages}).json()
    with pytest.raises(openai.BadRequestError) as refused:
        openai_client(cluster).chat.completions.create(
            model="tiny-glm", messages=messages, stream=True
        )
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "messages")
    numbers = re.findall(r"\d+", refused.value.message.replace(",", ""))
    assert {str(counts["count"]), str(counts["max_model_len"])} <= set(numbers)
    assert say(max_tokens=10**12, regex="ebb") == "ebb"


def test_a_huge_body_is_answered_as_a_small_one_is(ask, http):
    padding = "x" * (9 << 20)
    ids = {"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 2}
    fields = {"json_schema": ids | {"uniqueItems": True}, "n": 2, "max_tokens": 200}
    small, huge = ask(**fields), ask(**fields, padding=padding)
    assert huge["usage"]["prompt_tokens"] == small["usage"]["prompt_tokens"]
    for choice in huge["choices"]:
        assert json.loads(choice["message"]["content"]) == [1, 1]
        assert choice["schema_misfits"] == small["choices"][0]["schema_misfits"]

    described = fields | {"json_schema": fields["json_schema"] | {"description": padding}}
    (slimmed, _) = ask(**described)["choices"]
    assert slimmed["schema_misfits"] == small["choices"][0]["schema_misfits"]
    through_the_object_store = ask(**fields, custom_params={"padding": padding})
    assert json.loads(through_the_object_store["choices"][1]["message"]["content"]) == [1, 1]
    refused = http.post("/v1/chat/completions", json=traffic.body("tiny-glm", regex=padding)).json()
    assert (refused["error"]["param"], refused["error"]["code"]) == ("regex", "limit_exceeded")

    body = traffic.body("tiny-glm", "tide " * 9000)
    for path in ("/tokenize", "/v1/chat/completions"):
        small, huge = (http.post(path, json=body | more) for more in ({}, {"padding": padding}))
        assert huge.json() == small.json()
    assert huge.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "nobody"}, 404, "model"),
        ({"beam_width": 2, "temperature": 9}, 400, "beam_width"),
        ({"ebnf": "root ::= missing"}, 400, "ebnf"),
        ({"logit_bias": {"99999999": 1}}, 400, "logit_bias"),
        ({"stop_token_ids": [99999999]}, 400, "stop_token_ids"),
    ],
)
def test_a_refusal_comes_before_the_stream(http, fields, status, param):
    response = http.post(
        "/v1/chat/completions", json=traffic.body("tiny-glm", stream=True) | fields
    )
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert_fits(response.json(), "ErrorResponse")


@pytest.mark.parametrize("model", ["smollm2", "tiny-glm", "tiny-k3"])
def test_odd_text_and_numbers_in_a_conversation_are_served(http, model):
    odd = "cut \ud83d \0"
    call = {
        "name": odd,
        "arguments": '{"a": "\\ud83d", "b": NaN, "c": 1e999, "d": ' + "9" * 5000 + "}",
    }
    messages = [
        {"role": "assistant", "content": odd, "tool_calls": [{"id": odd, "function": call}]},
        {"role": "tool", "tool_call_id": odd, "content": odd},
    ]
    schema = {"properties": {odd: {"type": "integer", "maximum": 10**40}}}
    body = {
        "model": model,
        "messages": messages,
        "tools": [traffic.function(odd.removesuffix("\0"), schema)],
        "user": odd,
    }
    response = http.post("/tokenize", content=json.dumps(body))
    assert response.status_code == 200, response.text
    call["arguments"] = call["arguments"].replace("9" * 5000, "9" * 30)
    response = http.post("/v1/chat/completions", content=json.dumps(body | {"max_tokens": 1}))
    assert response.status_code == 200, response.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_place(cluster, stream):
    body = json.dumps(traffic.endless("smollm2", stream=stream, max_tokens=1900)).encode()
    url = httpx.URL(cluster.url)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {cluster.api_key}\r\n"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        traffic.wait_until(lambda: traffic.in_flight(cluster, "smollm2") == 1, 30)
    traffic.wait_until(lambda: traffic.in_flight(cluster, "smollm2") == 0, 15)


def test_keys_ids_and_probes(cluster, http):
    with httpx.Client(base_url=cluster.url, trust_env=False) as stranger:
        statuses = [stranger.get(path).status_code for path in ("/health", "/live", "/v1/models")]
    assert statuses == [200, 200, 401]
    assert http.get("/live", headers={"x-request-id": "r-1"}).headers["x-request-id"] == "r-1"
    assert len(http.get("/v1/nowhere").headers.get_list("x-request-id")) == 1
    models = openai_client(cluster).models
    assert {"smollm2", "assistant"} <= {model.id for model in models.list()}
    assert models.retrieve("tiny-k3").id == "tiny-k3"
