"""Checks finished calls and answers against the full schema, which a grammar may have loosened.

This runs on an event loop, so it is quick and never raises. A schema that is invalid, or that takes
too long, shows no misfit.
"""

import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import AnswerFormat, Tool
from guiderail.parsers.schema.bounded import first_error, pointer
from guiderail.parsers.schema.references import References
from guiderail.parsers.schema.validity import dialect_of, load_json, schema_fault

_CPU_SECONDS = 0.05
_MAX_MESSAGE = 300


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
    return _misfit(tool.declaration, value, index)


def answer_misfit(answer: AnswerFormat, text: str) -> Misfit | None:
    """Only a JSON schema has keywords that its grammar skips."""
    if answer.type is not ConstraintType.JSON_SCHEMA:
        return None
    try:
        value = load_json(text)
    except ValueError as error:
        return Misfit(None, "", f"the answer is not JSON: {error}")
    return _misfit(answer.spec, value, None)


def _misfit(source: str, value: Any, index: int | None) -> Misfit | None:
    declared = index is not None
    try:
        schema = _schema(source, declared)
        error = first_error(dialect_of(schema), schema, value, time.thread_time() + _CPU_SECONDS)
        # Checking a schema costs more than using it, so that waits until it matters.
        if error is None or not _is_valid(source, declared):
            return None
        message = error.message
    except Exception:  # An invalid schema can fail in any way.
        return None
    if len(message) > _MAX_MESSAGE:  # It starts with the value and ends with the reason.
        message = f"{message[: _MAX_MESSAGE // 2]}…{message[-_MAX_MESSAGE // 2 :]}"
    return Misfit(index, pointer(error), message.encode(errors="replace").decode())


@lru_cache(maxsize=512)
def _schema(source: str, declared: bool) -> Any:
    """`source` is a tool's declaration if `declared`, and else the schema itself."""
    schema = load_json(source)
    if declared:
        schema = schema["function"].get("parameters")
    if "patternProperties" in source and "unevaluatedProperties" in source:
        # Beside patterns, this keyword would run them with no timeout.
        for subschema in References(schema).reached:
            subschema.pop("unevaluatedProperties", None)
    return True if schema is None else schema


@lru_cache(maxsize=512)
def _is_valid(source: str, declared: bool) -> bool:
    return schema_fault(_schema(source, declared), _CPU_SECONDS) is None
