import base64
import io
import json

import pytest
from PIL import Image as Pillow

from guiderail import limits
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Image, Message, ToolCall
from guiderail.parsers.dialects.answer_format import ONLY_ONE
from guiderail.parsers.dialects.chat.decoder import decode_chat
from tests.support.replayed_api import HELLO, PNG

SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}
OTHER = {"type": "function", "function": {"name": "moon"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
FIELDS = {"json_schema": SCHEMA, "regex": "a", "ebnf": 'root ::= "a"', "structural_tag": {"a": 1}}


def generation(**body):
    return decode_chat({"model": "m", "messages": HELLO, **body}).generation


def conversation(**body):
    return generation(**body).prompts[0]


def fault(**body):
    with pytest.raises(RequestError) as caught:
        generation(**body)
    assert caught.value.status == 400
    return caught.value


def showing(*urls):
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": u}} for u in urls]}
    ]


def blank_png(width, height):
    file = io.BytesIO()
    Pillow.new("1", (width, height)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("body", "thinking", "effort", "budget"),
    [
        ({}, None, None, None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False, None, None),
        ({"chat_template_kwargs": {"thinking": True, "enable_thinking": False}}, True, None, None),
        ({"chat_template_kwargs": {"enable_thinking": None}}, None, None, None),
        (
            {"chat_template_kwargs": {"thinking": True}, "reasoning_effort": "none"},
            True,
            None,
            None,
        ),
        ({"reasoning_effort": "none"}, False, None, None),
        ({"reasoning_effort": "medium"}, True, "medium", None),
        ({"reasoning_effort": "high", "thinking": {"type": "disabled"}}, False, "high", None),
        ({"thinking": {"type": "enabled", "effort": "low"}}, True, "low", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, True, None, 9),
        ({"thinking": False}, False, None, None),
        ({"enable_thinking": False}, False, None, None),
        ({"reasoning": {"effort": "xhigh", "max_tokens": 9}}, True, "xhigh", 9),
        ({"reasoning": {"enabled": False}}, False, None, None),
        ({"thinking_token_budget": 0}, None, None, 0),
        ({"thinking_token_budget": -1}, None, None, None),
        ({"max_thinking_tokens": 9, "thinking_budget": 4}, None, None, 4),
        ({"custom_params": {"thinking_budget": 9}}, None, None, 9),
        ({"chat_template_kwargs": {"thinking_budget": 9}}, None, None, 9),
    ],
)
def test_thinking_is_decided_from_every_spelling(body, thinking, effort, budget):
    decided = conversation(**body)
    assert (decided.thinking, decided.effort, decided.template_kwargs) == (thinking, effort, "{}")
    assert generation(**body).thinking_budget == budget


def test_other_template_variables_pass_through():
    decided = conversation(thinking={"clear_thinking": False}, chat_template_kwargs={"x": [1]})
    assert json.loads(decided.template_kwargs) == {"clear_thinking": False, "x": [1]}


def test_a_tool_is_kept_as_sent_but_for_its_cache_hint():
    sent = {"function": {"parameters": SCHEMA, "strict": True, "name": "é"}, "type": "function"}
    (tool,) = conversation(tools=[sent | {"cache_control": {"type": "ephemeral"}}]).tools
    assert tool.declaration == json.dumps(sent, ensure_ascii=False)
    assert (tool.name, tool.strict, tool.param) == ("é", True, "tools[0]")


@pytest.mark.parametrize(
    ("choice", "mode", "names"),
    [
        (None, "auto", ["tide", "moon"]),
        ("none", "none", []),
        ("any", "required", ["tide", "moon"]),
        ({"type": "auto"}, "auto", ["tide", "moon"]),
        (OTHER, "required", ["moon"]),
        ({"type": "function", "name": "moon"}, "required", ["moon"]),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [OTHER]}},
            "auto",
            ["moon"],
        ),
    ],
)
def test_tool_choice_covers_tools_on_messages_too(choice, mode, names):
    messages = [{"role": "developer", "content": "More.", "tools": [OTHER]}, *HELLO]
    decoded = conversation(messages=messages, tools=[TOOL], tool_choice=choice)
    assert (decoded.tool_choice, [tool.name for tool in decoded.callable_tools]) == (mode, names)
    assert (decoded.messages[0].role, decoded.messages[0].content) == ("system", ("More.",))


def test_history_in_the_forms_that_clients_send():
    call = {"id": "1", "function": {"name": "tide", "arguments": {"z": "é"}}, "index": 0}
    thought = {"type": "thinking", "thinking": "Hm."}
    messages = [
        {"role": "assistant", "content": [thought, "Wait."], "tool_calls": [call], "audio": None},
        {"role": "assistant", "function_call": {"name": "tide", "arguments": '{"z'}},
        {"role": "function", "name": "tide", "content": "12:04"},
    ]
    assert conversation(messages=messages).messages == (
        Message("assistant", ("Wait.",), "Hm.", (ToolCall("1", "tide", '{"z": "é"}'),)),
        Message("assistant", tool_calls=(ToolCall("", "tide", '{"z'),)),
        Message("tool", ("12:04",), name="tide"),
    )


@pytest.mark.parametrize(
    "body",
    [
        {"json_schema": SCHEMA, "regex": "", "ebnf": "", "structural_tag": ""},
        {"json_schema": json.dumps(SCHEMA, indent=2), "response_format": {"type": "text"}},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": SCHEMA},
        {"response_format": FORMAT},
    ],
)
def test_a_schema_keeps_its_key_order_in_every_spelling(body):
    answer = conversation(**body).answer
    assert (answer.type, answer.spec) == ("json_schema", json.dumps(SCHEMA))


@pytest.mark.parametrize("name", FIELDS)
def test_a_constraint_field_excludes_the_others_and_a_forced_call(name):
    field = {name: FIELDS[name]}
    assert conversation(**field, tools=[TOOL]).answer.type == name
    for other in [{"response_format": FORMAT}, {"structured_outputs": {"choice": ["a"]}}]:
        assert fault(**field, **other).message.startswith(ONLY_ONE)
    forced = fault(**field, tools=[TOOL], tool_choice="required")
    assert name in forced.message
    assert "tool_choice" in forced.message
    assert fault(**field, ignore_eos=True).param == "ignore_eos"


def test_a_response_format_is_accepted_beside_a_forced_call():
    forced = conversation(tools=[TOOL], tool_choice="required", response_format=FORMAT)
    assert forced.answer.response_format == "json_schema"


def test_an_image_is_passed_on_as_its_file():
    (image,) = conversation(messages=showing(f"data:image/png;base64,{PNG}")).messages[0].content
    assert image == Image(base64.b64decode(PNG), "messages[0].content[0].image_url")


@pytest.mark.parametrize(
    ("urls", "words"),
    [
        (lambda: ["https://example.com/a.png"], "remote URL"),
        (lambda: ["data:image/png;base64,AAAA"], "not a PNG"),
        (lambda: ["data:image/png;base64,é"], "not valid base64"),
        (lambda: [blank_png(8001, 8000)], "pixels in an image"),
        (lambda: [blank_png(4000, 4000)] * 32, "pixels in all images"),
        (lambda: [blank_png(1, 1)] * (limits.IMAGES + 1), "images in a request"),
        (lambda: ["data:image/png;base64," + "A" * 28 * limits.MIB], "bytes in an image"),
    ],
)
def test_images_have_limits(urls, words):
    error = fault(messages=showing(*urls()))
    assert words in error.message
    assert error.param.startswith("messages[0].content[")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * (limits.MESSAGES + 1)}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [{"role": "user", "tools": [TOOL]}]}, "messages[0].tools"),
        ({"messages": [{"role": "user", "partial": True}]}, "messages[0].partial"),
        ({"tools": [TOOL] * (limits.TOOLS + 1)}, "tools"),
        ({"tools": [{"type": 5}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [TOOL], "tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": OTHER}, "tool_choice"),
        ({"tools": [TOOL], "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"json_schema": "{"}, "json_schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"thinking": {"budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"bad_words": ["x"]}, "bad_words"),
        ({"temperature": 10**400}, "temperature"),
    ],
)
def test_a_refusal_names_the_field(body, param):
    error = fault(**body)
    assert error.param == param
    assert param in error.message


def test_fields_that_ask_for_nothing_are_accepted():
    idle = {"bad_words": [], "use_beam_search": False, "modalities": ["text"], "audio": None}
    assert generation(**idle, store=True, invented=1) == generation()
