"""Runs `jsonschema` under a deadline, on schemas and values that strangers wrote.

Each keyword checks the clock. Those that could take long by themselves are replaced: patterns run
in the `regex` package, which can time out, and `uniqueItems` hashes. `multipleOf` is replaced
because it divides floats.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from fractions import Fraction
from functools import cache, lru_cache
from itertools import product
from typing import Any

import attrs
import regex
from jsonschema import FormatChecker, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend
from referencing import Registry

from guiderail.parsers.schema.pattern_dialect import DIGITS, SPACES, as_python
from guiderail.parsers.schema.patterns import parse_regex
from guiderail.parsers.schema.references import References
from guiderail.parsers.schema.shape import identity

_MAX_PATTERN = 5000
_MAX_UNROLLED_PATTERN = 20_000
_LONGEST_MATCH_ALONE_S = 0.05
_UNICODE_CLASS = re.compile(r"\\[pP]\{[^}]*\}")
_ESCAPE_CLASS_OR_END = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\$", re.DOTALL)
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_CLASSES = {r"\s": SPACES, r"\S": ~SPACES, r"\d": DIGITS, r"\D": ~DIGITS}
_MULTILINE = re.compile(r"\(\?[a-z]*m")

_deadline: ContextVar[float] = ContextVar("deadline")

_Errors = Iterator[ValidationError]


class OutOfTimeError(Exception):
    """The answer is not known, and would take too long to find."""


def first_error(
    dialect: Any, schema: Any, value: Any, deadline: float, formats: FormatChecker | None = None
) -> ValidationError | None:
    """`deadline` is on this thread's CPU clock. An empty registry keeps references local."""
    _deadline.set(deadline)
    validator = _bounded(dialect)(schema, registry=Registry(), format_checker=formats)
    error = next(validator.iter_errors(value), None)
    return error and best_match([error])


def with_keys_listed(schema: Any, value: Any, deadline: float) -> Any:
    """A schema that says the same of this value, with its keys in place of `patternProperties`."""
    _deadline.set(deadline)
    names, schema = set(_keys(value)), deepcopy(schema)
    for subschema in References(schema).reached:
        for (pattern, rule), name in product(subschema.pop("patternProperties", {}).items(), names):
            if (matches := _matches(pattern, name)) is not False:
                listed = subschema.setdefault("properties", {})
                listed[name] = {"allOf": [listed.get(name, True), rule if matches else True]}
    return schema


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)


def pointer(error: ValidationError) -> str:
    steps = (str(step).replace("~", "~0").replace("/", "~1") for step in error.absolute_path)
    return "".join(f"/{step}" for step in steps).encode(errors="replace").decode()


def _time_left() -> float:
    left = _deadline.get() - time.thread_time()
    if left <= 0:
        raise OutOfTimeError
    return left


def _unrolled_size(node: Any) -> int:
    """`regex` copies a repeated part as often as its least count, with no timeout."""
    if isinstance(node, tuple) and node and str(node[0]).endswith("_REPEAT"):
        least, _, body = node[1]
        return int(least + 1) * _unrolled_size(body)
    children = getattr(node, "data", node)
    return sum(map(_unrolled_size, children)) if isinstance(children, list | tuple) else 1


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> "regex.Pattern[str] | None":
    without_classes = _UNICODE_CLASS.sub("a", pattern)
    tree = parse_regex(without_classes) if len(pattern) <= _MAX_PATTERN else None
    if tree is None or _unrolled_size(tree) > _MAX_UNROLLED_PATTERN:
        return None
    try:
        # As in JSON Schema's own dialect, \w is ASCII.
        flags = regex.ASCII if without_classes == pattern else 0
        return regex.compile(_in_ecma_terms(as_python(pattern)), flags)
    except regex.error:
        return None


def _in_ecma_terms(pattern: str) -> str:
    """Python has other spaces and digits, and its `$` also matches before a last newline."""
    end = "$" if _MULTILINE.search(pattern) else r"\Z"

    def listed(escape: re.Match[str]) -> str:
        return (_CLASSES[escape[0]].as_text() or "")[1:-1] if escape[0] in _CLASSES else escape[0]

    def respelled(part: re.Match[str]) -> str:
        text = f"[{part[0]}]" if part[0] in _CLASSES else part[0]
        return end if text == "$" else _ESCAPE.sub(listed, text)

    return _ESCAPE_CLASS_OR_END.sub(respelled, pattern)


def _matches(pattern: str, text: str) -> bool | None:
    """None for a pattern that cannot be run."""
    compiled = _compiled(pattern)
    if compiled is None:
        _time_left()
        return None
    # A match that lets other threads run waits for them at every step, and pays for their time.
    with suppress(TimeoutError):
        alone_s = min(_time_left(), _LONGEST_MATCH_ALONE_S)
        return compiled.search(text, timeout=alone_s, concurrent=False) is not None
    try:
        return compiled.search(text, timeout=_time_left(), concurrent=True) is not None
    except TimeoutError:
        raise OutOfTimeError from None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and _matches(pattern, value) is False:
        yield ValidationError(f"the string does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> _Errors:
    for pattern, subschema in patterns.items() if isinstance(value, dict) else ():
        for name, item in value.items():
            if _matches(pattern, name):
                yield from validator.descend(item, subschema, path=name, schema_path=pattern)


def _additional_properties(validator: Any, other: Any, value: Any, schema: Any) -> _Errors:
    listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for name, item in value.items() if isinstance(value, dict) else ():
        if name in listed or any(_matches(pattern, name) is not False for pattern in patterns):
            continue
        if other is False:
            yield ValidationError(f"{name!r} is not an allowed property", path=[name])
        else:
            yield from validator.descend(item, other, path=name)


def _unique_items(validator: Any, unique: Any, value: Any, schema: Any) -> _Errors:
    if unique and isinstance(value, list) and len(set(map(identity, value))) < len(value):
        yield ValidationError("the items are not unique")


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> _Errors:
    """A float's shortest spelling is the decimal that was written."""
    is_finite = type(value) is int or (type(value) is float and math.isfinite(value))
    if is_finite and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def check(validator: Any, argument: Any, value: Any, schema: Any) -> Any:
        _time_left()
        if value is None and schema.get("nullable") is True:  # As the grammars read it.
            return None
        return keyword(validator, argument, value, schema)

    return check


@cache
def _bounded(dialect: Any) -> Any:
    keywords = dialect.VALIDATORS | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
        "multipleOf": _multiple_of,
    }
    bounded = extend(dialect, {name: _timed(keyword) for name, keyword in keywords.items()})  # type: ignore[no-untyped-call]

    # The stock method returns to an unbounded class wherever a subschema has `$schema`.
    def evolve(self: Any, **changes: Any) -> Any:
        _time_left()
        return attrs.evolve(self, **changes)

    bounded.evolve = evolve
    return bounded
