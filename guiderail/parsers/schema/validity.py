"""Whether a client's schema is one."""

import time
from contextlib import suppress
from functools import cache
from typing import Any

import jsonschema_rs
from jsonschema import Draft7Validator, Draft202012Validator
from jsonschema.validators import validator_for

from guiderail.parsers.model_json import DECODER
from guiderail.parsers.schema.bounded import OutOfTimeError, first_error, pointer
from guiderail.parsers.schema.drafts import update_keywords
from guiderail.parsers.schema.memo import by_text
from guiderail.parsers.schema.references import References

# A schema too large to check in this much CPU time is taken to be valid.
_CHECK_SECONDS = 1.0
_SHALLOW_DEPTH = 64


def load_json(text: str) -> Any:
    """Raises ValueError for all that is not JSON, `NaN` and endless nesting included."""
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def load_schema(text: str) -> Any:
    """As `load_json`, with the keywords of older drafts brought up to date."""
    schema = load_json(text)
    update_keywords(schema, text)
    return schema


def tool_schema(declaration: str) -> Any:
    schema = load_json(declaration)["function"].get("parameters")
    update_keywords(schema, declaration)
    return schema


def dialect_of(schema: Any) -> Any:
    """The validator class for a schema: the draft that it names, or else 2020-12."""
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        with suppress(ValueError):
            return validator_for(schema, default=Draft202012Validator)
    return Draft202012Validator


def schema_fault(schema: Any, seconds: float = _CHECK_SECONDS) -> str | None:
    """What is wrong with a schema, in a few words; None if nothing is."""
    dialect, error = dialect_of(schema), None
    try:
        if not _is_surely_valid(dialect, schema):
            error = first_error(dialect, dialect.META_SCHEMA, schema, time.thread_time() + seconds)
    except OutOfTimeError:
        pass
    except RecursionError:
        return "it is nested too deeply"
    if error is not None:
        return f"at {pointer(error) or '/'}, {error.message[:200]}"
    broken = References(schema).broken
    return f"the reference {broken[0][:200]!r} names nothing in the schema" if broken else None


def _is_surely_valid(dialect: Any, schema: Any) -> bool:
    """In Python, checking a set of tools takes longer than building and compiling their grammar."""
    if dialect not in (Draft202012Validator, Draft7Validator):
        return False
    try:
        return _is_shallow(schema) and _native_checker(dialect).is_valid(schema)
    except ValueError:  # a value that it cannot take
        return False


def _is_shallow(schema: Any) -> bool:
    """Finished calls are validated in Python, so Python decides what is too deep."""
    level = [schema]
    for _ in range(_SHALLOW_DEPTH):
        containers = (one for one in level if isinstance(one, dict | list))
        level = [
            child
            for one in containers
            for child in (one.values() if isinstance(one, dict) else one)
        ]
        if not level:
            return True
    return False


@cache
def _native_checker(dialect: Any) -> jsonschema_rs.Validator:
    """A client's schema is only ever data to it, so nothing that the schema names is fetched."""
    return jsonschema_rs.validator_for(dialect.META_SCHEMA, validate_formats=False)


@by_text
def tool_schema_fault(declaration: str) -> str | None:
    try:
        schema = tool_schema(declaration)
    except ValueError as error:
        return str(error)
    return None if schema is None else schema_fault(schema)
