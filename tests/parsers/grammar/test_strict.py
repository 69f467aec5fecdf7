"""What a strict tool and an answer both enforce, beyond a plain tool."""

import json
import random
import re
from itertools import product

import pytest
from jsonschema import Draft202012Validator

from guiderail.parsers.schema.argument_types import argument_types
from guiderail.parsers.schema.pattern_automata import not_matching, read_pattern
from tests.support.grammars import Grammar, answer, call_text, chat, taking, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
CAR = {"properties": {"kind": {"const": "car"}}}
PLATE = {"properties": {"plate": STRING}, "required": ["plate"]}
KIND = {"properties": {"kind": {"enum": ["foot", "car"]}}, "required": ["kind"]}

# The schema of an object, objects that fit, and objects that do not.
OBJECTS = {
    "listed key names": (
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        [{"b": 1, "a": 2}],
        [{"c": 1}, {"a": None}],
    ),
    "key names": (
        {"propertyNames": {"pattern": "^[a-z]+$", "maxLength": 3}},
        [{"abc": 1}],
        [{"abcd": 1}, {"A": 1}],
    ),
    "key patterns": (
        {
            "properties": {"x-id": {"minimum": 1}, "on": {"type": "boolean"}},
            "patternProperties": {"^x-": INTEGER, "z$": {"maximum": 5}},
        },
        [{"x-id": 1, "on": True}, {"x-route": 9, "only": []}, {"x-z": 5}],
        [{"x-id": 0}, {"x-id": []}, {"x-route": []}, {"x-z": 6}, {"on": 1}],
    ),
    "only key patterns": (
        {"patternProperties": {"^x-": INTEGER}, "additionalProperties": False},
        [{"x-route": 7}],
        [{"route": 7}],
    ),
    "counts": (
        {"minProperties": 1, "maxProperties": 2},
        [{"a": 1}, {"a": 1, "b": 1}],
        [{}, {"a": 1, "b": 1, "c": 1}],
    ),
    "whole objects": (
        {"enum": [{"a": 1}, {"a": 2, "b": [3]}]},
        [{"a": 1}, {"b": [3], "a": 2}],
        [{"a": 2}, {"a": 1, "b": [3]}],
    ),
    "then": (
        KIND | {"if": CAR, "then": PLATE},
        [{"kind": "foot"}, {"kind": "car", "plate": "X1"}],
        [{"kind": "car"}],
    ),
    "dependent keys": (
        KIND | {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"b": PLATE}},
        [{"kind": "car"}, {"kind": "car", "plate": "X1", "b": 1}],
        [{"kind": "car", "a": 1}, {"kind": "car", "b": 1}],
    ),
    "only one branch": (
        {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "not": (
        taking({"type": ["integer", "boolean"], "not": {"enum": [0, True]}}),
        [{"value": -1}, {"value": False}],
        [{"value": 0}, {"value": True}],
    ),
    "multiples": (
        taking(INTEGER | {"multipleOf": 15, "maximum": 100}),
        [{"value": -45}, {"value": 0}, {"value": 90}],
        [{"value": 20}, {"value": 105}],
    ),
    "unevaluated": (
        {"allOf": [KIND, {"properties": {"a": INTEGER}}], "unevaluatedProperties": False},
        [{"kind": "car", "a": 1}],
        [{"kind": "car", "b": 1}],
    ),
}


@pytest.mark.parametrize("place", ["glm", "k3", "smollm2", "answer"])
@pytest.mark.parametrize("case", OBJECTS)
def test_an_object_is_held_to_its_schema(place, case):
    schema, valid, invalid = OBJECTS[case]
    schema = {"type": "object"} | schema
    if place == "answer":
        grammar = Grammar("smollm2", chat(answer=answer("json_schema", schema)))
    else:
        grammar = Grammar(place, chat(tool(schema, strict=True)))
    for value, fits in [*product(valid, [True]), *product(invalid, [False])]:
        assert Draft202012Validator(schema).is_valid(value) == fits, value
        is_answer = place == "answer"
        accepted = grammar.accepts(json.dumps(value)) if is_answer else grammar.accepts_call(value)
        assert accepted == fits, value


@pytest.mark.parametrize("name", ["glm", "k3", "smollm2"])
def test_a_format_binds_only_a_strict_tool(name):
    parameters = taking(STRING | {"format": "date-time"})
    for strict in (False, True):
        grammar = Grammar(name, chat(tool(parameters, strict=strict)))
        assert grammar.accepts_call({"value": "2026-03-01T09:30:00Z"})
        assert grammar.accepts_call({"value": "tomorrow at nine"}) != strict


@pytest.mark.parametrize("name", ["glm", "k3"])
def test_quoted_and_unquoted_strings_are_counted_in_one_tool(name):
    short = STRING | {"maxLength": 128}
    parameters = {"properties": {"title": short, "tags": {"type": "array", "items": short}}}
    grammar = Grammar(name, chat(tool(parameters, strict=True)))
    for title, tag in product((128, 129), repeat=2):
        accepted = grammar.accepts_call({"title": "t" * title, "tags": ["t" * tag]})
        assert accepted == (title == tag == 128)


@pytest.mark.parametrize("name", ["glm", "smollm2"])
@pytest.mark.parametrize("pattern", ["", "^[^/]*$", "^(?!.*<!-)"])
def test_shortcuts_leave_every_mask_exact(name, pattern):
    parameters = taking(STRING | {"pattern": pattern, "maxLength": 40})
    grammar = Grammar(name, chat(tool(parameters, strict=True), tool_choice="required"))
    opening = {"glm": "<tool_call>f<arg_key>value</arg_key><arg_value>"}.get(
        name, '<tool_call>\n{"name": "f", "arguments": {"value": "'
    )
    tokens = grammar.vocabulary.table.tokens
    odd = [n for n, t in enumerate(tokens) if t and (len(t) > 12 or not t.strip().isalpha())]
    for written in ("", "a<", "a" * 23, "a" * 24, "a" * 33 + "<", "a" * 39):
        matcher = grammar.after(grammar.vocabulary.encode_markup(opening + written))
        allowed = grammar.allowed(matcher)
        for token_id in odd:
            accepted = matcher.accept_token(token_id)
            assert accepted == allowed[token_id], (written, tokens[token_id])
            matcher.rollback(int(accepted))


@pytest.mark.parametrize(("name", "marker"), [("glm", "</arg_"), ("k3", "<|close|")])
def test_a_counted_string_has_no_dead_end_in_a_marker(name, marker):
    parameters = {"properties": {"title": STRING | {"maxLength": 40}, "page": INTEGER}}
    grammar = Grammar(name, chat(tool(parameters, strict=True)), plain_controls=True)
    assert grammar.accepts_call({"title": f"a {marker[:-1]} b", "page": 1})
    start = call_text(grammar.model.name, "f", [("title", "@")]).partition("@")[0]
    encode = grammar.vocabulary.encode_markup
    assert grammar.after(encode(start + marker[:-1])) is not None
    assert grammar.after(encode(start + marker[:-1]) + encode(marker[-1])) is None


def test_glm_takes_a_type_from_a_condition_or_a_keys_pattern():
    parameters = KIND | {"if": CAR, "then": PLATE, "patternProperties": {"^x-": STRING}}
    types = argument_types(tool(parameters, strict=True))
    assert [types("plate"), types("x-id"), types("id")] == [{"string"}, {"string"}, None]


def random_pattern(rng, depth=0):
    def piece():
        if rng.random() < 0.15:
            return rng.choice(["^", "$", r"\b", "(?<=a)", "(?<![ab])"])
        if depth < 2 and rng.random() < 0.2:
            return f"(?{rng.choice('=!')}{random_pattern(rng, depth + 1)})"
        atom = rng.choice(["a", "b", " ", ".", "[^a]", r"\w", "(?i:A)"])
        if depth < 2 and rng.random() < 0.3:
            atom = f"({random_pattern(rng, depth + 1)})"
        return atom + rng.choice(["", "", "", "?", "*", "+", "{2}", "{0,2}"])

    branches = range(rng.choice([1, 1, 2]))
    return "|".join("".join(piece() for _ in range(rng.randint(1, 3))) for _ in branches)


TEXTS = ["".join(letters) for size in range(5) for letters in product("ab ", repeat=size)]


def test_an_automaton_holds_exactly_what_a_search_finds():
    rng, checked = random.Random(0), 0
    for pattern in (random_pattern(rng) for _ in range(150)):
        found, missed = read_pattern(pattern)[0], read_pattern(not_matching(pattern))[0]
        if found and missed:
            checked += 1
            for text in TEXTS:
                matches = bool(re.search(pattern, text))
                assert (text in found, text in missed) == (matches, not matches), (pattern, text)
    assert checked > 130


def test_a_hyphen_beside_a_class_is_no_range():
    found, _ = read_pattern(r"^(?<user>[\w-.]+)@[.-\d]\-$")
    assert ["a-b.c@--" in found, "a@1-" in found, "a@/-" in found] == [True, True, False]


@pytest.mark.parametrize("pattern", [r"^(.)\1$", r"^(?!(.)\1)a", "(?<=ab) ", "^(?!.*(?<!ab) )a"])
def test_what_no_automaton_holds_lets_more_fit_and_never_less(pattern):
    found, _ = read_pattern(pattern)
    assert all(text in found for text in TEXTS if re.search(pattern, text))
    assert "" not in found


@pytest.mark.parametrize("pattern", ["(", "a.{30}$", "(((){999}){999}){999}"])
def test_a_pattern_that_is_too_costly_is_given_up(pattern):
    assert read_pattern(pattern)[0] is None
