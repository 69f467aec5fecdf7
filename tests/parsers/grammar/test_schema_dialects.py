"""Grammar and validation read a schema alike, whichever generator or draft it comes from."""

import json

import pytest

from guiderail.errors import RequestError
from guiderail.parsers.schema.pattern_automata import read_pattern
from guiderail.parsers.schema.validation import answer_misfit, call_misfit
from tests.support.grammars import Grammar, answer, chat, family, taking, tool

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
PAIR = {"type": "array", "items": [INTEGER, {"$ref": "#/properties/value/items/0"}]}


def fits(parameters, value):
    return call_misfit(tool(parameters), 0, json.dumps({"value": value})) is None


@pytest.mark.parametrize(
    ("pattern", "right", "wrong", "is_masked"),
    [
        (r"^[\w\s]+$", "a\xa0\u3000\ufeff", "a\x85", True),
        (r"^\S+$", "é", "a\xa0b", False),
        (r"^[^\s,]+$", "é", "a\u2003", False),
        (r"^(?!.*\s)", "é", "a\u2003", False),
        (r"^\p{Lu}\d$", "É1", "É٣", False),
        (r"^[\u{1F600}-\x{1F64F}]$", "😀", "a", True),
        (r"^\uD83D\uDE00$", "😀", "😁", True),
        (r"^[^\uD800-\uDBFF\uDC00-\uDFFF]$", "\ue000", "ab", True),
        (r"^a[^]b$", "a\nb", "ab", True),
        (r"^[^]a]$", "b", "]", True),
        (r"^\cJ\\cJ$", "\n\\cJ", "\n\n", True),
        (r"^(?<year>\d+)-\k<year>$", "20-20", "20-21", False),
        (r"^(?i)[a-z]+\z", "Ab", "a1", True),
        (r"^[[:alpha:][:digit:]_]+$", "a_1", "a]", True),
        (f"^({'|'.join(f'word{n}' for n in range(300))})$", "word299", "word300", False),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_pattern_is_read_in_the_clients_dialect(pattern, right, wrong, is_masked):
    parameters = taking(STRING | {"pattern": pattern})
    assert (fits(parameters, right), fits(parameters, wrong)) == (True, False)
    found, _ = read_pattern(pattern)
    assert found is None or right in found
    assert not is_masked or wrong not in found


@pytest.mark.parametrize(
    ("parameters", "right", "wrong"),
    [
        (taking(PAIR), [1, 2, "a"], [1, "a"]),
        (taking(PAIR | {"additionalItems": False}), [1, 2], [1, 2, 3]),
        (taking(PAIR) | {"$schema": DRAFT_7}, [1, 2], [1, "a"]),
        (taking(PAIR) | {"$schema": DRAFT_7.replace("http", "https")}, [1, 2], [1, "a"]),
        (taking(INTEGER | {"minimum": 0, "exclusiveMinimum": True}), 1, 0),
        (taking(INTEGER | {"maximum": 0, "exclusiveMaximum": False}), 0, 1),
        (taking({"dependencies": {"a": ["b"]}}), {"b": 1}, {"a": 1}),
        (taking({"dependencies": {"a": {"required": ["b"]}}}), {"a": 1, "b": 1}, {"a": 1}),
        (taking({"const": {"$id": "a#b", "items": []}}), {"$id": "a#b", "items": []}, {}),
        (
            taking({"$ref": "#count"}, definitions={"a": INTEGER | {"$id": "#count"}})
            | {"$schema": DRAFT_7},
            1,
            "a",
        ),
        (taking({"type": "number", "exclusiveMinimum": 0}), 1e-120, 0),
        (taking({"type": "number", "minimum": 1}), 1e300, 1e-300),
        (taking({"type": "number"}), 1e305, "a"),
        (taking(STRING | {"format": "ipv6"}), "1:2:3:4:5:6:7::", "1"),
        (taking(STRING | {"format": "hostname"}), "r3---sn.example.com", "r3--.example.com"),
    ],
)
def test_a_strict_tool_is_held_to_what_its_author_meant(parameters, right, wrong):
    grammar = Grammar("k3", chat(tool(parameters, strict=True)))
    for value, is_right in ((right, True), (wrong, False)):
        assert grammar.accepts_call({"value": value}) == fits(parameters, value) == is_right


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"$ref": DRAFT_7}, True, {"type": 5}),
        ({"$ref": f"{DRAFT_7}/definitions/nonNegativeInteger"}, 1, -1),
        ({"$dynamicRef": "#/$defs/count"}, 1, "a"),
        ({"anyOf": [{"const": n} for n in range(300)]}, 1, 300),
    ],
)
def test_a_part_of_an_answer_that_is_left_to_validation_may_have_any_type(schema, right, wrong):
    format_ = answer("json_schema", taking(schema, **{"$defs": {"count": INTEGER}}))
    assert Grammar("smollm2", chat(answer=format_)).accepts(json.dumps({"value": right}))
    assert answer_misfit(format_, json.dumps({"value": right})) is None
    assert answer_misfit(format_, json.dumps({"value": wrong})) is not None


def test_a_reference_to_nothing_in_a_metaschema_is_refused():
    declared = tool(taking({"$ref": f"{DRAFT_7}/definitions/none"}), strict=True)
    with pytest.raises(RequestError, match="names nothing"):
        family("k3").constraint(chat(declared), "full")


def test_a_dynamic_reference_may_evaluate_keys():
    parameters = {"$dynamicRef": "#/$defs/more", "unevaluatedProperties": False}
    parameters |= {"properties": {"a": INTEGER}, "$defs": {"more": {"properties": {"b": INTEGER}}}}
    assert Grammar("k3", chat(tool(parameters, strict=True))).accepts_call({"a": 1, "b": 1})
