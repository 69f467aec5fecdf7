import json

import pytest

from guiderail.grammar_cache.compiling import compile_constraint
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.grammar_cache.slim import slim
from tests.support.cache_cases import (
    MARKER,
    ebnf,
    made_up_table,
    many_rules,
    masks_along_a_walk,
    regex,
    schema,
)
from tests.support.shared import shared_path

TAG = {
    "type": "triggered_tags",
    "triggers": ["]"],
    "tags": [
        {
            "begin": "]",
            "content": {"type": "json_schema", "json_schema": {"type": "array"}},
            "end": "}",
        }
    ],
}

KINDS = {
    "regex": regex(r"(ab|[c-zé]+ ){2,5}\d?"),
    "empty": ebnf('root ::= ""'),
    "counted repeats": ebnf('root ::= item{130,300} "]" item{0,200}\nitem ::= [a-f] | "," item'),
    "tokens": ebnf(
        f"root ::= TokenTagDispatch(({MARKER}, call), excludes=(97,)) Token(97)\n"
        f'call ::= [a-c]+ ExcludeToken({MARKER}, 98) "]"'
    ),
    "recursive schema": schema(
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "maxLength": 6},
                "size": {"type": "integer", "minimum": -5, "maximum": 120},
                "parts": {"type": "array", "items": {"$ref": "#"}, "maxItems": 3},
            },
            "required": ["name", "parts"],
        }
    ),
    "structural tag": Constraint(
        ConstraintType.STRUCTURAL_TAG,
        Syntax.STRUCTURAL_TAG,
        json.dumps({"type": "structural_tag", "format": TAG}),
    ),
}


@pytest.fixture(scope="module")
def vocabulary():
    return made_up_table(words=500).tokenizer_info()


def assert_slim_form_allows_the_same(vocabulary, constraint, walks, steps):
    grammar = compile_constraint(vocabulary, constraint)
    loaded = type(grammar).deserialize_json(slim(grammar.serialize_json()), grammar.tokenizer_info)
    for seed in range(walks):
        assert masks_along_a_walk(loaded, seed, steps) == masks_along_a_walk(grammar, seed, steps)


@pytest.mark.parametrize("kind", KINDS)
def test_the_slim_form_gives_the_same_masks(vocabulary, kind):
    assert_slim_form_allows_the_same(vocabulary, KINDS[kind], walks=4, steps=400)


def test_the_slim_form_gives_the_same_masks_for_real_tools(vocabulary):
    lines = shared_path("corpus/tools.jsonl").read_text().splitlines()
    for line in lines[:200:10]:
        parameters = json.loads(line)["tool"]["function"]["parameters"]
        assert_slim_form_allows_the_same(vocabulary, schema(parameters), walks=2, steps=100)


def test_the_slim_form_grows_in_step_with_the_grammar(vocabulary):
    small, large = (
        compile_constraint(vocabulary, many_rules(n)).serialize_json() for n in (15, 150)
    )
    assert len(large) > 40 * len(small)
    assert len(slim(large)) < 15 * len(slim(small))


def test_an_unknown_format_is_left_alone_and_logged(vocabulary, caplog):
    serialized = compile_constraint(vocabulary, regex("a+")).serialize_json()
    future = json.dumps(json.loads(serialized) | {"__VERSION__": "v99"})
    assert slim(future) == future
    assert "v99" in caplog.text
