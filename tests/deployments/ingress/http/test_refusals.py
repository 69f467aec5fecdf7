# ruff: noqa: E501
"""Each refusal by its words, where another check would also refuse the same field."""

import pytest

from guiderail import limits
from tests.support.replayed_api import HELLO, refusal

CHAT, RESPONSES, MESSAGES, COMPLETIONS = (
    f"/v1/{path}" for path in ("chat/completions", "responses", "messages", "completions")
)
PLAIN = {
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": HELLO},
    MESSAGES: {"messages": HELLO, "max_tokens": 9},
    COMPLETIONS: {"prompt": "Ebb"},
}
CALLS = [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]


def tools(count, prefix="f"):
    return [{"type": "function", "name": f"{prefix}{index}"} for index in range(count)]


def attached(**part):
    return {"messages": [{"role": "user", "content": [part]}]}


def loading(some):
    return {"role": "system", "content": "More.", "tools": some}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, {"logit_bias": {"1": 101}}, "logit_bias values must be from -100 to 100"),
        (CHAT, {"json_schema": "[]"}, "json_schema must be a JSON object"),
        (CHAT, {"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern"),
        (CHAT, {"tools": tools(1), "tool_choice": tools(2)[1]}, "not among the tools"),
        (CHAT, {"messages": [HELLO[0] | {"tool_calls": CALLS}]}, "only be on an assistant message"),
        (CHAT, {"messages": [*HELLO, {"role": "assistant", "tool_calls": CALLS}], "continue_final_message": True}, "a message that has tool calls"),
        (CHAT, attached(type="image_url", image_url="https://example.com/a;base64,"), "no remote URL"),
        (CHAT, attached(type="image_url", image_url="data:image/png,AAAA"), "must be a base64 data URL"),
        (CHAT, attached(type="input_image", file_id="file-1"), "an uploaded file"),
        (CHAT, attached(type="image", source={"type": "file"}), "image data of type"),
        (CHAT, attached(type="file", file={"file_data": "data:text/plain;base64,/w=="}), "not UTF-8 text"),
        (MESSAGES, {"messages": [], "system": "Be brief."}, "at least one message"),
        (MESSAGES, {"n": 2}, "n must be 1"),
        (MESSAGES, {"thinking": {"type": "deep"}}, "must be enabled, disabled or adaptive"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "the edit 'clear_tool_uses'"),
        (RESPONSES, {"n": 2}, "n must be 1"),
        (COMPLETIONS, {"regex": "a", "ignore_eos": True}, "ignore_eos cannot be used with regex"),
    ],
)  # fmt: skip
async def test_a_refusal_says_why(api, path, body, words):
    response = await api.post(path, **PLAIN[path] | body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("limit", "path", "param", "body_with"),
    [
        ("STOP_CHARACTERS", CHAT, "stop", lambda count: {"stop": "x" * count}),
        ("STOP_TOKEN_IDS", CHAT, "stop_token_ids", lambda count: {"stop_token_ids": [*range(count)]}),
        ("LOGIT_BIASES", CHAT, "logit_bias", lambda count: {"logit_bias": dict.fromkeys(range(count), 1)}),
        ("CUSTOM_VALUES", CHAT, "custom_params", lambda count: {"custom_params": {"a": [0] * count}}),
        ("JSON_CONTAINERS", COMPLETIONS, None, lambda count: {"padding": [[]] * (count - 2)}),
        ("JSON_VALUES", COMPLETIONS, None, lambda count: {"padding": [0] * (count - 2)}),
        ("MESSAGES", RESPONSES, "input", lambda count: {"input": HELLO * count}),
        ("TOOLS", CHAT, "tools", lambda count: {"tools": tools(4), "messages": [loading(tools(count - 4, "g")), *HELLO]}),
        ("TOOLS", CHAT, "tools", lambda count: {"tools": tools(4), "functions": tools(count - 4, "g")}),
        ("TOOLS", RESPONSES, "tools", lambda count: {"tools": [*tools(4), {"type": "namespace", "name": "n", "tools": tools(1) * (count - 4)}]}),
        ("TOOLS", RESPONSES, "tool_choice.tools", lambda count: {"tools": tools(1), "tool_choice": {"type": "allowed_tools", "tools": tools(1) * count}}),
    ],
)  # fmt: skip
async def test_a_limit_holds_at_its_edge(api, monkeypatch, limit, path, param, body_with):
    monkeypatch.setattr(limits, limit, 8)
    assert (await api.post(path, **PLAIN[path] | body_with(8))).is_success
    response = await api.post(path, **PLAIN[path] | body_with(9))
    assert (refusal(response), response.json()["error"]["code"]) == (param, "limit_exceeded")


async def test_a_body_that_is_no_json_is_told_where(api):
    response = await api.http.post(CHAT, content=b'{"model": glm}')
    assert (
        "not valid JSON: Expecting value: line 1 column 11" in response.json()["error"]["message"]
    )


async def test_a_stored_response_is_not_streamed(api):
    stored = (await api.responses()).json()
    assert refusal(await api.http.get(f"{RESPONSES}/{stored['id']}?stream=true")) == "stream"


async def test_a_stored_conversation_counts_towards_the_limit_on_messages(api, monkeypatch):
    first = (await api.responses(input=HELLO * 4)).json()
    monkeypatch.setattr(limits, "MESSAGES", 8)
    assert (await api.responses(previous_response_id=first["id"])).is_success
    assert (
        refusal(await api.responses(previous_response_id=first["id"], input=HELLO * 4)) == "input"
    )
