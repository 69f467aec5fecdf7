"""A tool's grammar enforces its schema up to each stated limit, and lets go just past it."""

import json
from unittest import mock

import pytest
import xgrammar

from guiderail.parsers.schema.validation import call_misfit
from tests.support.grammars import Grammar, answer, call_text, chat, family, taking, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def names(count):
    return [f"k{number}" for number in range(count)]


def one(schema, misfit):
    return taking(schema), {"value": misfit}


def listing(keys, **more):
    return {"properties": dict.fromkeys(keys, INTEGER)} | more


# A limit, and for a size: parameters of that size, with arguments that do not fit them.
LIMITS = {
    "required keys that cannot stand in for another": (
        10,
        lambda n: (listing(names(n), required=names(n)), [(k, 1) for k in ["k1", *names(n)[1:]]]),
    ),
    "keys that cannot repeat": (3, lambda n: (listing(names(n)), [("k0", 1), ("k0", 2)])),
    "a guarded key": (
        64,
        lambda n: (listing(["k" * n], additionalProperties=True), {"k" * n: "x"}),
    ),
    "properties": (256, lambda n: (listing(names(n)), {"k0": "x"})),
    "characters of keys": (10_000, lambda n: (listing(["a", "k" * (n - 1)]), {"a": "x"})),
    "string length": (128, lambda n: one(STRING | {"maxLength": n}, "a" * (n + 1))),
    "states of a pattern": (
        1097,
        lambda n: one(STRING | {"pattern": f"^-[ab]{{1,{n}}}$"}, "-" + "a" * (n + 1)),
    ),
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


@pytest.mark.parametrize("name", ["glm", "k3"])
def test_a_turn_tracks_only_so_many_large_sets_of_required_keys(name):
    # Each tool's count of keys, whether it is strict, and whether it is exact.
    cases = [(6, False, True), (7, False, False), (10, True, True), (9, True, False)]
    cases += [(8, True, True), (7, True, False), (10, True, True)]
    tools = [
        tool(listing(names(count), required=names(count)), f"f{n}", strict)
        for n, (count, strict, _) in enumerate(cases)
    ]
    grammar = Grammar(name, chat(*tools))
    for n, (count, _, is_exact) in enumerate(cases):
        pairs = [(key, 1) for key in reversed(names(count))]
        assert grammar.accepts_call(pairs, f"f{n}")
        assert not grammar.accepts_call(pairs[1:], f"f{n}")
        assert grammar.accepts_call([*pairs[:-1], pairs[0]], f"f{n}") != is_exact, n


def test_key_patterns_that_limit_nothing_take_no_rules():
    def grammar(**more):
        declared = tool({"type": "object"} | more, strict=True)
        return family("k3").constraint(chat(declared), "full").spec

    assert grammar(patternProperties={"^.{1,25}$": {}}) == grammar()
    assert grammar(patternProperties={"^.{1,25}$": {}}, additionalProperties=False) != grammar()


def test_tracking_required_keys_takes_no_room_from_other_values():
    inner = listing(names(10), required=names(10))
    values = {
        "a": inner,
        "b": {"enum": [f"{n:018}" for n in range(1000)]},
        "c": listing(names(250)),
    }
    grammar = Grammar("smollm2", chat(tool({"properties": values | {"d": INTEGER}}, strict=True)))
    assert [grammar.accepts_call({"d": value}) for value in (1, "x")] == [True, False]


@pytest.mark.parametrize(("least", "accepted"), [(128, False), (129, True)])
def test_an_unquoted_string_is_counted_up_to_a_limit(least, accepted):
    grammar = Grammar("glm", chat(tool(taking(STRING | {"minLength": least}), strict=True)))
    assert grammar.accepts_call({"value": "a" * (least - 1)}) == accepted


def test_a_turn_counts_only_so_many_characters_of_strings():
    def limited(name, signs):
        properties = {sign: STRING | {"pattern": f"^[^{sign}]{{0,16}}$"} for sign in signs}
        return tool({"properties": properties}, name, strict=True)

    def counted(*tools):
        spec = family("smollm2").constraint(chat(*tools), "full").spec
        compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_grammar(spec)
        calls = (
            call_text("chatml", one.name, [(sign, "a" * 17)])
            for one in tools
            for sign in json.loads(one.declaration)["function"]["parameters"]["properties"]
        )
        return sum(not xgrammar.GrammarMatcher(compiled).accept_string(call) for call in calls)

    assert counted(limited("f", "0123")) == 2
    assert counted(*(limited(f"f{sign}", sign) for sign in "0123456789#%")) == 8


def test_costly_strings_take_no_room_from_the_arguments_after_them():
    limited = {f"k{n}": STRING | {"pattern": f"^[^{n}]*$", "maxLength": 128} for n in range(10)}
    grammar = Grammar("glm", chat(tool({"properties": limited | {"n": INTEGER}}, strict=True)))
    assert [grammar.accepts_call({"n": value}) for value in (1, "x")] == [True, False]
    assert not grammar.accepts_call({"k0": "a" * 129})


def test_tools_past_the_work_of_a_turn_keep_only_their_form():
    laborious = listing(names(50_000))
    for count, accepted in ((3, False), (4, True)):
        tools = [*(tool(laborious, name) for name in names(count)), tool(taking(INTEGER))]
        assert Grammar("smollm2", chat(*tools)).accepts_call({"value": "x"}) == accepted


def test_a_structural_tag_gets_no_longer_whitespace_than_the_limit():
    node = {"type": "json_schema", "json_schema": {"type": "object"}, "max_whitespace_cnt": 65}
    tag = answer("structural_tag", {"type": "structural_tag", "format": node})
    grammar = Grammar("smollm2", chat(answer=tag))
    assert [grammar.accepts("{" + " " * count + "}") for count in (64, 65)] == [True, False]


@pytest.mark.parametrize(("count", "is_checked"), [(50, True), (200, False)])
def test_validation_skips_a_pattern_that_unrolls_too_far(count, is_checked):
    repeating = tool(taking({"pattern": f"^(a{{{count}}}){{{count}}}$"}))
    assert bool(call_misfit(repeating, 0, '{"value": "b"}')) == is_checked


def test_validation_opens_nothing_that_a_schema_names(tmp_path):
    referring = tool(taking({"$ref": (tmp_path / "other.json").as_uri()}))
    with mock.patch("urllib.request.OpenerDirector.open") as opening:
        assert call_misfit(referring, 0, '{"value": 1}') is None
    opening.assert_not_called()
