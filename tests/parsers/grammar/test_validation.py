"""Finished calls and answers, and the types of arguments."""

import json

import pytest

from guiderail.parsers.conversation import Tool
from guiderail.parsers.schema.argument_types import argument_types
from guiderail.parsers.schema.validation import answer_misfit, call_misfit
from tests.support.grammars import answer, taking, tool

INTEGER = {"type": "integer"}
UNEVALUATED = {"allOf": [{"patternProperties": {"^a": INTEGER}}], "unevaluatedProperties": False}


def misfit(schema, value, **root):
    return call_misfit(tool(taking(schema, **root)), 2, json.dumps({"value": value}))


@pytest.mark.parametrize(
    ("schema", "fits", "misfits", "path"),
    [
        ({"not": {"const": 3}}, 4, 3, "/value"),
        ({"uniqueItems": True}, [1, True, {"a": 1}], [{"a": 1}, {"a": 1.0}], "/value"),
        ({"items": {"maxLength": 2}}, ["ab"], ["a", "abc"], "/value/1"),
        ({"pattern": "^(?!x)"}, "a", "x", "/value"),
        ({"pattern": r"^\p{L}$"}, "é", "1", "/value"),
        ({"patternProperties": {"^a": INTEGER}}, {"b": ""}, {"a/~": ""}, "/value/a~1~0"),
        (
            {"patternProperties": {"^a": {}}, "additionalProperties": False},
            {"ab": 1},
            {"b": 1},
            "/value/b",
        ),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, "/value"),
        (UNEVALUATED, {"a": 1, "ab": 2}, {"a": 1, "b": 1}, "/value"),
        (UNEVALUATED, {"a": 1}, {"a": "x"}, "/value/a"),
        ({"oneOf": [INTEGER, {"minimum": 2}]}, 1, 3, "/value"),
        ({"pattern": r"^[a$]\$$"}, "$$", "a$\n", "/value"),
        ({"pattern": "(?m)^a$"}, "a\nb", "ab", "/value"),
        ({"multipleOf": 0.01}, 19.99, 19.991, "/value"),
        ({"multipleOf": 0.1}, 1e308, 0.30000000000000004, "/value"),
        ({"multipleOf": 1e-8}, -0.00000007, 1e-9, "/value"),
        ({"multipleOf": 3.0}, 3 * 10**400, 2**53 + 2, "/value"),
        ({"multipleOf": 2}, True, 3, "/value"),
        ({"format": "date"}, "2024-02-29", "2026-02-30", "/value"),
        ({"format": "date"}, 7, "2026-01-01\ud800", "/value"),
        ({"format": "date-time"}, "2026-12-31t09:00:00.5+01:00", "tomorrow at nine", "/value"),
        ({"format": "time"}, "23:59:60Z", "09:00:60Z", "/value"),
        ({"format": "duration"}, "P1DT2H", "PT", "/value"),
        ({"format": "email"}, "a.b@example.com", "a..b@example.com", "/value"),
        ({"format": "ipv6"}, "::ffff:1.2.3.4", "1::2::3", "/value"),
        ({"format": "uri"}, "urn:example:a%20b", "example.com/a", "/value"),
        ({"format": "regex"}, "^(?!a)\\d+$", "(a", "/value"),
        ({"items": {"format": "uuid"}, "format": "own"}, "text", ["1234"], "/value/0"),
    ],
)
def test_a_misfit_names_the_call_and_the_value(schema, fits, misfits, path):
    assert misfit(schema, fits) is None
    found = misfit(schema, misfits)
    assert (found.call_index, found.path) == (2, path)


def test_a_message_is_short_and_keeps_its_reason():
    found = misfit({"maxLength": 5}, "x" * 100_000)
    assert len(found.message) < 400
    assert found.message.endswith("is too long")


@pytest.mark.parametrize("arguments", ["", '{"a": ', "[]", '{"a": NaN}', "[" * 100_000])
def test_arguments_that_are_no_json_object_are_a_misfit(arguments):
    assert call_misfit(tool(None), 0, arguments).path == ""


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"enum": "abc"},
        {"maxLength": -1},
        {"pattern": "("},
        {"$ref": "urn:example:elsewhere"},
        {"$ref": "#/properties/value"},
    ],
)
def test_an_invalid_schema_shows_no_misfit(schema):
    assert misfit(schema, "value") is None


def test_a_reference_is_never_fetched(tmp_path):
    other = tmp_path / "other.json"
    other.write_text(json.dumps(INTEGER))
    assert misfit({"$ref": other.as_uri()}, "text") is None


BACKTRACKS = "^(a|a)*(a|aa)*\\1b$"
NAME = "a" * 200 + "!b"
DOUBLING = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": BACKTRACKS}, NAME),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "pattern": BACKTRACKS}, NAME),
        ({"additionalProperties": False, "patternProperties": {BACKTRACKS: {}}}, {NAME: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {BACKTRACKS: {}}}, {NAME: 1}),
        ({"$ref": "#/$defs/0"}, "text"),
    ],
    ids=["pattern", "other draft", "keys", "unevaluated", "doubling"],
)
def test_a_check_that_would_never_end_is_reported(schema, value):
    found = misfit(schema, value, **{"$defs": DOUBLING | {"40": INTEGER}})
    assert (found.call_index, found.path) == (2, "")
    assert "ran out of time" in found.message


@pytest.mark.timeout(60)
def test_a_pattern_too_large_to_compile_is_skipped():
    assert misfit({"pattern": "(((a{999}){999}){999}){999}"}, "a") is None


def test_a_large_call_is_checked_to_its_end():
    schema = {"items": {"properties": {"n": INTEGER}, "required": ["n"]}, "uniqueItems": True}
    items = [{"n": n} for n in range(5000)]
    assert misfit(schema, items) is None
    assert misfit(schema, [*items, {"n": "x"}]).path == "/value/5000/n"
    assert misfit({"uniqueItems": True}, [{"n": n} for n in range(30_000)]) is None


def test_null_fits_what_is_nullable():
    assert misfit(INTEGER | {"nullable": True, "enum": [1]}, None) is None
    assert misfit(INTEGER | {"nullable": True}, "x").path == "/value"
    assert misfit(INTEGER, None).path == "/value"


def test_only_a_json_answer_is_validated():
    positive = answer("json_schema", {"not": {"maximum": 0}})
    assert answer_misfit(positive, " 1 ") is None
    assert answer_misfit(positive, "0").call_index is None
    assert "not JSON" in answer_misfit(positive, "one").message
    assert answer_misfit(answer("regex", "a"), "a") is None


def test_argument_types_follow_references_and_alternatives():
    parameters = {
        "$defs": {"count": INTEGER},
        "properties": {
            "count": {"$ref": "#/$defs/count"},
            "ratio": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "narrowed": {"allOf": [{"type": ["string", "array"]}, {"type": "array"}]},
            "listed": {"enum": ["a", True]},
            "free": {},
        },
        "oneOf": [{"properties": {"points": {"type": "array"}}}, {}],
        "additionalProperties": {"type": ["boolean", "array"]},
    }
    types = argument_types(tool(parameters))
    assert {name: types(name) for name in [*parameters["properties"], "points", "other"]} == {
        "count": {"integer"},
        "ratio": {"integer", "number", "null"},
        "narrowed": {"array"},
        "listed": {"string", "boolean"},
        "free": None,
        "points": {"array"},
        "other": {"boolean", "array"},
    }


@pytest.mark.parametrize(
    "parameters", ["null", '"text"', '{"properties": 1}', "[" * 9999 + "]" * 9999]
)
def test_argument_types_are_unknown_without_a_schema(parameters):
    odd = Tool("f", f'{{"function": {{"name": "f", "parameters": {parameters}}}}}')
    assert argument_types(odd)("value") is None
    assert call_misfit(odd, 0, "{}") is None
