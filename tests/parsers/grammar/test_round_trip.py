"""Whatever a grammar lets a random sampler write, the family's parser reads back as fitting."""

import json
import random
import re

import pytest
from jsonschema import Draft202012Validator

from guiderail.parsers.events import CallArguments, CallEnd, CallStart, Text
from guiderail.parsers.glm47.free_values import FreeValues
from guiderail.parsers.schema.validation import call_misfit
from tests.support.grammars import FAMILIES, Grammar, answer, chat, family, taking, tool

STRING = {"type": "string"}
NODE = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "next": {"$ref": "#/$defs/node"}},
    "required": ["id"],
    "additionalProperties": False,
}
SCHEMAS = {
    "write": {
        "properties": {"path": STRING, "text": STRING, "append": {"type": "boolean"}},
        "required": ["path", "text"],
    },
    "write_all": {
        "properties": {
            'R&D "x"': {"type": "number", "exclusiveMinimum": -2.5, "maximum": 140},
            "港": {"enum": ["a b", 7, None, [1]]},
            "code": STRING | {"pattern": r"^[A-Z]{2}-\d+$"},
            "note": STRING | {"minLength": 1, "maxLength": 5},
            "tags": {"type": "array", "items": STRING, "maxItems": 2},
        },
        "required": ['R&D "x"', "港", "code", "note"],
    },
    "link": taking(
        {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}, **{"$defs": {"node": NODE}}
    ),
    "tally": {
        "properties": {"total": {"type": "boolean"}},
        "additionalProperties": {"type": "integer"},
    },
    "draw": {
        "oneOf": [
            taking({"const": "dot"}, additionalProperties=False),
            {
                "properties": {"value": {"const": "box"}, "size": {"type": "object"}},
                "required": ["value", "size"],
            },
        ]
    },
    "ping": {"properties": {}},
}
TOOLS = [tool(schema, name, strict=name == "write_all") for name, schema in SCHEMAS.items()]
REPLY = taking(STRING, additionalProperties=False)
ANSWERS = {
    "json_schema": (REPLY, lambda text: Draft202012Validator(REPLY).is_valid(json.loads(text))),
    "regex": (r" ?[a-c]{2}\n", re.compile(r" ?[a-c]{2}\n").fullmatch),
    "ebnf": ('root ::= "(" root ")" | "<"', re.compile(r"\(*<\)*").fullmatch),
    "structural_tag": (
        {"format": {"type": "tag", "begin": "a", "content": {"type": "any_text"}, "end": "]"}},
        re.compile(r"a[^\]]*\]").fullmatch,
    ),
}
REQUESTS = {
    "auto": {},
    "none": {"tool_choice": "none"},
    "required": {"tool_choice": "required"},
    "one call": {"tool_choice": "required", "parallel_tool_calls": False},
    "named": {"tool_choice": "required", "named_tool": "write_all"},
} | {kind: {"answer": answer(kind, spec)} for kind, (spec, _) in ANSWERS.items()}
MODES = [(name, thinking) for name in FAMILIES for thinking in (False, True)][:-1]
TURNS = 25
OPEN_VALUE = re.compile(r"<arg_value>((?!</arg_value><).)*(</arg_key>|</tool_call>)", re.DOTALL)


def read(name, conversation, ids):
    parser = family(name).parser(conversation)
    text, calls, ended = "", [], 0
    for event in parser.feed(ids) + parser.finish(cut=False):
        match event:
            case Text():
                text += event.text
            case CallStart():
                calls.append([event.name, ""])
            case CallArguments():
                calls[event.index][1] += event.text
            case CallEnd():
                ended += 1
    assert ended == len(calls)
    return text, calls


@pytest.mark.parametrize(("name", "thinking"), MODES)
@pytest.mark.parametrize("request_name", REQUESTS)
def test_a_sampled_turn_reads_back_as_what_was_asked(name, thinking, request_name, monkeypatch):
    # A GLM value that is never closed leaves its call to validation, which the next test covers.
    monkeypatch.setattr(FreeValues, "left_open", lambda self, member: None)
    conversation = chat(*TOOLS, thinking=thinking, **REQUESTS[request_name])
    grammar = Grammar(name, conversation)
    rng = random.Random(f"{name} {thinking} {request_name}")
    turns = [ids for _ in range(TURNS) if (ids := grammar.sample(rng))]
    assert len(turns) > TURNS // 3
    for ids in turns:
        raw = grammar.vocabulary.decode(ids)
        text, calls = read(name, conversation, ids)
        for called, arguments in calls:
            assert called in {one.name for one in conversation.callable_tools}, raw
            assert Draft202012Validator(SCHEMAS[called]).is_valid(json.loads(arguments)), raw
        if conversation.tool_choice == "required":
            assert calls and not text, raw
        if not conversation.parallel_tool_calls:
            assert len(calls) == 1, raw
        if conversation.answer:
            assert not text if calls else ANSWERS[request_name][1](text), raw


@pytest.mark.parametrize("request_name", ["required", "one call"])
def test_a_sampled_glm_call_is_invalid_only_after_an_open_value_and_then_reported(request_name):
    conversation = chat(*TOOLS, **REQUESTS[request_name])
    grammar, rng, reported = Grammar("glm", conversation), random.Random(request_name), 0
    by_name = {one.name: one for one in TOOLS}
    for ids in filter(None, (grammar.sample(rng) for _ in range(2 * TURNS))):
        raw = grammar.vocabulary.decode(ids)
        text, calls = read("glm", conversation, ids)
        assert calls and not text and (conversation.parallel_tool_calls or len(calls) == 1), raw
        for called, arguments in calls:
            if not Draft202012Validator(SCHEMAS[called]).is_valid(json.loads(arguments)):
                reported += 1
                assert OPEN_VALUE.search(raw) and call_misfit(by_name[called], 0, arguments), raw
    assert reported


@pytest.mark.parametrize("name", ["glm", "k3", "thinking_chatml"])
@pytest.mark.parametrize("request_name", ["auto", "none", "required", "json_schema"])
def test_a_budget_can_close_the_reasoning_anywhere(name, request_name):
    conversation = chat(*TOOLS, thinking=True, **REQUESTS[request_name])
    grammar = Grammar(name, conversation)
    rng = random.Random(name + request_name)
    closes = 0
    for _ in range(TURNS):
        ids = grammar.vocabulary.encode_text("Let me see") + (grammar.sample(rng) or [])
        parser = family(name).parser(conversation)
        for position, token_id in enumerate(ids):
            if not parser.in_reasoning:
                break
            closes += 1
            assert grammar.after(ids[:position] + parser.reasoning_close()) is not None
            parser.feed([token_id])
    assert closes > 3 * TURNS
