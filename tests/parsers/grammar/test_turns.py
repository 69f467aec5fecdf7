"""The turn round the calls: reasoning, text, tool choices and levels."""

import json
import os
import subprocess
import sys

import pytest

from guiderail.parsers.conversation import Tool
from tests.support import model_files
from tests.support.grammars import (
    FAMILIES,
    Grammar,
    answer,
    call_text,
    chat,
    family,
    taking,
    tool,
    xtml,
)
from tests.support.shared import shared_path

F, G = tool(taking({"type": "string"})), tool(None, "g")
THINKERS = ("glm", "k3", "thinking_chatml")


def turn(name, *, reasoning=None, text="", calls=()):
    kind = family(name).name
    written = [call_text(kind, call, [("value", "x")] if call == "f" else []) for call in calls]
    if kind != "kimi_k3":
        start = "" if reasoning is None else f"{reasoning}</think>"
        return start + text + ("\n" if kind == "chatml" else "").join(written)
    start = "" if reasoning is None else xtml(f"{reasoning}«/think»«response»")
    rest = "".join(written).replace(xtml("«/tools»«/message»«/response»«tools»"), "")
    return start + text + (rest or xtml("«/response»«/message»"))


TURNS = {
    "text": {"text": "Hi"},
    "text, f": {"text": "Hi", "calls": "f"},
    "f": {"calls": "f"},
    "g": {"calls": "g"},
    "f, g": {"calls": "fg"},
    "unknown": {"calls": "h"},
}


@pytest.mark.parametrize(
    ("name", "thinking"), [*((n, False) for n in FAMILIES), *((n, True) for n in THINKERS)]
)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"text", "text, f", "f", "g", "f, g"}),
        ({"parallel_tool_calls": False}, {"text", "text, f", "f", "g"}),
        ({"tool_choice": "none"}, {"text"}),
        ({"tool_choice": "required"}, {"f", "g", "f, g"}),
        ({"tool_choice": "required", "named_tool": "g"}, {"g"}),
        ({"allowed_tools": ("f",)}, {"text", "text, f", "f"}),
        ({"answer": answer("regex", "Hi")}, {"text", "f", "g", "f, g"}),
        ({"answer": answer("regex", "Ho"), "tool_choice": "none"}, set()),
        ({"answer": answer("regex", "Hi"), "tool_choice": "required"}, {"f", "g", "f, g"}),
    ],
)
def test_the_choice_of_tools_holds_at_every_level(name, thinking, fields, expected):
    reasoning = "Hmm." if thinking else None
    for level in ("full", "names", "off") if fields else ("full", "names"):
        grammar = Grammar(name, chat(F, G, thinking=thinking, **fields), level)
        turns = {label: turn(name, reasoning=reasoning, **parts) for label, parts in TURNS.items()}
        assert {label for label in turns if grammar.accepts(turns[label])} == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_with_nothing_to_enforce_has_no_grammar(name):
    assert family(name).constraint(chat(thinking=True), "full") is None
    assert family(name).constraint(chat(F), "off") is None
    constraint = family(name).constraint(chat(F), "full")
    assert (constraint.type, constraint.syntax) == ("full_assistant_ebnf", "ebnf")


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize(
    "fields", [{}, {"tool_choice": "required"}, {"answer": answer("regex", "a")}]
)
def test_a_call_may_end_the_reasoning_and_is_constrained(name, fields):
    grammar = Grammar(name, chat(F, thinking=True, **fields))
    assert grammar.accepts("Hmm." + turn(name, calls="f"))
    assert not grammar.accepts("Hmm." + turn(name, calls="g"))
    assert not grammar.accepts("Hmm.")


@pytest.mark.parametrize(
    "output",
    [
        "Hm«response»Yes«/response»«/message»",
        "Hm«/think«response»Yes«/message»",
        'Hm«tools»«call tool="g" index="12"»«/call»«/tools»«/message»',
    ],
)
def test_k3_may_leave_out_closing_tags(output):
    assert Grammar("k3", chat(G, thinking=True)).accepts(xtml(output))


def test_k3_cannot_slip_past_an_answer_by_leaving_out_tags():
    grammar = Grammar("k3", chat(thinking=True, answer=answer("regex", "Yes")))
    assert grammar.accepts(xtml("Hm«response»Yes«/message»"))
    for output in ("Hm«response»No«/message»", "Hm«/response»«/message»", "Hm«/message»"):
        assert not grammar.accepts(xtml(output))


@pytest.mark.parametrize("name", THINKERS)
def test_a_marker_spelled_in_ordinary_tokens_is_text(name):
    grammar = Grammar(name, chat(F, thinking=True, tool_choice="required"))
    whole = turn(name, reasoning="Hm", calls="f")
    spelled = grammar.vocabulary.encode_text(whole)
    assert not grammar.accepts(spelled)
    assert grammar.accepts(spelled + grammar.vocabulary.encode_markup(whole))


def test_a_glm_string_may_hold_markers_but_no_role_token():
    grammar = Grammar("glm", chat(F))
    assert grammar.accepts_call({"value": "a </think> b </tool_call><tool_call><arg_key>"})
    assert not grammar.accepts_call({"value": "a </arg_value> b"})
    assert not grammar.accepts_call({"value": "a <|assistant|> b"})


@pytest.mark.parametrize(("name", "folder"), [("glm47", "glm"), ("kimi_k3", "k3")])
def test_the_usual_outputs_are_accepted(name, folder):
    lines = shared_path("cases/outputs.jsonl").read_text().splitlines()
    cases = [
        case
        for case in map(json.loads, lines)
        if case["family"] == name
        and case["tools"]
        and not any(f"-{kind}-" in case["id"] for kind in ("recover", "literal", "cut"))
    ]
    assert len(cases) > 15
    for case, strict in ((case, strict) for case in cases for strict in (False, True)):
        tools = [Tool(t["function"]["name"], json.dumps(t), strict) for t in case["tools"]]
        grammar = Grammar(folder, chat(*tools, thinking=case["thinking"]))
        assert grammar.accepts(case["output"]), case["id"]


def test_a_spec_is_the_same_in_every_process_and_needs_no_xgrammar():
    parameters = taking({"type": ["object", "null", "string"], "properties": {"a": {}, "bc": {}}})
    script = f"""
import sys
from guiderail.parsers.conversation import Conversation, Tool
from guiderail.parsers.registry import load_family
tools = (Tool("f", {tool(parameters).declaration!r}),)
family = load_family({str(model_files.k3_files())!r})
print(family.constraint(Conversation((), tools, thinking=False), "full").spec, end="")
assert not {{"xgrammar", "torch"}} & sys.modules.keys()
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    spec = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert spec == family("k3").constraint(chat(tool(parameters)), "full").spec
