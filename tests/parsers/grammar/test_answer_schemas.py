"""What an answer's grammar makes of its schema."""

import json
import random
from itertools import permutations

import pytest
import xgrammar
from jsonschema import Draft202012Validator

from guiderail.parsers.answer import plain_constraint
from guiderail.parsers.schema.validity import dialect_of
from tests.support.grammars import Grammar, answer, chat, taking

COMPILER = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1, cache_enabled=False)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
FILLED = STRING | {"minLength": 1}
ESCAPES = 'a\n"b" C:\\\t'


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def matcher_of(schema):
    constraint = plain_constraint(answer("json_schema", schema))
    assert constraint.type == "json_schema"
    compiled = COMPILER.compile_grammar(constraint.spec)

    def matches(text):
        matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        return matcher.accept_string(text) and matcher.is_terminated()

    return matches


def by_reference(reference, **definitions):
    return having(a={"$ref": reference}) | {"$defs": definitions}


# A schema, values that fit, and values that do not.
CASES = {
    "not empty": (FILLED, [ESCAPES, "\0"], [""]),
    "any line": (STRING | {"pattern": "^.+$"}, ['"a" \\'], ["", "a\nb"]),
    "any text": (STRING | {"pattern": r"^[\s\S]*$"}, ["", ESCAPES], [1]),
    "counted class": (STRING | {"pattern": "^[a-z]{2,500}$"}, ["a" * 500], ["a", "aB", "a" * 501]),
    "counted part": (STRING | {"pattern": "^#.{1,40}$"}, ["#" + '"' * 40], ["#" + "a" * 41]),
    "lookahead": (STRING | {"pattern": "^(?!x)", "maxLength": 2}, ["ab"], ["abc"]),
    "allOf": (
        {"allOf": [having(z=INTEGER), having(a=STRING)]},
        [{"z": 1, "a": ""}],
        [1, {}, {"z": 1}, {"z": "", "a": ""}],
    ),
    "oneOf beside properties": (
        {
            "type": "object",
            "properties": {"a": INTEGER, "b": INTEGER},
            "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        [{"a": 1}, {"b": 1}],
        ["hello", {}, {"a": ""}],
    ),
    "required alone": (
        {"type": "object", "required": ["a"]},
        [{"a": 1}, {"b": [], "a": {"c": [1, {}]}, "d": None}],
        [{}, {"b": 1}],
    ),
    "optional keys": (
        {"properties": {"a": FILLED, "b": INTEGER, "c": INTEGER}, "required": ["b"]},
        [{"b": 1}, {"a": "x", "b": 1}, {"b": 1, "c": 1}],
        [{}, {"a": "x", "c": 1}],
    ),
    "beside a reference": (
        {"$ref": "#/$defs/n", "maximum": 3, "$defs": {"n": INTEGER}},
        [3],
        [4, "a"],
    ),
    "reference into a list": (
        having(a={"anyOf": [INTEGER, STRING]}, b={"$ref": "#/properties/a/anyOf/0"}),
        [{"a": "", "b": 1}],
        [{"a": "", "b": ""}],
    ),
    "percent": (by_reference("#/$defs/P%5BI%5D", **{"P[I]": INTEGER}), [{"a": 1}], [{"a": ""}]),
    "tilde": (by_reference("#/$defs/a~1b", **{"a/b": INTEGER}), [{"a": 1}], [{"a": ""}]),
    "anchor": (by_reference("#n", n=INTEGER | {"$anchor": "n"}), [{"a": 1}], [{"a": ""}]),
    "recursion": (
        having(name=FILLED, kids={"type": "array", "items": {"$ref": "#"}}),
        [{"name": "a", "kids": [{"name": "b", "kids": []}]}],
        [{"name": "a", "kids": [{"name": "", "kids": []}]}],
    ),
    "old tuple": (
        {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array"}
        | {"items": [STRING, INTEGER], "minItems": 2, "maxItems": 2},
        [["a", 1]],
        [[], ["a"], [1, 1], ["a", 1, 1]],
    ),
    "many items": (
        {"type": "array", "items": FILLED, "minItems": 2, "maxItems": 200},
        [["a"] * 2, ["a"] * 200],
        [["a"], ["a"] * 201],
    ),
    "large enum": (having(a=FILLED, b={"enum": list(range(1500))}), [], [{"a": "a", "b": 1500}]),
    "exponents": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        [2e-05, 0.5, 1],
        [0, -2e-05, 1e16],
    ),
    "free object": (having(a={"type": "object", "properties": {}}), [{"a": {"b": 1}}], [{"a": []}]),
    "forbidden key": ({"properties": {"a": False, "b": INTEGER}}, [{}, {"b": 1}], [{"a": 1}]),
    "id with a fragment": (
        having(a=INTEGER | {"$id": "#a"}) | {"$schema": "http://json-schema.org/draft-07/schema#"},
        [{"a": 1}],
        [{"a": ""}],
    ),
    "more keys than listed": (
        having(a=INTEGER) | {"minProperties": 2},
        [{"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "draft 4 ids": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "id": "https://example.com/s"}
        | having(id={"$ref": "#n"}, b={"$ref": "https://example.com/s#/definitions/n"})
        | {"definitions": {"n": INTEGER | {"id": "#n"}}},
        [{"id": 1, "b": 1}],
        [{"id": "", "b": 1}, {"id": 1, "b": ""}],
    ),
    "draft 4 bound": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "type": "integer"}
        | {"minimum": 1, "exclusiveMinimum": True},
        [2],
        [1],
    ),
    "draft 7 dependencies": (
        {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
        | {"properties": {"a": INTEGER}, "dependencies": {"a": ["b"]}},
        [{}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "many keys": (
        {"properties": {f"k{n}": INTEGER for n in range(600)}},
        [{"k1": 1, "k599": 1}],
        [{"k599": ""}],
    ),
    "uint64": (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [0, 2**64 - 1], [-1]),
}


@pytest.mark.parametrize("case", CASES)
def test_an_answer_is_held_to_its_schema(case):
    schema, valid, invalid = CASES[case]
    oracle, matches = dialect_of(schema)(schema), matcher_of(schema)
    for value, fits in [(one, True) for one in valid] + [(one, False) for one in invalid]:
        assert oracle.is_valid(value) == fits, value
        for layout in ({}, {"indent": 2}, {"separators": (",", ":")}):
            assert matches(json.dumps(value, **layout)) == fits, (value, layout)


@pytest.mark.parametrize(
    ("least", "most"),
    [(0, 0), (2, 5), (0, 128), (0, 129), (1, 100), (60, 70), (300, 300), (150, 2000), (70, None)],
)
def test_a_length_is_counted_in_characters_at_any_size(least, most):
    rng = random.Random(0)
    ceiling = {} if most is None else {"maxLength": most}
    matches = matcher_of(STRING | {"minLength": least} | ceiling)
    edges = (least, (most or 500) - 128, most or 500)
    for length in {*range(104), *(abs(edge + step) for edge in edges for step in (-1, 0, 1))}:
        value = "".join(rng.choices('a é"\\\n🌊', k=length))
        fits = least <= len(value) and (most is None or len(value) <= most)
        assert matches(json.dumps(value, ensure_ascii=length % 2 == 0)) == fits, length
    assert not matches('"' + "\t" * max(least, 1) + '"')


def test_keys_keep_their_order_and_whitespace_its_bound():
    matches = matcher_of({"allOf": [having(z=INTEGER), having(a=INTEGER)]})
    assert matches("{" + " " * 12 + '"z": 1, "a": 2}')
    for text in ("{" + " " * 13 + '"z": 1, "a": 2}', '{"a": 2, "z": 1}', '{"z":1,"a":2,"b":3}'):
        assert not matches(text)


def test_the_keys_of_a_branch_may_stand_among_the_shared_ones():
    branches = [having(c=INTEGER, d=INTEGER), having(e=INTEGER)]
    matches = matcher_of(having(b=INTEGER, a=INTEGER) | {"oneOf": branches})
    orders = {"".join(keys) for keys in permutations("abcd")}
    accepted = {keys for keys in orders if matches(json.dumps(dict.fromkeys(keys, 1)))}
    assert accepted == {"bacd", "bcad", "bcda", "cbad", "cbda", "cdba"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("date-time", "2024-02-29T23:59:59.5+01:00"),
        ("duration", "P1DT2H"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
        ("email", "a.b+c@x-y.example"),
        ("email", '"a b"@[192.0.2.1]'),
        ("json-pointer", "/a~1b/0"),
        ("ipv4", "192.0.2.255"),
        ("ipv6", "2001:db8::1"),
        ("uri", "https://example.com/a?b=%20#c"),
    ],
)
def test_a_format_holds_beside_a_length(name, text):
    matches = matcher_of(having(a=FILLED, b=STRING | {"format": name}))
    assert matches(json.dumps({"a": "a", "b": text}))
    assert not matches(json.dumps({"a": "a", "b": "not one"}))


@pytest.mark.parametrize(
    "limit", [{"minLength": 9, "maxLength": 45}, {"minLength": 20}, {"maxLength": 156}]
)
def test_the_mask_of_a_counted_string_allows_exactly_the_tokens_that_fit(limit):
    schema = taking(STRING | limit)
    grammar = Grammar("smollm2", chat(answer=answer("json_schema", schema)))
    tokens = grammar.vocabulary.table.tokens
    # Those that the shortcuts must not decide wrongly: long, closing, escaping or not ASCII.
    odd = [n for n, t in enumerate(tokens) if len(t) > 20 or b'"' in t or b"\\" in t or n % 97 == 0]
    for written in (0, 7, 27, 28, 29, 44):
        matcher = grammar.after(grammar.vocabulary.encode_text('{"value": "' + "a" * written))
        allowed = grammar.allowed(matcher)
        for token_id in odd:
            accepted = matcher.accept_token(token_id)
            assert accepted == allowed[token_id], (written, tokens[token_id])
            matcher.rollback(int(accepted))
    for seed in range(5):
        ids = grammar.sample(random.Random(seed))
        Draft202012Validator(schema).validate(json.loads(grammar.vocabulary.decode(ids[:-1])))
