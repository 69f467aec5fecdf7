"""Tools that are not plain functions: hosted, run by the client, custom and deferred."""

import json

import pytest

from guiderail.parsers.dialects.chat.fold import fold_stream
from tests.support.grammars import Grammar, call_text
from tests.support.openai_spec import assert_fits
from tests.support.replayed_api import FOLDERS, HELLO, refusal, turn_text
from tests.support.shown import last_family, prompt_of, shown
from tests.support.sse import documents

every_family = pytest.mark.parametrize("model", FOLDERS)
LOOK = {"name": "look"}
TIDE = {"name": "tide", "description": "High water.", "defer_loading": True}
SEARCH = {"type": "tool_search", "execution": "client"}


def callable_names(api):
    return [tool.name for tool in api.pipeline.conversation.callable_tools]


@pytest.mark.parametrize(
    ("dialect", "hosted", "forcing"),
    [
        ("chat", {"type": "web_search"}, {"type": "web_search"}),
        ("responses", {"type": "web_search"}, {"type": "web_search"}),
        ("responses", {"type": "mcp", "server_label": "a"}, {"type": "mcp", "name": "b"}),
        ("responses", {"type": "tool_search"}, {"type": "tool_search"}),
        (
            "responses",
            {"type": "shell", "environment": {"type": "container_auto"}},
            {"type": "shell"},
        ),
        (
            "messages",
            {"type": "web_search_20250305", "name": "web"},
            {"type": "tool", "name": "web"},
        ),
    ],
)
async def test_a_hosted_tool_is_left_out_unless_it_is_forced(api, dialect, hosted, forcing):
    ask = getattr(api, dialect)
    plain = await shown(api, ask(tools=[LOOK]))
    assert await shown(api, ask(tools=[hosted, LOOK])) == plain
    assert prompt_of(api).left_out == (f"tool:{hosted['type']}",)
    forced = await ask(tools=[hosted, LOOK], tool_choice=forcing)
    assert refusal(forced) == "tool_choice"
    assert "hosted" in forced.text
    assert refusal(await ask(tools=[hosted], tool_choice="required")) == "tool_choice"


async def test_other_ways_to_ask_for_hosted_tools(api):
    from_code = {"name": "sum", "allowed_callers": ["code_execution_20250825"]}
    for request, label in [
        (api.chat(web_search_options={}), "tool:web_search"),
        (api.messages(mcp_servers=[{"type": "url", "name": "a"}]), "tool:mcp"),
        (api.messages(tools=[from_code]), "tool:sum"),
    ]:
        await shown(api, request)
        assert (prompt_of(api).left_out, callable_names(api)) == ((label,), [])


@every_family
@pytest.mark.parametrize(
    ("tool", "arguments", "fields", "output", "read"),
    [
        (
            "apply_patch",
            {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"},
            {"operation": {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"}},
            {"status": "failed", "output": "No match."},
            "failed\nNo match.",
        ),
        (
            "apply_patch",
            {"type": "delete_file", "path": "a"},
            {"operation": {"type": "delete_file", "path": "a"}},
            {"status": "completed"},
            "completed",
        ),
        (
            "shell",
            {"timeout_ms": 5, "commands": ["ls"]},
            {"action": {"commands": ["ls"], "timeout_ms": 5, "max_output_length": None}},
            {"output": [{"stdout": "a", "stderr": "b", "outcome": {"exit_code": 2}}]},
            "a\n[stderr]\nb\n[exit code 2]",
        ),
        (
            "local_shell",
            {"command": ["ls"]},
            {"action": {"type": "exec", "command": ["ls"], "env": {}}},
            {"output": "a.txt"},
            "a.txt",
        ),
        (
            "tool_search",
            {"query": "tides"},
            {"execution": "client", "arguments": {"query": "tides"}},
            {"tools": [TIDE]},
            "High water.",
        ),
    ],
)
async def test_a_tool_that_the_client_runs_has_its_own_items(
    api, model, tool, arguments, fields, output, read
):
    tools = [SEARCH if tool == "tool_search" else {"type": tool}]
    body = {"model": model, "tools": tools, "reasoning": {"effort": "none"}}
    written = api.pipeline.output = call_text(model, tool, list(arguments.items()))
    whole = (await api.responses(**body, tool_choice={"type": tool})).json()
    assert Grammar(last_family(api), api.pipeline.conversation).accepts(written)
    (item,) = whole["output"]
    assert item == item | fields | {"type": f"{tool}_call", "status": "completed"}
    assert "schema_misfits" not in whole

    kind = "tool_search_output" if tool == "tool_search" else f"{tool}_call_output"
    history = [*HELLO, item, {"type": kind, "call_id": item["call_id"], **output}]
    text = await shown(api, api.responses(**body, input=history))
    assert text.index(written) < text.rindex(read)

    for api.pipeline.finish, api.pipeline.output in [("stop", written), ("length", written[:-70])]:
        for event in documents((await api.responses(**body, stream=True)).content):
            assert "function_call" not in event["type"]
            assert_fits(event, "ResponseStreamEvent")


@pytest.mark.parametrize(
    ("kind", "fitting", "misfit"),
    [
        ("bash_20250124", {"restart": True}, {"cmd": "ls"}),
        ("text_editor_20250124", {"command": "undo_edit", "path": "a"}, {"command": "view"}),
        (
            "text_editor_20250728",
            {"command": "insert", "path": "a", "insert_line": 1, "insert_text": "b"},
            {"command": "undo_edit", "path": "a"},
        ),
        ("memory_20250818", {"command": "rename", "old_path": "a", "new_path": "b"}, {"path": "a"}),
    ],
)
async def test_anthropics_client_tools_have_their_schemas(api, kind, fitting, misfit):
    api.pipeline.output = call_text("glm47", "it", list(fitting.items()))
    body = {"tools": [{"type": kind, "name": "it"}], "thinking": {"type": "disabled"}}
    answer = (await api.messages(**body)).json()
    assert (answer["stop_reason"], answer["content"][0]["input"]) == ("tool_use", fitting)
    grammar = Grammar(last_family(api), api.pipeline.conversation)
    assert grammar.accepts_call(fitting, "it")
    assert not grammar.accepts_call(misfit, "it")


@every_family
@pytest.mark.parametrize("flat", [False, True])
async def test_a_custom_tool_on_chat(api, model, flat):
    grammar = {"syntax": "lark", "definition": "start: /.+/s"}
    custom = {
        "name": "note",
        "format": {"type": "grammar"} | (grammar if flat else {"grammar": grammar}),
    }
    body = {
        "model": model,
        "tools": [LOOK, {"type": "custom"} | (custom if flat else {"custom": custom})],
    }
    text = 'A "b"\n😀\\'
    api.pipeline.output = turn_text(model, "Hm.", "", [("look", {}), ("note", {"input": text})])
    whole = (await api.chat(**body)).json()
    assert api.pipeline.conversation.tools[1].input_grammar == ("lark", grammar["definition"])
    message = whole["choices"][0]["message"]
    streamed = fold_stream((await api.chat(**body, stream=True)).content)["choices"][0]["message"]
    for _, call in (message["tool_calls"], streamed["tool_calls"]):
        assert (call["type"], call["custom"]) == ("custom", {"name": "note", "input": text})

    choice = {"type": "custom", "custom": {"name": "note"}}
    await shown(api, api.chat(**body, messages=[*HELLO, message], tool_choice=choice))
    assert (
        json.loads(api.pipeline.conversation.messages[1].tool_calls[1].arguments)["input"] == text
    )
    assert callable_names(api) == ["note"]
    assert_fits(whole, "CreateChatCompletionResponse")


def loading(dialect):
    """A turn that searches and looks, and their results, of which the first loads `tide`."""
    found = [{"type": "tool_reference", "tool_name": "tide"}]
    if dialect == "responses":
        return [
            {"type": "tool_search_call", "call_id": "s", "arguments": {}},
            {"type": "function_call", "call_id": "l", "name": "look"},
            {"type": "tool_search_output", "call_id": "s", "tools": [TIDE, {"name": ""}]},
            {"type": "function_call_output", "call_id": "l", "output": "Calm."},
        ]
    results = {"s": found, "l": "Calm."}
    if dialect == "chat":
        calls = [{"id": key, "function": LOOK} for key in results]
        answers = [{"role": "tool", "tool_call_id": k, "content": c} for k, c in results.items()]
        return [{"role": "assistant", "tool_calls": calls}, *answers]
    calls = [{"type": "tool_use", "id": key, **LOOK} for key in results]
    answers = [{"type": "tool_result", "tool_use_id": k, "content": c} for k, c in results.items()]
    return [{"role": "assistant", "content": calls}, {"role": "user", "content": answers}]


@every_family
@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
@pytest.mark.parametrize("at_first", [[], [TIDE]], ids=["added later", "declared at once"])
async def test_a_deferred_tool_is_declared_where_it_is_loaded(api, model, dialect, at_first):
    field, tools = ("input", [LOOK, SEARCH]) if dialect == "responses" else ("messages", [LOOK])

    def ask(history, tools):
        body = {field: history, "tools": tools, "reasoning_effort": "none"}
        return shown(api, getattr(api, dialect)(model=model, **body))

    first = await ask(HELLO, tools + at_first)
    assert "High water." not in first
    second = await ask(HELLO + loading(dialect), [*tools, TIDE])
    assert second.startswith(first.removesuffix("<think></think>"))
    assert second.index("Calm.") < second.index("High water.")
    assert "tide" in callable_names(api)
    third = await ask(HELLO + loading(dialect) * 2, [*tools, TIDE])
    assert third.startswith(second.removesuffix("<think></think>"))
    assert third.count("High water.") == 1


async def test_a_found_tool_whose_grammar_would_be_refused_is_left_out(api):
    invalid = {"name": "odd", "strict": True, "parameters": {"type": "text"}}
    search, _, found, _ = loading("responses")
    found["tools"] = [invalid, {"name": "a\0"}, TIDE]
    response = await api.responses(input=[*HELLO, search, found], tools=[SEARCH])
    assert response.headers["x-guiderail-left-out"] == "tool:odd, tool:a_"
    assert list(callable_names(api)) == ["tool_search", "tide"]


async def test_a_deferred_tool_that_nothing_could_load_is_shown_at_once(api):
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    for request in (
        api.messages(tools=[hosted, LOOK, TIDE]),
        api.messages(tools=[TIDE]),
        api.responses(tools=[LOOK, TIDE]),
    ):
        assert "High water." in await shown(api, request)


@every_family
async def test_tools_and_settings_change_from_a_point_in_the_history(api, model):
    def anthropic(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    def update(**fields):
        return {"type": "configuration_update", **fields}

    look, tide = {"type": "function", **LOOK}, {"type": "function", **TIDE}
    for ask, field, changes in [
        (
            api.messages,
            "messages",
            [
                anthropic("tool_addition", type="tool_definition", definition=TIDE),
                anthropic("tool_removal", type="tool_reference", name="look"),
                anthropic("tool_addition", type="tool_reference", name="look")
                | {"output_config": {"effort": "low"}},
            ],
        ),
        (
            api.responses,
            "input",
            [
                update(tools={"add": [{"definition": tide}]}),
                update(tools={"remove": [look]}),
                update(tools={"add": [{"reference": look}]}, reasoning={"effort": "low"}),
            ],
        ),
    ]:
        for count, names in [(1, ["look", "tide"]), (2, ["tide"]), (3, ["look", "tide"])]:
            history = {field: [*HELLO, *changes[:count]]}
            text = await shown(api, ask(model=model, tools=[LOOK], **history))
            assert text.index("Hello") < text.index("High water.")
            assert callable_names(api) == names
        assert api.pipeline.conversation.effort == "low"
    replacing = update(tools={"replace": [{"definition": tide}]}, text={"format": {"schema": {}}})
    await shown(api, api.responses(model=model, tools=[LOOK], input=[*HELLO, replacing]))
    assert (callable_names(api), api.pipeline.conversation.answer.spec) == (["tide"], "{}")


async def test_changes_to_the_tools_cannot_multiply_a_requests_size(api):
    group = {"type": "namespace", "name": "sea"}
    tools = [group | {"tools": [TIDE | {"name": f"t{number}"} for number in range(1000)]}]
    changes = [{"remove": [group]}, {"add": [{"reference": group}]}]
    items = [{"type": "configuration_update", "tools": change} for change in changes]
    text = await shown(api, api.responses(tools=tools, input=HELLO + items))
    assert text.count("High water.") == 1000
    assert refusal(await api.responses(tools=tools, input=HELLO + items * 26)) == "input"
