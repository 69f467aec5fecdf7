"""A client's own constraint."""

import pytest

from guiderail.errors import RequestError
from guiderail.parsers.answer import plain_constraint
from tests.support.grammars import FAMILIES, Grammar, answer, chat, family, tool, xtml

INTEGER = {"type": "integer"}
PAIR = {"type": "object", "properties": {"z": INTEGER, "a": INTEGER}, "required": ["z", "a"]}
ANY_TEXT = {"type": "any_text"}
LEGACY = {"structures": [{"begin": "<n>", "schema": PAIR, "end": "</n>"}], "triggers": ["<n"]}


def tag(node):
    return answer("structural_tag", {"type": "structural_tag", "format": node})


def within(name, text):
    if name == "k3":
        return xtml(f"Hm«/think»«response»{text}«/response»«/message»")
    return text if name == "smollm2" else f"Hm</think>{text}"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("constraint", "fits", "misfits"),
    [
        (answer("json_schema", PAIR), '{\n  "z": 1,\n  "a": 2\n}', '{"a": 2, "z": 1}'),
        (answer("json_schema", {"type": "object"}), '{"a": [1]}', "{" + " " * 40 + '"a": 1}'),
        (answer("json_schema", {"type": "array"}), '[1, "a"]', "{}"),
        (answer("json_schema", {"type": "string", "minLength": 1}), '"a\\n"', '"a\t"'),
        (answer("regex", "[0-9]{2}"), "12", "123"),
        (answer("ebnf", 'root ::= "Token(1)" r1 # Token\nr1 ::= [Token(]'), "Token(1)T", "T"),
        (tag({"type": "const_string", "value": "noon"}), "noon", "no"),
        (answer("structural_tag", LEGACY), 'a <n>{"z": 1, "a": 2}</n>', "a <n>{}</n>"),
        (answer("structural_tag", LEGACY), "a", "<n>{" + " " * 40 + '"z": 1, "a": 2}</n>'),
    ],
)
def test_it_binds_the_answer_after_free_reasoning(name, constraint, fits, misfits):
    for tools in ([], [tool(None)]):
        grammar = Grammar(name, chat(*tools, thinking=True, answer=constraint))
        assert grammar.constraint.type == constraint.type
        assert grammar.accepts(within(name, fits))
        assert not grammar.accepts(within(name, misfits))


@pytest.mark.parametrize(("name", "marker"), [("glm", "<tool_call>"), ("k3", "<|close|>")])
@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        (answer("json_schema", {"type": "string"}), '"{}"'),
        (answer("json_schema", {"type": "string", "pattern": "^.*$"}), '"{}"'),
        (answer("json_schema", {"type": "string", "minLength": 2}), '"{}"'),
        (answer("regex", "[^x]*"), "{}"),
        (answer("ebnf", 'root ::= Regex("[^x]*")'), "{}"),
        (tag(ANY_TEXT), "{}"),
        (answer("structural_tag", LEGACY), "{}"),
    ],
)
def test_it_cannot_match_a_marker_that_the_parser_acts_on(name, marker, constraint, text):
    grammar = Grammar(name, chat(tool(None), thinking=True, answer=constraint))
    assert grammar.accepts(within(name, text.format("plain")))
    assert not grammar.accepts(within(name, text.format(f"{marker}plain")))


def test_a_plain_prompt_gets_the_constraint_alone():
    assert plain_constraint(answer("regex", "a+")).syntax == "regex"
    assert plain_constraint(answer("ebnf", 'root ::= "a"')).spec == 'root ::= "a"'
    constraint = plain_constraint(answer("json_schema", PAIR))
    assert (constraint.type, constraint.syntax) == ("json_schema", "ebnf")


def test_only_a_cheap_schema_may_skip_the_grammar_service():
    texts = {mark: {"type": "string", "pattern": f"^[a-z {mark}]{{1,12}}$"} for mark in "012345"}
    patterns = answer("json_schema", {"type": "object", "properties": texts})
    assert plain_constraint(answer("json_schema", PAIR)).is_cheap(timeout_s=30)
    assert not plain_constraint(patterns).is_cheap(timeout_s=30)


@pytest.mark.parametrize(
    ("length", "is_stored"), [(20, True), (64, True), (100, False), (300, False)]
)
def test_a_schema_waits_for_the_service_only_if_that_spares_the_engine(length, is_stored):
    counted = plain_constraint(answer("json_schema", {"type": "string", "maxLength": length}))
    assert counted.is_cheap(timeout_s=30) is not is_stored
    assert not counted.is_cheap(timeout_s=3)


def test_a_structural_tag_may_free_the_order_of_keys():
    node = {"type": "json_schema", "json_schema": PAIR, "any_order": True}
    grammar = Grammar("smollm2", chat(answer=tag(node)))
    assert grammar.accepts('{"a": 2, "z": 1}')
    assert not grammar.accepts('{"a": 2}')


def deep(levels):
    node = ANY_TEXT
    for _ in range(levels):
        node = {"type": "optional", "content": node}
    return node


TOKEN = {"type": "token", "token": 5}
REFUSED = {
    "not JSON": (answer("json_schema", "{"), "not JSON"),
    "NaN": (answer("json_schema", '{"const": NaN}'), "not JSON"),
    "overflow": (answer("json_schema", '{"const": 1e999}'), "no value fits"),
    "endless nesting": (answer("json_schema", "[" * 100_000), "too deeply"),
    "no schema": (answer("json_schema", {"type": "text"}), "no valid schema"),
    "broken reference": (answer("json_schema", {"$ref": "#/$defs/no"}), "names nothing"),
    "remote reference": (answer("json_schema", {"$ref": "urn:example:other"}), "names nothing"),
    "nothing fits": (answer("json_schema", {"allOf": [INTEGER, PAIR]}), "no value fits"),
    "too large": (answer("json_schema", {"allOf": [{"enum": ["a" * 5_000_000]}]}), "too large"),
    "surrogate": (tag({"type": "const_string", "value": "\ud800"}), "surrogate"),
    "NUL": (answer("regex", "a\0b"), "NUL"),
    "server's type": (answer("full_assistant_ebnf", 'root ::= "a"'), "only the server"),
    "Token": (answer("ebnf", 'root ::= "\\"" [\\]"] Token (5) "#"'), "not tokens"),
    "ExcludeToken": (answer("ebnf", 'root ::= # "\n ExcludeToken(5)'), "not tokens"),
    "TagDispatch": (answer("ebnf", "root ::= TagDispatch()"), "control tokens"),
    "attributes": (answer("ebnf", 'root[capture="]"] ::= Token(5) "a"'), "attributes"),
    "token format": (tag({"type": "or", "elements": [ANY_TEXT, TOKEN]}), "not tokens"),
    "any_tokens": (tag({"type": "star", "content": {"type": "any_tokens"}}), "not tokens"),
    "token end": (tag({"begin": "a", "content": ANY_TEXT, "end": TOKEN}), "not tokens"),
    "token trigger": (tag({"type": "dispatch", "rules": [[5, ANY_TEXT]]}), "not tokens"),
    "untyped": (tag({"rules": [[5, ANY_TEXT]]}), "`type` is missing"),
    "nested EBNF": (
        tag(
            {
                "type": "dispatch",
                "rules": [["a", {"type": "grammar", "grammar": "root ::= Token(5)"}]],
            }
        ),
        "not tokens",
    ),
    "max_chars": (tag(ANY_TEXT | {"max_chars": 5}), "max_chars"),
    "deep formats": (tag(deep(40)), "nested"),
    "no format": (answer("structural_tag", []), "`format` is missing"),
    "bad structure": (answer("structural_tag", {"structures": [1], "triggers": []}), "`schema`"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_enforced_is_refused_by_name(case):
    constraint, reason = REFUSED[case]
    in_a_turn = chat(tool(None), thinking=True, answer=constraint)
    for build in (
        lambda: plain_constraint(constraint),
        lambda: family("k3").constraint(in_a_turn, "off"),
    ):
        with pytest.raises(RequestError, match=reason) as refusal:
            build()
        assert (refusal.value.status, refusal.value.param) == (400, constraint.param)
