"""Number ranges and patterns, as xgrammar runs them, against Python's own answers."""

import itertools
import json
import random
import re
from decimal import Decimal

import pytest
import xgrammar

from guiderail.parsers.ebnf import Rules
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.numbers import number_pattern
from guiderail.parsers.schema.patterns import string_expression
from guiderail.parsers.schema.shape import Shape

COMPILER = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1, cache_enabled=False)
COMPARISONS = {
    "minimum": Decimal.__ge__,
    "exclusiveMinimum": Decimal.__gt__,
    "maximum": Decimal.__le__,
    "exclusiveMaximum": Decimal.__lt__,
}


def matcher_of(pattern):
    rules = Rules()
    compiled = COMPILER.compile_grammar(rules.render(rules.regex(pattern)))

    def matches(text):
        matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        return matcher.accept_string(text) and matcher.is_terminated()

    return matches


def test_a_range_admits_exactly_its_numbers():
    rng = random.Random(0)

    def number():
        size = rng.choice([0, 1, 10, 100, rng.randrange(30), rng.randrange(3000)])
        return Decimal(size * rng.choice([1, -1])).scaleb(-rng.choice([0, 0, 1, 2]))

    for _ in range(300):
        bounds = {keyword: number() for keyword in rng.sample(list(COMPARISONS), rng.randint(1, 2))}
        kind = rng.choice(["integer", "number"])
        schema = {"type": kind} | {keyword: float(bound) for keyword, bound in bounds.items()}
        pattern = number_pattern(Shape((schema,)))
        matches = matcher_of(pattern) if pattern else lambda text: False
        steps = [Decimal(step) for step in ("0", "0.00", "1", "-1", "0.001", "-0.001", "-0.1")]
        values = [bound + step for bound in bounds.values() for step in steps]
        values += [bound * 1000 for bound in bounds.values()] + [number() for _ in range(20)]
        for value in values:
            text = f"{value:f}"
            fits = all(COMPARISONS[keyword](value, bound) for keyword, bound in bounds.items())
            assert matches(text) == (fits and (kind == "number" or "." not in text)), (schema, text)
        for text in ("1e-07", "-2.5e-3", "9e30", "-1e0", "1e0", "1.5E+2"):
            fits = all(COMPARISONS[key](Decimal(text), bound) for key, bound in bounds.items())
            assert matches(text) == (fits and kind == "number"), (schema, text)
        assert not any(map(matches, ["", "-", "01", "1.", ".5", "1e"]))


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": "1e-9", "maximum": "1"},
        {"minimum": "-1", "maximum": "1"},
        {"minimum": "0", "exclusiveMaximum": "0.001"},
        {"exclusiveMinimum": "1e-5", "maximum": "0.025"},
        {"minimum": "2.5e-5", "maximum": "5e-5"},
        {"minimum": "-5e-5", "exclusiveMaximum": "-1e-9"},
        {"minimum": "5e-5"},
    ],
)
def test_a_small_number_in_range_may_have_an_exponent(bounds):
    matches = matcher_of(number_pattern(Shape(({k: float(b) for k, b in bounds.items()},))))
    powers = ("1", "02", "3", "04", "05", "6", "09", "10", "30")
    for parts in itertools.product(("", "-"), ("1", "1.0", "2.5", "5", "9.9"), ["e-"], powers):
        text = "".join(parts)
        fits = all(COMPARISONS[key](Decimal(text), Decimal(b)) for key, b in bounds.items())
        assert matches(text) == fits, text


def random_pattern(rng, depth=0):
    def piece():
        atom = rng.choice(["a", "b", '"', r"\\", "é", ".", "[^a]", '[a"]', r"\w", r"\W"])
        if depth < 2 and rng.random() < 0.3:
            atom = f"({random_pattern(rng, depth + 1)})"
        return atom + rng.choice(["", "", "", "?", "*", "+", "{2}", "{2,}", "{0,2}", "+?"])

    def branch():
        body = "".join(piece() for _ in range(rng.randint(1, 2)))
        return body if depth else rng.choice(["^", "^", ""]) + body + rng.choice(["$", "$", ""])

    return "|".join(branch() for _ in range(rng.choice([1, 1, 2])))


@pytest.mark.parametrize("in_json", [False, True])
def test_a_pattern_admits_exactly_what_a_search_finds(in_json):
    rng = random.Random(1)
    texts = ["".join(p) for size in range(4) for p in itertools.product('ab"\\é', repeat=size)]
    texts += ["".join(rng.choices("ab", k=6)) for _ in range(20)]
    checked = 0
    for pattern in (random_pattern(rng) for _ in range(120)):
        spell = Characters.as_json if in_json else Characters.as_text
        expression = string_expression(Shape(({"pattern": pattern},)), spell)
        if expression is None or expression.cost > 16:  # where counts may have been opened
            continue
        checked += 1
        matches = matcher_of(expression.text)
        for text in texts:
            written = json.dumps(text, ensure_ascii=False)[1:-1] if in_json else text
            assert matches(written) == bool(re.search(pattern, text, re.ASCII)), (pattern, text)
    assert checked > 80


@pytest.mark.parametrize(
    "pattern",
    ["(", r"(a)\1", r"\bx", "(?i)a", "(?i:a)", "a^b", r"\p{L}", r"[^\s\S]", "(" * 400 + ")" * 400],
)
def test_a_pattern_that_cannot_be_written_is_left_out(pattern):
    assert string_expression(Shape(({"pattern": pattern},)), Characters.as_text) is None


def test_a_long_count_is_opened_and_keeps_its_characters():
    shape = Shape(({"pattern": "^[a-z]{1,255}(((){99}){99}){99}$"},))
    matches = matcher_of(string_expression(shape, Characters.as_text).text)
    assert matches("a" * 300)
    assert not matches("")
    assert not matches("A")
