"""A custom tool's grammar binds its input, in every family's spelling of a string."""

import random

import pytest
from lark import Lark

from guiderail.errors import RequestError
from guiderail.parsers.dialects.tools import custom_tool
from guiderail.parsers.ebnf import Rules
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.input_grammars import MAX_CHARACTERS, input_rules
from guiderail.parsers.schema.validation import call_misfit
from tests.support.grammars import FAMILIES, Grammar, chat, family
from tests.support.turns import read_turn

PATCH = r"""
start: "*** Begin Patch" LF hunk+ "*** End Patch" LF?
hunk: "*** Add File: " name LF line+ -> add  // An alias and a comment.
    | "*** Delete File: " name LF
name: /(.+)/
line: "+" /(.*)/ LF
%import common.LF
"""
SUM = """
?start: term | start ("+" | "-") term
term: NUMBER | "(" start ")" | TEXT
%import common (NUMBER, WS)
%import common.ESCAPED_STRING -> TEXT
%ignore WS
"""
ADDED = '*** Begin Patch\n*** Add File: é.py\n+print("\\\\n\t😀</arg_value")\n+\n*** End Patch'


def bound(definition, syntax="lark"):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    return custom_tool({"name": "f", "format": form}, "tools[0]")


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize(
    ("syntax", "definition", "fitting", "masked"),
    [
        ("lark", PATCH, [ADDED, ADDED + "\n"], ["", ADDED[:-1], ADDED.replace("\n+", "\n-")]),
        ("lark", SUM, ["1", ' (2.5 +\n"a\\"") - 3 '], ["1 2", "(1", "1.2.3", '"a"b"']),
        ("lark", 'start: "ok"i ("a".."c")~2..3 ["!"]', ["OKab", "okabc!"], ["oka", "okabca"]),
        ("lark", r"start: /[^x]y/i /a.b/s", ["aYa\nb"], ["Xya-b", "ayA-b"]),
        ("regex", r"^[a-z]+: .*(\n|)$", ["to: anyone <|", "a: \n"], ["to anyone", "a: b\nc"]),
        ("regex", r"(?i)(ab){2,}", ["abAB", "ababab"], ["ab", "ababa"]),
        ("lark", "start: /a{2,300}/", ["a" * n for n in (2, 128, 256, 300)], ["a", "a" * 301]),
        ("regex", "a{130}b{129,}", ["a" * 130 + "b" * 129], ["a" * 129 + "b" * 130, "a" * 130]),
    ],
    ids=["patch", "sum", "counts", "flags", "prose", "at least", "up to many", "many"],
)
def test_only_a_fitting_input_passes(model, syntax, definition, fitting, masked):
    grammar = Grammar(model, chat(bound(definition, syntax)))
    assert [text for text in fitting if not grammar.accepts_call({"input": text})] == []
    assert [text for text in masked if grammar.accepts_call({"input": text})] == []
    assert not grammar.accepts_call({})


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize("inner", ["start", '( | " " | "a"~0..2 "\\"")'], ids=["nested", "flat"])
def test_lark_itself_parses_whatever_the_masks_allow(model, inner):
    source = f'start: ("(" {inner} ")")* [/[a-c]{{1,3}}/ "\\"\\n"] "."'
    conversation = chat(bound(source), tool_choice="required", parallel_tool_calls=False)
    grammar, judge, rng = Grammar(model, conversation), Lark(source), random.Random(0)
    turns = [ids for _ in range(12) if (ids := grammar.sample(rng, 300))]
    assert len(turns) > 5
    for ids in turns:
        ((_, arguments),) = read_turn(family(model), conversation, ids[:-1]).parsed_calls
        judge.parse(arguments["input"])


def test_a_grammar_without_recursion_is_one_rule_so_that_its_masks_are_all_compiled():
    rules = Rules()
    spec = rules.render(input_rules(rules, "lark", PATCH, Characters.as_text))
    assert spec.count("::=") == 2 and spec.count("Regex(") == 1


@pytest.mark.parametrize("level", ["names", "off"])
def test_a_lark_grammar_holds_at_every_level_and_is_never_taken_for_cheap(level):
    grammar = Grammar("glm", chat(bound('start: "a"')), level)
    assert [grammar.accepts_call({"input": text}) for text in "ab"] == [True, False]
    assert grammar.constraint.estimated_s is None


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        ("start: (", "line 1"),
        ('other: "a"', "start is not defined"),
        ("start: /(?=a)b/", "lookaround"),
        ("start: /a^b/", "anchor"),
        ("start: /[/", "cannot be read"),
        ("start: A\n%import .secrets.A", "only `common`"),
        ('start: "a"~3..2', "out of order"),
        ('start: ("a"~1000)~1000', "parts"),
        ("start: /((a{99}){99}){99}/", "parts"),
        ('start: "a" | loop\nloop: "b" loop', "loop never ends"),
        ("start: " + "[" * 2000 + '"a"' + "]" * 2000, "nested"),
        ('start: "a"' + " " * MAX_CHARACTERS, "longer"),
    ],
    ids=lambda value: value[:20],
)
def test_a_lark_grammar_that_cannot_be_enforced_is_refused_with_the_reason(definition, reason):
    with pytest.raises(RequestError, match=reason) as refused:
        family("glm").constraint(chat(bound(definition)), "full")
    assert refused.value.param == "tools[0].format"


@pytest.mark.parametrize("regex", [r"(a)\1", "a.{0,500}"])
def test_a_regex_that_is_inexpressible_or_costly_is_left_to_validation(regex):
    assert Grammar("glm", chat(bound(regex, "regex"))).constraint.spec.count("{0,500}") == 0
    assert call_misfit(bound(regex, "regex"), 0, '{"input": "b"}')
