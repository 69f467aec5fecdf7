"""Histories and field shapes that real clients send, beside the standard ones."""

import json

import pytest

from guiderail.parsers.conversation import Message
from guiderail.parsers.schema.validation import call_misfit
from tests.support.grammars import Grammar
from tests.support.model_files import family_of, glm_files
from tests.support.openai_spec import assert_fits
from tests.support.replayed_api import FOLDERS, HELLO, refusal
from tests.support.shown import shown
from tests.support.sse import documents
from tests.support.turns import function, xtml

READ, LS = ({"id": name[0], "function": {"name": name}} for name in ("read", "ls"))
TOOLS = [{"name": "read"}, {"name": "ls"}]


def said(content=None, *calls, **fields):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **fields}


def result(call, content=None):
    content = call["function"]["name"].upper() if content is None else content
    return {"role": "tool", "tool_call_id": call["id"], "content": content}


async def accepted(api, request):
    response = await request
    assert response.status_code == 200, response.text
    return api.pipeline.conversation


@pytest.mark.parametrize("model", FOLDERS)
async def test_a_turn_in_pieces_gives_the_prompt_of_the_whole(api, model):
    results = [result(LS), result(READ)]
    whole = [*HELLO, said("Wait.", READ, LS, reasoning="One. Two."), *results]
    expected = await shown(api, api.chat(model=model, messages=whole))

    pieces = [said(reasoning="One."), said(None, READ), said(None, LS, reasoning=" Two.")]
    chat = [*HELLO, *pieces, said("Wait."), *results]
    assert await shown(api, api.chat(model=model, messages=chat)) == expected

    items = [
        {"type": "reasoning", "content": "One."},
        {"type": "function_call", "call_id": "r", "name": "read"},
        {"type": "reasoning", "content": " Two."},
        {"type": "function_call", "call_id": "l", "name": "ls"},
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call_output", "call_id": "r", "output": "READ"},
        {"type": "function_call_output", "call_id": "l", "output": "LS"},
    ]
    assert await shown(api, api.responses(model=model, input=HELLO + items)) == expected

    blocks = [
        {"type": "thinking", "thinking": "One. Two."},
        {"type": "tool_use", "id": "r", "name": "read"},
        {"type": "tool_use", "id": "l", "name": "ls"},
        {"type": "text", "text": "Wait."},
    ]
    answers = [
        {"type": "tool_result", "tool_use_id": sent["tool_call_id"], "content": sent["content"]}
        for sent in results
    ]
    messages = [*HELLO, *(said([block]) for block in blocks), {"role": "user", "content": answers}]
    assert await shown(api, api.messages(model=model, messages=messages)) == expected


async def test_a_late_result_is_named_by_the_latest_call_with_its_id(api):
    history = [*HELLO, said(None, READ), *HELLO]
    for last, name in [(LS, "read"), (LS | {"id": "r"}, "ls")]:
        messages = [*history, said(None, last), result(READ)]
        text = await shown(api, api.chat(model="kimi_k3", messages=messages))
        assert xtml(f'tool="{name}" index="1"»READ') in text


async def test_plain_answers_in_a_row_stay_apart(api):
    text = await shown(api, api.chat(messages=[*HELLO, said("One."), said("Two."), *HELLO]))
    assert text.count("<|assistant|>") == 3


async def test_an_answer_that_quotes_the_think_close_is_kept(api):
    quote = "The tag </think> ends reasoning."
    history = [*HELLO, said(quote, reasoning_content=""), *HELLO]
    assert quote in await shown(api, api.chat(messages=history))
    history = [*HELLO, {"role": "assistant", "content": quote}, *HELLO]
    assert quote in await shown(api, api.messages(messages=history))
    assert quote in await shown(api, api.responses(input=history))


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"function_call": {"name": None, "arguments": None}}, None),
        ({"function_call": {}}, None),
        ({"content": [{"type": None, "text": "Hi."}]}, None),
        ({"content": [{"type": "reasoning", "text": "Hm."}, "Hi."]}, "Hm."),
        ({"content": [{"type": "redacted_thinking", "data": "x"}, "Hi."]}, ""),
        ({"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]}, "Hm."),
        ({"reasoning_details": [{"summary": "H"}, {"text": "Hm."}, {"data": "x"}]}, "Hm."),
        ({"reasoning_details": [{"summary": "Hm."}], "reasoning": ""}, "Hm."),
        ({"reasoning_details": [{"text": "Hm."}], "reasoning": "Hm."}, "Hm."),
    ],
)
async def test_spellings_of_an_assistant_message(api, fields, reasoning):
    conversation = await accepted(api, api.chat(messages=[said("Hi.") | fields, *HELLO]))
    assert conversation.messages[0] == Message("assistant", ("Hi.",), reasoning)


@pytest.mark.parametrize(
    ("dialect", "field"), [("chat", "messages"), ("messages", "messages"), ("responses", "input")]
)
async def test_null_types_and_texts(api, dialect, field):
    ask = getattr(api, dialect)
    parts = [{"type": "text", "text": None}, {"type": None, "text": "Hi"}]
    nulls = {"tool_choice": {"type": None}, "response_format": {"type": None}}
    got = await accepted(api, ask(**{field: [{"role": "user", "content": parts}]}, **nulls))
    assert (got.messages[0].content, got.tool_choice, got.answer) == (("", "Hi"), "auto", None)

    untyped = {"tool_choice": {"type": None, "name": "ls"}, "tools": TOOLS}
    got = await accepted(api, ask(**untyped, response_format={"type": None, "schema": {}}))
    assert (got.named_tool, got.answer.spec) == ("ls", "{}")

    misplaced = [{"role": "user", "content": [{"type": "text", "value": "Hi"}]}]
    assert refusal(await ask(**{field: misplaced})) == f"{field}[0].content[0].text"


async def test_only_a_tools_content_may_be_an_object(api):
    got = await accepted(api, api.chat(messages=[said(None, LS), result(LS, {"é": 1})]))
    assert got.messages[1].content == ('{"é": 1}',)
    assert refusal(await api.chat(messages=[said({"a": 1})])) == "messages[0].content"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"content": {"a": 1}, "is_error": False}, '{"a": 1}'),
        ({"content": "No file.", "is_error": True}, "Error: No file."),
        ({"content": [{"text": "Error 2"}], "is_error": True}, "Error 2"),
        ({"content": [], "is_error": True}, "Error"),
    ],
)
async def test_a_failed_result_says_so(api, fields, text):
    block = {"type": "tool_result", "tool_use_id": "r", **fields}
    got = await accepted(api, api.messages(messages=[{"role": "user", "content": [block]}]))
    assert got.messages[0].content == (text,)


@pytest.mark.parametrize(
    ("choice", "mode", "names"),
    [
        ({"type": "auto"}, "auto", ["read", "ls"]),
        ({"type": "none"}, "none", []),
        ({"type": "any"}, "required", ["read", "ls"]),
        (function("ls"), "required", ["ls"]),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [function("ls")]}},
            "auto",
            ["ls"],
        ),
    ],
)
async def test_responses_takes_other_apis_tool_choices(api, choice, mode, names):
    response = await api.responses(tools=TOOLS, tool_choice=choice, text={"format": {"type": None}})
    got = api.pipeline.conversation
    assert (got.tool_choice, [tool.name for tool in got.callable_tools]) == (mode, names)
    assert_fits(response.json(), "Response")


async def test_other_servers_fields_are_honoured_or_refused(api):
    got = await accepted(api, api.chat(min_new_tokens=3, sampling_seed=7, grammar='root ::= "a"'))
    sampling = api.pipeline.generation.sampling
    assert (sampling.min_tokens, sampling.seed, got.answer.type) == (3, 7, "ebnf")
    for name, value in [
        ("min_new_tokens", 65),
        ("sampling_seed", "x"),
        ("sampling_params", {"temperature": 0}),
        ("input_ids", [1]),
        ("return_hidden_states", True),
    ]:
        assert refusal(await api.chat(max_tokens=64, **{name: value})) == name


@pytest.mark.parametrize(
    ("regex", "fitting"),
    [(r"\d+\$", "5$"), (r"^\d+\\$", "5\\"), ("^yes$|^no$", "no"), ("(?i)yes", "YES")],
)
async def test_a_custom_tools_regex_binds_its_whole_input(api, regex, fitting):
    form = {"type": "grammar", "syntax": "regex", "definition": regex}
    got = await accepted(
        api, api.responses(tools=[{"type": "custom", "name": "f", "format": form}])
    )
    family = family_of(glm_files())
    grammar = Grammar(family, got)
    for text, fits in [(fitting, True), (fitting + "x", False)]:
        assert (call_misfit(got.tools[0], 0, json.dumps({"input": text})) is None) == fits
        call = f"<tool_call>f<arg_key>input</arg_key><arg_value>{text}</arg_value></tool_call>"
        token_ids = family.vocabulary.encode_markup("</think>" + call)
        assert grammar.accepts(token_ids) == fits


async def test_text_between_a_calls_arguments_comes_after_the_call(api):
    first, second = (f'«argument key="{key}" type="string"»x«/argument»' for key in "ab")
    api.pipeline.output = xtml(f'«tools»«call tool="ls" index="1"»{first}, and{second}«/call»')
    body, arguments = {"model": "kimi_k3", "tools": TOOLS}, {"a": "x", "b": "x"}

    call, text = (await api.messages(**body)).json()["content"]
    assert (call["input"], text["text"]) == (arguments, ", and")
    events = documents((await api.messages(**body, stream=True)).content)
    indices = [event["index"] for event in events if "index" in event]
    assert indices == sorted(indices)

    call, text = (await api.responses(**body)).json()["output"]
    assert (call["status"], json.loads(call["arguments"])) == ("completed", arguments)
    assert text["content"][0]["text"] == ", and"

    api.pipeline.output = api.pipeline.output.rpartition("<|close|>call")[0]
    api.pipeline.finish = "length"
    assert (await api.messages(**body)).json()["content"] == [{"type": "text", "text": ", and"}]
