"""Rewrites a string's `pattern` and lengths as one regular expression that is cheap to compile.

A schema's pattern searches, and may use anything; a grammar's must match the whole value, in its
wire spelling. Each character position costs a walk of the vocabulary, so long counts are opened.
"""

import math
import re
import string
import warnings
from collections.abc import Callable
from re import _parser  # type: ignore[attr-defined, unused-ignore]
from typing import Any, NamedTuple

from guiderail.parsers.schema.characters import ANY_CHARACTER, ASCII, Characters
from guiderail.parsers.schema.pattern_dialect import DIGITS, SPACES, WIDE_SPACES, as_python
from guiderail.parsers.schema.shape import Shape

SHORT_STRING = 32
"""The longest length that is counted, and so the most that one string may cost."""

_MAX_PATTERN = 1000
_MAX_COUNT = 128
_NARROW_COUNTS = 4
_UNBOUNDED = _parser.MAXREPEAT
WORD = Characters.of(string.ascii_letters + string.digits + "_")
_CATEGORIES = {
    "CATEGORY_DIGIT": DIGITS,
    "CATEGORY_NOT_DIGIT": ~DIGITS,
    "CATEGORY_WORD": WORD,
    "CATEGORY_NOT_WORD": ~WORD,
    "CATEGORY_SPACE": SPACES,
    "CATEGORY_NOT_SPACE": ~SPACES,
}
SINGLE = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
REPEATS = ("MAX_REPEAT", "MIN_REPEAT")

Spelling = Callable[[Characters], str | None]


class Expression(NamedTuple):
    text: str
    cost: float
    """In walks of the whole vocabulary."""
    longest: float
    """In characters; infinite if there is no limit."""
    open_start: bool
    """Whether it may start with almost any character, as prose does."""
    is_exact: bool = True
    """False if a long count was opened."""


class _InexpressibleError(Exception):
    pass


def parse(pattern: str) -> Any:
    """Python's syntax tree of a pattern; None if it is too long or has none."""
    return parse_regex(pattern) if len(pattern) <= _MAX_PATTERN else None


def parse_regex(pattern: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser.parse(as_python(pattern))
    except (re.error, RecursionError, OverflowError, ValueError):
        return None


def string_expression(
    shape: Shape, spell: Spelling, budget: int = SHORT_STRING, *, lengths: bool = True
) -> Expression | None:
    """None if the string has no limit that is expressible and costs at most `budget`.

    Without `lengths`, only a pattern counts as a limit.
    """
    writer = _Writer(spell, budget)
    least, most = shape.count_range("minLength", "maxLength")
    most = _UNBOUNDED if most is None else most
    for tree in map(parse, shape.each("pattern", str)[:2]):
        if tree is None or tree.state.flags & ~re.UNICODE:
            continue
        try:
            expression = writer.sequence(_with_lengths(list(tree), least, most), True, True)
        except (_InexpressibleError, RecursionError):
            continue
        if expression.cost <= budget + 1:
            return expression
    if not lengths or least > most or (least == 0 and most > budget):
        return None
    return writer.repeat(writer.one_of(ANY_CHARACTER), least, most)


def repeated_class(shape: Shape) -> tuple[Characters, int, int | None] | None:
    """The characters and lengths of a string whose one pattern has the form `^[...]+$`."""
    patterns = shape.each("pattern", str)
    tree = parse(patterns[0]) if len(patterns) == 1 else None
    if tree is None or tree.state.flags & ~re.UNICODE or not _is_repeated_class(list(tree)):
        return None
    fewest, longest, body = tree[1][1]
    least, most = shape.count_range("minLength", "maxLength")
    if longest != _UNBOUNDED:
        most = longest if most is None else min(most, longest)
    return characters_of(*body[0]), max(least, fewest), most


def _is_repeated_class(items: list[Any]) -> bool:
    if len(items) != 3 or not (_is_anchor(items[0], "BEGINNING") and _is_anchor(items[2], "END")):
        return False
    operator, argument = items[1]
    return operator.name in REPEATS and [op.name in SINGLE for op, _ in argument[2]] == [True]


def _with_lengths(items: list[Any], least: int, most: int) -> list[Any]:
    """Folds the lengths into a pattern of the form `^[...]+$`. Others leave them to validation."""
    if not _is_repeated_class(items):
        return items
    operator, argument = items[1]
    counts = max(least, argument[0]), min(most, argument[1])
    if counts[0] > counts[1]:
        return items
    return [items[0], (operator, (*counts, argument[2])), items[2]]


def _is_anchor(item: Any, side: str) -> bool:
    return bool(item[0].name == "AT" and item[1].name.startswith(f"AT_{side}"))


def _branches(item: Any) -> list[Any]:
    operator, argument = item
    if operator.name == "BRANCH":
        return list(argument[1])
    plain_group = operator.name == "SUBPATTERN" and not (argument[1] or argument[2])
    return [argument[3]] if plain_group else []


def _has_anchor(item: Any) -> bool:
    inner = (part for branch in _branches(item) for part in branch)
    return item[0].name == "AT" or any(map(_has_anchor, inner))


def characters_of(operator: Any, argument: Any, flags: int = 0) -> Characters:
    if operator.name == "ANY" and flags & re.DOTALL:
        return ANY_CHARACTER
    if flags & re.IGNORECASE:
        cased = characters_of(operator, argument)
        return ~(~cased).in_both_cases() if "\U0010ffff" in cased else cased.in_both_cases()
    match operator.name:
        case "LITERAL":
            return Characters.of(chr(argument))
        case "NOT_LITERAL":
            return ~Characters.of(chr(argument))
        case "ANY":
            return ~Characters.of("\n")
        case "RANGE":
            return Characters((argument,))
        case "CATEGORY":
            return _CATEGORIES[argument.name]
        case "IN":
            negated = argument[0][0].name == "NEGATE"
            members = (characters_of(*member) for member in argument[negated:])
            listed = Characters.between(span for member in members for span in member.ranges)
            found = ~listed if negated else listed
            # A class that lacks a few characters beyond ASCII has slow masks, and no `\u` escapes.
            return found | WIDE_SPACES if ~found - ASCII == WIDE_SPACES else found
    raise _InexpressibleError


def repeated(body: str, least: int, most: int | None) -> str:
    """In xgrammar, `{n,}` can admit too much, and a count above 128 fails to compile."""
    if most is None and least <= 1:
        return f"({body}){'*+'[least]}"
    if most is None:
        return f"{repeated(body, least, least)}({body})*"
    if most <= _MAX_COUNT:
        return f"({body}){{{least},{most}}}"
    rest = repeated(body, max(least - _MAX_COUNT, 0), most - _MAX_COUNT)
    many = f"({body}){{{_MAX_COUNT}}}{rest}"
    return many if least >= _MAX_COUNT else f"({repeated(body, least, _MAX_COUNT - 1)}|{many})"


class _Writer:
    def __init__(self, spell: Spelling, budget: int) -> None:
        self._spell = spell
        self._budget = budget

    def one_of(self, characters: Characters) -> Expression:
        text = self._spell(characters)
        if text is None:
            raise _InexpressibleError
        return Expression(text, characters.cost(), 1, characters.cost() == 1)

    def repeat(self, body: Expression, least: int, most: int) -> Expression:
        affordable = min(_NARROW_COUNTS * self._budget, int(self._budget / body.cost))
        is_exact = body.is_exact
        if most <= max(affordable, 1):
            text = repeated(body.text, least, most)
            copies, longest = most, body.longest * most if most else 0
        else:
            is_exact = is_exact and most == _UNBOUNDED and least <= max(affordable, 1)
            least = least if least <= affordable else 1
            text = repeated(body.text, least, None)
            copies, longest = least + 1, math.inf
        return Expression(text, body.cost * copies, longest, body.open_start, is_exact)

    def sequence(self, items: list[Any], before: bool | None, after: bool | None) -> Expression:
        """`before` and `after` say if any text may stand there; None is inside the pattern."""
        while items and before is not None and _is_anchor(items[0], "BEGINNING"):
            items, before = items[1:], False
        while items and after is not None and _is_anchor(items[-1], "END"):
            items, after = items[:-1], False
        parts = []
        for position, item in enumerate(items):
            if _has_anchor(item):
                first, last = position == 0, position == len(items) - 1
                parts.append(self._item(item, before if first else None, after if last else None))
            else:
                parts.append(self._item(item, None, None))
        if before and not (items and _has_anchor(items[0])):
            parts.insert(0, self._anything())
        if after and not (items and _has_anchor(items[-1])):
            parts.append(self._anything())
        return Expression(
            "".join(part.text for part in parts),
            sum(part.cost for part in parts) or 0.01,
            sum(part.longest for part in parts),
            bool(parts) and parts[0].open_start,
            all(part.is_exact for part in parts),
        )

    def _anything(self) -> Expression:
        return self.repeat(self.one_of(ANY_CHARACTER), 0, _UNBOUNDED)

    def _item(self, item: Any, before: bool | None, after: bool | None) -> Expression:
        operator, argument = item
        if operator.name in REPEATS:
            return self.repeat(self.sequence(list(argument[2]), None, None), *argument[:2])
        options = [self.sequence(list(branch), before, after) for branch in _branches(item)]
        if not options:
            return self.one_of(characters_of(operator, argument))
        return Expression(
            f"({'|'.join(option.text for option in options)})",
            sum(option.cost for option in options),
            max(option.longest for option in options),
            any(option.open_start for option in options),
            all(option.is_exact for option in options),
        )
