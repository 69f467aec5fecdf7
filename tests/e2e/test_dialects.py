"""Responses, Messages and completions against real engines."""

import json
import re

import pytest

from tests.support.openai_spec import assert_fits
from tests.support.sdks import (
    ANTHROPIC_TIDE,
    BRIEF_THOUGHT,
    CHAT_TIDE,
    MODELS,
    QUESTION,
    RESPONSES_TIDE,
    http_client,
)
from tests.support.sse import documents

BERTH = {
    "type": "custom",
    "name": "berth",
    "format": {"type": "grammar", "syntax": "regex", "definition": "[A-D][1-9]"},
}
SEA = {"type": "namespace", "name": "sea", "description": "Tables.", "tools": [RESPONSES_TIDE]}


@pytest.fixture(scope="module")
def http(cluster):
    with http_client(cluster) as client:
        yield client


@pytest.fixture
def post(http):
    def post(path, **body):
        response = http.post(path, json=body)
        assert response.status_code == 200, response.text
        return documents(response.content) if body.get("stream") else response.json()

    return post


@pytest.mark.parametrize("model", MODELS)
def test_one_conversation_gives_one_prompt_and_one_call_in_every_dialect(post, model):
    shared = {"model": model, "temperature": 0, "max_tokens": 100, **BRIEF_THOUGHT}
    forced = shared | {"tool_choice": "required", "parallel_tool_calls": False}
    chat_body = forced | {"messages": QUESTION, "tools": [CHAT_TIDE]}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    messages_body = shared | {
        "messages": QUESTION,
        "tools": [ANTHROPIC_TIDE],
        "tool_choice": choice,
    }

    chat = post("/v1/chat/completions", **chat_body)
    response = post("/v1/responses", **forced, input=QUESTION, tools=[RESPONSES_TIDE])
    message = post("/v1/messages", **messages_body)

    call = chat["choices"][0]["message"]["tool_calls"][0]["function"]
    assert response["output"][-1]["arguments"] == call["arguments"]
    assert message["content"][-1]["input"] == json.loads(call["arguments"])
    lengths = {
        chat["usage"]["prompt_tokens"],
        response["usage"]["input_tokens"],
        message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"],
        post("/v1/messages/count_tokens", **messages_body)["input_tokens"],
        post("/tokenize", **chat_body)["count"],
    }
    assert len(lengths) == 1


@pytest.mark.parametrize("model", MODELS[1:])
@pytest.mark.parametrize(
    "tool", [{"type": "custom", "name": "berth"}, {"type": "namespace", "name": "sea"}]
)
def test_namespace_and_custom_tools_are_called_under_allowed_tools(post, model, tool):
    events = post(
        "/v1/responses",
        model=model,
        input=QUESTION,
        tools=[BERTH, SEA],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": [tool]},
        parallel_tool_calls=False,
        max_output_tokens=100,
        stream=True,
        **BRIEF_THOUGHT,
    )
    assert events[-1]["type"] == "response.completed"
    thought, call = events[-1]["response"]["output"]
    assert thought["type"] == "reasoning"
    if tool["type"] == "custom":
        assert (call["type"], call["name"]) == ("custom_tool_call", "berth")
        assert re.fullmatch("[A-D][1-9]", call["input"])
    else:
        assert (call["namespace"], call["name"]) == ("sea", "tide_table")
    for event in events:
        assert_fits(event, "ResponseStreamEvent")


def test_a_stored_response_is_there_at_every_ingress_replica(http, post):
    brief = {"model": "tiny-glm", "reasoning": {"effort": "none"}, "regex": "ebb|flow"}
    first = post("/v1/responses", input=QUESTION, **brief)
    path = f"/v1/responses/{first['id']}"
    assert [http.get(path).json() for _ in range(8)] == [first] * 8
    second = post("/v1/responses", previous_response_id=first["id"], input="And then?", **brief)
    spelled_out = [*QUESTION, *first["output"], {"role": "user", "content": "And then?"}]
    stateless = post("/v1/responses", input=spelled_out, store=False, **brief)
    assert second["usage"]["input_tokens"] == stateless["usage"]["input_tokens"]
    assert http.delete(path).json()["deleted"]
    assert {http.get(path).status_code for _ in range(8)} == {404}
    assert_fits(second, "Response")


def test_a_completion_goes_on_from_text_or_its_token_ids_alike(post):
    text, shared = (
        "High tide is at ",
        {"model": "tiny-glm", "temperature": 0, "regex": r"\d\d:\d\d"},
    )
    tokenized = post("/tokenize", model="tiny-glm", prompt=text, return_token_strs=True)
    token_ids = tokenized["tokens"]
    assert "".join(tokenized["token_strs"]) == text
    assert post("/detokenize", model="tiny-glm", tokens=token_ids) == {"prompt": text}

    whole = post("/v1/completions", prompt=text, logprobs=1, **shared)
    chunks = post("/v1/completions", prompt=[token_ids], stream=True, **shared)
    (choice,) = whole["choices"]
    assert re.fullmatch(shared["regex"], choice["text"])
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    assert "".join(choice["logprobs"]["tokens"]).startswith(choice["text"])
    assert whole["usage"]["prompt_tokens"] == len(token_ids)
    assert_fits(whole, "CreateCompletionResponse")


@pytest.mark.parametrize(
    ("path", "field", "param"),
    [("/v1/completions", "prompt", "prompt"), ("/detokenize", "tokens", "tokens")],
)
def test_an_id_outside_the_vocabulary_is_refused(http, path, field, param):
    response = http.post(path, json={"model": "tiny-glm", field: [1, 10**9]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_an_echo_scores_a_prompt_as_the_engine_scored_it_when_it_wrote_it(post):
    shared = {"model": "tiny-glm", "logprobs": 1, "temperature": 0, "return_token_ids": True}
    (wrote,) = post("/v1/completions", prompt="High tide", max_tokens=3, **shared)["choices"]
    ids = wrote["prompt_token_ids"] + wrote["token_ids"]
    (echo,) = post("/v1/completions", prompt=ids, echo=True, max_tokens=0, **shared)["choices"]
    first, *scores = echo["logprobs"]["token_logprobs"]
    assert (first, len(scores)) == (None, len(ids) - 1)
    written = wrote["logprobs"]["token_logprobs"]
    assert scores[-len(written) :] == pytest.approx(written, abs=0.1)


def test_only_the_same_salt_shares_a_prefix_cache(post):
    def cached(salt):
        messages = [{"role": "user", "content": "The salt keeps it apart. " * 150}]
        body = {"model": "tiny-k3", "messages": messages, "max_tokens": 1, "cache_salt": salt}
        return post("/v1/chat/completions", **body)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(salt) > 0 for salt in "aab"] == [False, True, False]


@pytest.mark.parametrize("model", MODELS)
def test_a_custom_tools_lark_grammar_binds_random_weights(post, model):
    grammar = {"syntax": "lark", "definition": 'start: QUAY "-" /[1-9]/~2\nQUAY: "north" | "south"'}
    tool = {"type": "custom", "name": "berth", "format": {"type": "grammar", **grammar}}
    body = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    body |= {"messages": QUESTION, "reasoning_effort": "none", "max_tokens": 200}
    (choice,) = post("/v1/chat/completions", model=model, **body)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert re.fullmatch("(north|south)-[1-9]{2}", call["custom"]["input"])
