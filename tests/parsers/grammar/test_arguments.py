"""What a tool's grammar makes of its schema."""

import itertools
import json

import pytest
from jsonschema import Draft202012Validator

from guiderail.errors import RequestError
from tests.support.grammars import FAMILIES, Grammar, call_text, chat, family, taking, tool, xtml

FORMATS = ("glm", "k3", "smollm2")
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
POINT = {"type": "object", "properties": {"x": INTEGER, "xs": STRING}}
TREE = {
    "type": "object",
    "properties": {"n": INTEGER, "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    "required": ["n"],
}
DEFINITIONS = {"tree": TREE, "a/b": INTEGER, "small": {"$anchor": "small", "maximum": 3}}

# The schema of one argument, values that fit, and values that do not.
VALUES = {
    "integer": (INTEGER, [0, -12, 10**30], [1.5, "x", [1], None]),
    "number": ({"type": "number"}, [1, -0.25, 1e-7, 3e21], ["1a", True]),
    "bounds": ({"type": "number", "minimum": 1, "maximum": 100}, [1, 99.9, 100], [0.9, 1000]),
    "nullable": ({"type": ["integer", "null"]}, [3, None], ["x", False]),
    "enum": ({"enum": ['a"b', "é\n", 2, None, False]}, ['a"b', "é\n", 2.0, None], ["a", 3, True]),
    "typed enum": ({"type": "string", "enum": ["a", 1]}, ["a"], ["b", 1]),
    "const": ({"const": {"a": [1], "b": "x"}}, [{"b": "x", "a": [1]}], [{"a": [1]}, {"b": "y"}]),
    "items": (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        [[1, 2], [1, 2, 3]],
        [[], [1], [1, 2, 3, 4], [1, "2"]],
    ),
    "any items": ({"type": "array"}, [[], [{"a": [None, "\\"]}, 1]], [{}]),
    "tuple": (
        {"type": "array", "prefixItems": [STRING, INTEGER], "items": False},
        [[], ["a"], ["a", 1]],
        [[1], ["a", 1, 1]],
    ),
    "open object": (POINT, [{}, {"xs": "a", "xsy": 1, "": 2, "é": 3}], [{"x": "1"}, {"xs": 1}]),
    "closed object": (POINT | {"additionalProperties": False}, [{"x": 1}], [{"y": 1}]),
    "map": ({"type": "object", "additionalProperties": INTEGER}, [{"a": 1}], [{"a": "1"}]),
    "patterned map": (
        {"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": False},
        [{"ab": 1}],
        [{"ab": None}],
    ),
    "recursion": (
        {"$ref": "#/$defs/tree"},
        [{"kids": [{"n": 2, "kids": [{"n": 3}]}], "n": 1}],
        [{"n": 1, "kids": [{"n": 2, "kids": [{}]}]}],
    ),
    "escaped ref and anchor": ({"$ref": "#/$defs/a~1b", "allOf": [{"$ref": "#small"}]}, [3], [4]),
    "allOf": (
        {"allOf": [POINT, {"required": ["x"]}, {"properties": {"x": {"minimum": 5}}}]},
        [{"x": 5}],
        [{}, {"x": 4}],
    ),
    "oneOf": (
        {"type": "object", "oneOf": [taking({"const": "a"}), {"required": ["b"]}]},
        [{"value": "a"}, {"b": 1}],
        [{"value": "b"}, {}],
    ),
    "if": (INTEGER | {"if": {"minimum": 9}, "else": {"const": 1}}, [1, 9], [2]),
    "boolean schemas": (
        {"type": "object", "properties": {"yes": True, "no": False}},
        [{"yes": [1]}],
        [{"no": 1}],
    ),
}
STRICT_VALUES = {
    "short": ({"minLength": 2, "maxLength": 4}, ["é\n", 'a"\\b', "<_|"], ["a", "abcde"]),
    "longer than a marker": ({"maxLength": 26}, ["<b>bold</b>", "a_b|c", "x" * 26], ["x" * 27]),
    "not empty": ({"minLength": 1}, ["a", "<a_b> |" * 9], [""]),
    "minimum": ({"minLength": 3}, ["the", "<b>", "<a_b> |" * 9], ["", "an"]),
    "pattern": ({"pattern": r"^\d{2}-[a-f]+$"}, ["12-ab"], ["1-ab", "12-", "12-abg"]),
    "pattern and length": ({"pattern": "^[0-9]+$", "maxLength": 3}, ["123"], ["1234", "a"]),
    "counted": ({"maxLength": 50}, ["<a_b> |</b>" * 4, "é" * 50], ["a" * 51, "</a" * 17]),
    "long minimum": ({"minLength": 20}, ["a" * 20], ["a" * 19]),
    "wide pattern": ({"pattern": "^[^/]+$"}, ["<a_b> |.txt"], ["", "a/b"]),
    "search": ({"pattern": r"\d{2}"}, ["<a> 12 b"], ["1 2"]),
    "long search": (
        {"pattern": "[a-f0-9]{8}(-[a-f0-9]{12}){3}"},
        ["<" + "a" * 8 + ("-" + "a" * 12) * 3],
        ["a-a"],
    ),
    "lookahead": ({"pattern": r"^(?!\.$)\d*\.?\d*$"}, ["12.50", ".5"], [".", "twelve"]),
    "any pattern and length": ({"pattern": "^a.*b$", "maxLength": 4}, ["a<>b"], ["acccb", "ab."]),
    "prefix": ({"pattern": "^https?://"}, ["http://a/b_c?d"], ["ftp://a"]),
}


def check_values(name, parameters, valid, invalid, **options):
    oracle = Draft202012Validator(parameters)
    grammar = Grammar(name, chat(tool(parameters, strict=True)), **options)
    for value in valid + invalid:
        fits = any(value is one for one in valid)
        assert oracle.is_valid({"value": value}) == fits, value
        assert grammar.accepts_call({"value": value}) == fits, value


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("case", VALUES)
def test_a_value_is_held_to_its_schema(name, case):
    schema, valid, invalid = VALUES[case]
    check_values(name, taking(schema, **{"$defs": DEFINITIONS}), valid, invalid)


@pytest.mark.parametrize(
    ("name", "plain"), [*((name, False) for name in FORMATS), ("glm", True), ("k3", True)]
)
@pytest.mark.parametrize("case", STRICT_VALUES)
def test_strict_adds_patterns_and_lengths(name, plain, case):
    schema, valid, invalid = STRICT_VALUES[case]
    parameters = taking(STRING | schema)
    check_values(name, parameters, valid, invalid, plain_controls=plain)
    assert Grammar(name, chat(tool(parameters))).accepts_call({"value": invalid[0]})


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "schema", [{"maxLength": 280}, {"pattern": r"^(a)\1|."}, {"pattern": "^.{1,5000}$"}]
)
def test_a_costly_limit_opens_that_value_alone(name, schema):
    parameters = {"properties": {"text": STRING | schema, "count": INTEGER}}
    grammar = Grammar(name, chat(tool(parameters, strict=True)))
    assert grammar.accepts_call({"text": "a <b_c> | " * 60, "count": 1})
    assert not grammar.accepts_call({"text": "b", "count": "many"})


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_come_in_any_order_and_required_ones_once(name):
    parameters = {"properties": dict.fromkeys("abcde", INTEGER), "required": ["a", "b", "c"]}
    grammar = Grammar(name, chat(tool(parameters)))
    for keys in itertools.permutations("abcd"):
        assert grammar.accepts_call(dict.fromkeys(keys, 1))
    for keys in ("", "ab", "cbd", "abca", "abcz"):
        assert not grammar.accepts_call([(key, 1) for key in keys])


@pytest.mark.parametrize("name", FORMATS)
def test_required_arguments_are_all_needed_however_many(name):
    keys = [f"k{number}" for number in range(40)]
    grammar = Grammar(name, chat(tool({"properties": {}, "required": keys})))
    assert grammar.accepts_call(dict.fromkeys(reversed(keys), 1))
    assert grammar.accepts_call(dict.fromkeys(keys[1::2] + keys[::2], 1))
    for missing in (0, 20, 39):
        rest = [(key, 1) for key in keys[:missing] + keys[missing + 1 :]]
        assert not grammar.accepts_call(rest)
        assert not grammar.accepts_call(rest[::-1])
    assert not grammar.accepts_call([(key, 1) for key in [*keys[:-1], keys[0]]])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("parameters", "complete"),
    [
        (None, True),
        ({"type": "object", "properties": {}}, True),
        ({"$ref": "#/$defs/p", "$defs": {"p": POINT}}, True),
        ({"type": "object"}, False),
        (POINT | {"additionalProperties": True}, False),
        ({"$ref": "#/$defs/p", "$defs": {"p": POINT | {"patternProperties": {"^y": {}}}}}, False),
        (POINT | {"$ref": "#/nowhere"}, False),
        ({"allOf": [POINT]}, False),
    ],
)
def test_only_a_complete_list_of_names_is_closed(name, parameters, complete):
    grammar = Grammar(name, chat(tool(parameters)))
    assert grammar.accepts_call({})
    assert grammar.accepts_call({"y": 1}) != complete


@pytest.mark.parametrize("name", FORMATS)
def test_a_listed_argument_cannot_pass_as_an_unlisted_one(name):
    longest = "maximum_line_length"
    listed = {longest[:length] for length in (1, 5, 6, 12, len(longest))}
    parameters = {"properties": dict.fromkeys(listed, INTEGER), "additionalProperties": True}
    grammar = Grammar(name, chat(tool(parameters)))
    for key in (longest[:length] for length in range(1, len(longest) + 1)):
        assert grammar.accepts_call({key: 1, f"{key}z": "a"})
        assert grammar.accepts_call({key: "a"}) == (key not in listed)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("start", ["", "n", "na", "name", "names", "né", "namesake_of", "other"])
def test_listing_keys_masks_no_start_of_another_key(name, start):
    def allowed(*listed):
        schema = {"type": "object", "properties": {key: {} for key in listed}}
        grammar = Grammar(name, chat(tool(taking(schema))))
        call = call_text(grammar.model.name, "f", [("value", {f"{start}@": 1})])
        ids = grammar.vocabulary.encode_markup(call.partition("@")[0])
        return grammar.allowed(grammar.after(ids)).tolist()

    assert allowed("name", "namesake_of_it", "né") == allowed()


@pytest.mark.parametrize("name", FAMILIES)
def test_names_may_hold_any_character(name):
    keys = ['say "hi"', "C:\\dir\\", "R&D", "港口 🌊", "r1 self", "a\nb", "Token(1)"]
    odd = tool({"properties": dict.fromkeys(keys, INTEGER), "required": keys[:3]}, 'é"\\&')
    grammar = Grammar(name, chat(odd, tool_choice="required"))
    assert grammar.accepts_call(dict.fromkeys(keys, 1), odd.name)
    assert not grammar.accepts_call(dict.fromkeys(keys[1:], 1), odd.name)


def test_the_type_that_k3_writes_binds_the_value():
    grammar = Grammar("k3", chat(tool(taking({"type": ["integer", "boolean"]}))))
    call = '«tools»«call tool="f" index="1"»«argument key="value" type="{}"»{}«/argument»«/call»'
    accepted = {
        (kind, text)
        for kind in ("number", "boolean", "string")
        for text in ("7", "true")
        if grammar.accepts(xtml(call.format(kind, text) + "«/tools»«/message»"))
    }
    assert accepted == {("number", "7"), ("boolean", "true")}


@pytest.mark.parametrize(
    ("text", "accepted"),
    [('{"a":[1,2],"b":3}', True), ('{"a": [1, 2]}', True), ('{"a":  1}', False), ("{ }", False)],
)
def test_whitespace_in_json_is_one_optional_space(text, accepted):
    grammar = Grammar("glm", chat(tool(taking({"type": "object"}))))
    assert grammar.accepts_call({"value": text}) == accepted


@pytest.mark.parametrize("name", FORMATS)
def test_level_names_keeps_the_name_and_the_form(name):
    grammar = Grammar(name, chat(tool(taking(INTEGER)), tool_choice="required"), "names")
    assert grammar.accepts_call({"other": "x", "more": [1]})
    assert not grammar.accepts_call({"value": 1}, "g")


@pytest.mark.parametrize("name", FORMATS)
def test_a_schema_is_read_as_its_writer_meant_it(name):
    properties = {
        "count": INTEGER | {"nullable": True},
        "point": {"allOf": [POINT], "nullable": True},
        "loud": {"type": "INTEGER"},
        "mistake": {"type": "array", "enum": ["x"]},
        "banned": False,
        "also_banned": {"not": {}},
    }
    grammar = Grammar(name, chat(tool({"properties": properties})))
    assert grammar.accepts_call({"count": None, "point": None, "loud": 1, "mistake": ["x"]})
    for arguments in ({"count": "x"}, {"loud": "x"}, {"banned": 1}, {"also_banned": 1}):
        assert not grammar.accepts_call(arguments)


def nested(wrap, depth):
    schema = INTEGER
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def doubling(keyword, depth):
    references = [[{"$ref": f"#/$defs/{level + 1}"}] * 2 for level in range(depth)]
    definitions = {str(level): {keyword: pair} for level, pair in enumerate(references)}
    return taking({"$ref": "#/$defs/0"}, **{"$defs": definitions | {str(depth): INTEGER}})


ODD_PARAMETERS = {
    "a string": "text",
    "a list": [1],
    "false": False,
    "not an object": STRING,
    "wrong keywords": {"type": 7, "properties": [], "required": "value", "allOf": {}, "$id": 1},
    "wrong values": taking({"type": [[]], "enum": 1, "minimum": "1", "items": 3, "$ref": {}}),
    "contradiction": taking({"type": "string", "enum": []}),
    "huge bounds": taking(INTEGER | {"maximum": 10**400, "minimum": -1e308}),
    "unwritable": {"properties": {"\0": STRING, "\ud800": {"enum": ["\0"]}, "value": INTEGER}},
    "remote reference": taking({"$ref": "urn:example:elsewhere"}),
    "reference loop": taking({"$ref": "#/properties/value"}),
    "deep": taking({"anyOf": [INTEGER, nested(taking, 200)]}),
    "deep allOf": taking(nested(lambda schema: {"allOf": [schema]}, 200)),
    "doubling anyOf": doubling("anyOf", 60),
    "doubling allOf": doubling("allOf", 60),
    "product": taking({"allOf": [{"anyOf": [{"maximum": n}, {}]} for n in range(1, 200)]}),
    "many properties": {"properties": {f"p{n}": INTEGER for n in range(5000)}},
    "large enum": taking({"enum": list(range(20_000))}),
    "many items": taking({"minItems": 10**9, "maxItems": 10**12}),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("case", ODD_PARAMETERS)
def test_a_plain_tool_never_fails_or_loosens_another(name, case):
    grammar = Grammar(name, chat(tool(ODD_PARAMETERS[case]), tool(taking(INTEGER), "g")))
    assert grammar.accepts_call({"value": 1})
    assert not grammar.accepts_call({"value": "x"}, "g")


def test_a_grammar_stays_small_however_large_the_tools():
    def wide(number):
        values = {
            f"t{number}p{n}": {"enum": [f"{number}-{n}-{v}" for v in range(99)]} for n in range(250)
        }
        return tool({"properties": values}, f"tool{number}")

    spec = family("k3").constraint(chat(*map(wide, range(20))), "full").spec
    assert len(spec) < 500_000
    assert '"tool19"' in spec


@pytest.mark.parametrize("level", ["full", "names", "off"])
@pytest.mark.parametrize(
    "parameters",
    ["text", taking({"type": "text"}), taking({"$ref": "#/no"}), nested(taking, 300)],
    ids=["a string", "unknown type", "broken reference", "too deep"],
)
def test_a_strict_tool_must_have_a_valid_schema(parameters, level):
    with pytest.raises(RequestError, match="no valid schema") as refusal:
        family("glm").constraint(chat(tool(parameters, strict=True)), level)
    assert (refusal.value.status, refusal.value.param) == (400, "tools[0]")


def test_a_strict_tools_ids_may_have_fragments():
    parameters = taking({"$id": "#value", "$ref": "#/$defs/n"}, **{"$id": "#ferry"})
    grammar = Grammar(
        "k3",
        chat(
            tool(
                parameters
                | {"$defs": {"n": {"$ref": "#m"}, "m": {"$id": "#m", "type": "integer"}}},
                strict=True,
            )
        ),
    )
    assert [grammar.accepts_call({"value": value}) for value in (1, "a")] == [True, False]


def test_a_strict_tool_may_be_deep_or_in_an_older_draft():
    old = taking({"type": "array", "items": [INTEGER], "additionalItems": False})
    old["$schema"] = "http://json-schema.org/draft-07/schema#"
    deep = nested(taking, 32)
    grammar = Grammar("k3", chat(tool(old, strict=True), tool(deep, "deep", strict=True)))
    assert grammar.accepts_call({"value": [1]})
    assert not grammar.accepts_call({"value": [1, 2]})
    assert grammar.accepts_call(json.loads('{"value":' * 32 + "1" + "}" * 32), "deep")
