"""A tool's grammar enforces its schema up to each stated limit, and lets go just past it."""

import json
from unittest import mock

import pytest

from guiderail.parsers.answer import plain_constraint
from guiderail.parsers.schema.validation import call_misfit
from tests.support.grammars import Grammar, answer, chat, family, taking, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def names(count):
    return [f"k{number}" for number in range(count)]


def one(schema, misfit):
    return taking(schema), {"value": misfit}


def listing(keys, **more):
    return {"properties": dict.fromkeys(keys, INTEGER)} | more


# A limit, and for a size: parameters of that size, with arguments that do not fit them.
LIMITS = {
    "required keys": (
        6,
        lambda n: (listing(names(n), required=names(n)), [(k, 1) for k in names(n - 1)]),
    ),
    "keys that cannot repeat": (3, lambda n: (listing(names(n)), [("k0", 1), ("k0", 2)])),
    "a guarded key": (
        64,
        lambda n: (listing(["k" * n], additionalProperties=True), {"k" * n: "x"}),
    ),
    "properties": (256, lambda n: (listing(names(n)), {"k0": "x"})),
    "characters of keys": (10_000, lambda n: (listing(["a", "k" * (n - 1)]), {"a": "x"})),
    "string length": (32, lambda n: one(STRING | {"maxLength": n}, "a" * (n + 1))),
    "narrow count": (128, lambda n: one(STRING | {"pattern": f"^[ab]{{1,{n}}}$"}, "a" * (n + 1))),
    "pattern length": (1000, lambda n: one(STRING | {"pattern": f"^a(?#{'x' * (n - 7)})$"}, "b")),
    "digits of a bound": (15, lambda n: one(INTEGER | {"maximum": 10**n - 1}, 10**n)),
    "items": (
        128,
        lambda n: one({"type": "array", "items": {"const": 1}, "maxItems": n}, [1] * (n + 1)),
    ),
    "enum": (1000, lambda n: one(INTEGER | {"enum": list(range(n))}, n)),
    "alternatives": (256, lambda n: one({"anyOf": [{"const": k} for k in range(n)]}, n)),
    "combined parts": (
        63,
        lambda n: one({"allOf": [INTEGER | {"maximum": k} for k in range(n)]}, 1),
    ),
}


@pytest.mark.parametrize("case", LIMITS)
def test_a_schema_holds_up_to_a_limit_and_is_opened_past_it(case):
    limit, build = LIMITS[case]
    for size in (limit, limit + 1):
        parameters, misfit = build(size)
        grammar = Grammar("smollm2", chat(tool(parameters, strict=True)))
        assert grammar.accepts_call(misfit) == (size > limit)


@pytest.mark.parametrize(("least", "accepted"), [(12, False), (13, True)])
def test_an_unquoted_string_is_counted_up_to_a_short_minimum(least, accepted):
    grammar = Grammar("glm", chat(tool(taking(STRING | {"minLength": least}), strict=True)))
    assert grammar.accepts_call({"value": "short"}) == accepted


def test_a_turn_counts_only_so_many_characters_of_strings():
    limited = {f"k{n}": STRING | {"pattern": f"^[^{n}]{{0,32}}$"} for n in range(9)}
    turn = chat(tool({"properties": limited}, strict=True))
    assert family("smollm2").constraint(turn, "full").spec.count("{0,32}") == 4


def test_tools_past_the_work_of_a_turn_keep_only_their_form():
    laborious = listing(names(50_000))
    for count, accepted in ((3, False), (4, True)):
        tools = [*(tool(laborious, name) for name in names(count)), tool(taking(INTEGER))]
        assert Grammar("smollm2", chat(*tools)).accepts_call({"value": "x"}) == accepted


def test_a_structural_tag_gets_no_longer_whitespace_than_the_limit():
    node = {"type": "json_schema", "json_schema": {"type": "object"}, "max_whitespace_cnt": 65}
    tag = answer("structural_tag", {"type": "structural_tag", "format": node})
    assert json.loads(plain_constraint(tag).spec)["format"]["max_whitespace_cnt"] == 64


@pytest.mark.parametrize(("count", "is_checked"), [(50, True), (200, False)])
def test_validation_skips_a_pattern_that_unrolls_too_far(count, is_checked):
    repeating = tool(taking({"pattern": f"^(a{{{count}}}){{{count}}}$"}))
    assert bool(call_misfit(repeating, 0, '{"value": "b"}')) == is_checked


def test_validation_opens_nothing_that_a_schema_names(tmp_path):
    referring = tool(taking({"$ref": (tmp_path / "other.json").as_uri()}))
    with mock.patch("urllib.request.OpenerDirector.open") as opening:
        assert call_misfit(referring, 0, '{"value": 1}') is None
    opening.assert_not_called()
