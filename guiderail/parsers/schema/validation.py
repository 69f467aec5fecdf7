"""Checks finished calls and answers against the full schema, which a grammar may have loosened.

Its time is bounded and it never raises. A schema that is invalid shows no misfit.
A check that runs out of time is reported as one.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from jsonschema import ValidationError

from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import AnswerFormat, Tool
from guiderail.parsers.schema.bounded import OutOfTimeError, first_error, pointer, with_keys_listed
from guiderail.parsers.schema.format_checks import FORMAT_CHECKER
from guiderail.parsers.schema.memo import by_text
from guiderail.parsers.schema.validity import (
    dialect_of,
    load_json,
    load_schema,
    schema_fault,
    tool_schema,
)

_CPU_SECONDS = 0.05
_CPU_SECONDS_A_CHARACTER = 50e-6
_MAX_CPU_SECONDS = 3.0
_MAX_MESSAGE = 300
_GLANCE_CPU_SECONDS = 0.003
_GLANCE_CHARACTERS = 64_000


@dataclass(frozen=True, slots=True)
class Misfit:
    call_index: int | None
    """None for the answer."""
    path: str
    """A JSON pointer to the value at fault."""
    message: str


def call_misfit(tool: Tool, index: int, arguments: str) -> Misfit | None:
    try:
        value = load_json(arguments)
    except ValueError as error:
        return Misfit(index, "", f"the arguments are not JSON: {error}")
    if not isinstance(value, dict):
        return Misfit(index, "", "the arguments are not an object")
    return _misfit(_tool_checker, tool.declaration, value, len(arguments), index)


def answer_misfit(answer: AnswerFormat, text: str) -> Misfit | None:
    """Only a JSON schema has keywords that its grammar skips."""
    if answer.type is not ConstraintType.JSON_SCHEMA:
        return None
    try:
        value = load_json(text)
    except ValueError as error:
        return Misfit(None, "", f"the answer is not JSON: {error}")
    return _misfit(_answer_checker, answer.spec, value, len(text), None)


def plainly_fits(against: Tool | AnswerFormat, text: str) -> bool:
    """A check short enough for an event loop. False means that only the full one can tell."""
    is_call = isinstance(against, Tool)
    source = against.declaration if isinstance(against, Tool) else against.spec
    if len(source) + len(text) > _GLANCE_CHARACTERS:
        return False
    try:
        value = load_json(text)
        checker = _tool_checker(source) if is_call else _answer_checker(source)
        fits = checker.first_error(value, _GLANCE_CPU_SECONDS) is None
    except Exception:
        return False
    return fits and (isinstance(value, dict) or not is_call)


class _Checker:
    def __init__(self, load: Callable[[str], Any], text: str) -> None:
        schema = load(text)
        source = json.dumps(schema)
        self._schema = True if schema is None else schema
        # The one keyword would run the other's patterns with no timeout.
        self._lists_keys = "unevaluatedProperties" in source and "patternProperties" in source

    def first_error(self, value: Any, seconds: float) -> ValidationError | None:
        deadline = time.thread_time() + seconds
        schema = (
            with_keys_listed(self._schema, value, deadline) if self._lists_keys else self._schema
        )
        return first_error(dialect_of(schema), schema, value, deadline, FORMAT_CHECKER)

    def error(self, value: Any, seconds: float) -> ValidationError | None:
        try:
            error = self.first_error(value, _CPU_SECONDS)
        except OutOfTimeError:
            # A fresh start, so that one pause for garbage collection cannot fail a small value.
            error = self.first_error(value, seconds)
        return error if error and self._is_valid else None

    @cached_property
    def _is_valid(self) -> bool:
        """Checking a schema costs more than using it, so this waits until it matters."""
        return schema_fault(self._schema, _CPU_SECONDS) is None


_tool_checker = by_text(partial(_Checker, tool_schema))
_answer_checker = by_text(partial(_Checker, load_schema))


def _misfit(
    checker: Callable[[str], _Checker], source: str, value: Any, size: int, index: int | None
) -> Misfit | None:
    seconds = min(_CPU_SECONDS + size * _CPU_SECONDS_A_CHARACTER, _MAX_CPU_SECONDS)
    try:
        error = checker(source).error(value, seconds)
    except OutOfTimeError:
        return Misfit(index, "", "the check against the schema ran out of time, so it may not fit")
    except Exception:  # An invalid schema can fail in any way.
        return None
    if error is None:
        return None
    message = error.message
    if len(message) > _MAX_MESSAGE:  # It starts with the value and ends with the reason.
        message = f"{message[: _MAX_MESSAGE // 2]}…{message[-_MAX_MESSAGE // 2 :]}"
    return Misfit(index, pointer(error), message.encode(errors="replace").decode())
