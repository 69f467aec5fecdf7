"""Regular expressions for the JSON numbers between two bounds."""

import math
import operator
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from guiderail.parsers.schema.automata import Automaton, explore
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.shape import Shape

# Longer bounds, such as a language's largest integer, cost many states and refuse little.
_MAX_DIGITS = 15
# xgrammar reads `(ab+)?` as if it were `(a|)b*`. It gets `{0,1}` right.
_OPTIONAL = "{0,1}"
_FRACTION = r"(\.[0-9]+)" + _OPTIONAL
_ANY_INTEGER = "-?(0|[1-9][0-9]*)"
# Exponents stop short of what overflows a double.
_LEAST_POWER, _MOST_POWER = -323, 307
_EXPONENT = "([eE](-[0-9]{1,3}|[+]?([0-2]?[0-9]{1,2}|30[0-7])))" + _OPTIONAL
ANY_NUMBER = _ANY_INTEGER + _FRACTION + _EXPONENT
_HOLDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


class _Bound(NamedTuple):
    value: Decimal
    excluded: bool

    def negated(self) -> "_Bound":
        return _Bound(self.value.copy_negate(), self.excluded)

    def decimals(self) -> str:
        return f"{self.value:f}".partition(".")[2].rstrip("0")


def number_pattern(shape: Shape) -> str | None:
    """None if no number fits."""
    low = max(_bounds(shape, "minimum", "exclusiveMinimum"), default=None)
    highs = _bounds(shape, "maximum", "exclusiveMaximum")
    high = max(highs, key=_Bound.negated, default=None)
    whole = "number" not in shape.types
    if low is None and high is None:
        return _ANY_INTEGER if whole else ANY_NUMBER
    unsigned = _whole_numbers if whole else _real_numbers
    zero, above_zero = _Bound(Decimal(0), False), _Bound(Decimal(0), True)
    positive = unsigned(max(low or zero, zero), high)
    negative = unsigned(
        max(high.negated(), above_zero) if high else above_zero, low.negated() if low else None
    )
    return "|".join(positive + [f"-{option}" for option in negative]) or None


def in_bounds(shape: Shape) -> Callable[[float], bool]:
    limits = [(holds, one) for keyword, holds in _HOLDS.items() for one in shape.bounds(keyword)]
    return lambda number: all(holds(number, bound) for holds, bound in limits)


@cache
def multiples_of(step: int) -> Automaton:
    """Among the texts of integers. A state is the remainder so far."""

    def moves(remainder: int) -> Iterator[tuple[Characters, int]]:
        yield Characters.of("-"), remainder
        for digit in range(10):
            yield Characters.of(str(digit)), (remainder * 10 + digit) % step

    return explore(0, moves, lambda remainder: not remainder)


def _bounds(shape: Shape, inclusive: str, exclusive: str) -> list[_Bound]:
    bounds = [
        _Bound(Decimal(repr(number)), keyword == exclusive)
        for keyword in (inclusive, exclusive)
        for number in shape.bounds(keyword)
        if abs(number) < 10**_MAX_DIGITS
    ]
    return [bound for bound in bounds if len(bound.decimals()) <= _MAX_DIGITS]


def _whole_numbers(low: _Bound, high: _Bound | None) -> list[str]:
    first = math.floor(low.value) + 1 if low.excluded else math.ceil(low.value)
    if high is None:
        return _integers(first, None)
    return _integers(first, math.ceil(high.value) - 1 if high.excluded else math.floor(high.value))


def _integers(first: int, last: int | None) -> list[str]:
    """Covers a range of non-negative integers with aligned blocks such as `1[2-9][0-9]`."""
    options = []
    if last is None:
        digits = len(str(first))
        options.append(f"[1-9][0-9]{{{digits},}}")
        last = 10**digits - 1
    while first <= last:
        block, free_digits = 1, 0
        while first and first % (block * 10) == 0 and first + block * 10 - 1 <= last:
            block, free_digits = block * 10, free_digits + 1
        head, digit = divmod(first // block, 10)
        blocks = min(10 - digit, (last - first + 1) // block)
        options.append(f"{head or ''}[{digit}-{digit + blocks - 1}]" + "[0-9]" * free_digits)
        first += blocks * block
    return options


def _decimal_numbers(low: _Bound, high: _Bound | None) -> list[str]:
    if high and high.value < low.value:
        return []
    first, last = int(low.value), int(high.value) if high else None
    floor = low.decimals(), low.excluded
    ceiling = (high.decimals(), high.excluded) if high else None
    if first == last:
        return _then_digits(str(first), floor, ceiling, point=r"\.")
    options = _then_digits(str(first), floor, None, point=r"\.")
    if between := _integers(first + 1, None if last is None else last - 1):
        options.append(f"({'|'.join(between)}){_FRACTION}")
    if ceiling:
        options += _then_digits(str(last), ("", False), ceiling, point=r"\.")
    return options


def _real_numbers(low: _Bound, high: _Bound | None) -> list[str]:
    """With an exponent, a number has one digit before its point."""
    options = _decimal_numbers(low, high)
    if not options or (high and not high.value):
        return options
    # Every number from 10**first to just under 10**(last + 1) is in range.
    first = low.value.adjusted() if low.value else _LEAST_POWER
    last = high.value.adjusted() - 1 if high else _MOST_POWER
    edges = {last + 1} if high else set()
    if low.value and low != _Bound(Decimal(1).scaleb(first), False):
        edges.add(first)
        first += 1
    if small := _integers(max(-last, 1), -first):
        options.append(f"[1-9]{_FRACTION}[eE]-0?({'|'.join(small)})")
    if large := _integers(max(first, 0), last):
        options.append(f"[1-9]{_FRACTION}[eE][+]?0?({'|'.join(large)})")
    for power in sorted(edges):
        least = max(_Bound(low.value.scaleb(-power), low.excluded), _Bound(Decimal(1), False))
        most = _Bound(Decimal(10), True)
        if high and power == last + 1:
            most = _Bound(high.value.scaleb(-power), high.excluded)
        if digits := _decimal_numbers(least, most):
            options.append(f"({'|'.join(digits)})[eE]{'-' if power < 0 else '[+]?'}0?{abs(power)}")
    return options


def _then_digits(
    start: str, floor: tuple[str, bool], ceiling: tuple[str, bool] | None, point: str = ""
) -> list[str]:
    """`start`, then decimals between two strings of decimals, each of which may be excluded."""
    low, low_excluded = floor
    high, high_excluded = ceiling or (None, False)
    may_end = not low and not low_excluded and ceiling != ("", True)
    if high == "":
        tails = ["0+"] if may_end else []
    elif high is None and not low:
        tails = ["0*[1-9][0-9]*" if low_excluded else "[0-9]+"]
    else:
        least, most = int(low[:1] or 0), int(high[0]) if high else 10
        next_floor = low[1:], low_excluded
        next_ceiling = (high[1:], high_excluded) if high else None
        tails = _then_digits(str(least), next_floor, next_ceiling if least == most else None)
        if most - least > 1:
            tails.append(f"[{least + 1}-{most - 1}][0-9]*")
        if least < most < 10:
            tails += _then_digits(str(most), ("", False), next_ceiling)
    if not tails:
        return [start] if may_end else []
    return [f"{start}({point}({'|'.join(tails)})){_OPTIONAL if may_end else ''}"]
