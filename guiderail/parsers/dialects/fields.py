"""Reading a request's fields into types, with errors that name the field."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from guiderail.errors import RequestError
from guiderail.parsers.dialects.client_json import Json

T = TypeVar("T")
Body = TypeVar("Body", bound=msgspec.Struct)

Neutral = Mapping[str, tuple[Any, ...]]
"""Fields that we cannot honour, by path, with the values, beside null, that ask for nothing."""

_FAULT = re.compile(r"(?P<what>.*?)(?: - at `\$(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"{param} {problem}.", param=param, code="invalid_value")


def unsupported(param: str, what: str | None = None) -> RequestError:
    message = f"{param}: {what} is not supported." if what else f"{param} is not supported."
    return RequestError(message, param=param, code="unsupported_parameter")


def quoted(value: object) -> str:
    """A client's value, short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def required(value: T | None, param: str) -> T:
    if value is None:
        raise _missing(param)
    return value


def part_text(text: str | msgspec.UnsetType | None, param: str) -> str:
    """Null is no text. A part without the field has its text somewhere that we would not read."""
    if text is msgspec.UNSET:
        raise _missing(f"{param}.text")
    return text or ""


def first_set(*values: T | None) -> T | None:
    for value in values:
        if value is not None:
            return value
    return None


def read(value: Any, kind: type[T], param: str = "") -> T:
    """Unknown fields are skipped, and a quoted number is a number."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        fault = _FAULT.fullmatch(str(error))
        assert fault is not None
        path = (param + (fault["path"] or "")).removesuffix("[...]")
        if missing := _MISSING.fullmatch(fault["what"]):
            raise _missing(f"{path}.{missing[1]}".lstrip(".")) from None
        raise invalid(path.lstrip("."), f"is invalid: {fault['what'][:200]}") from None


def read_body(body: Json, kind: type[Body], refused: Neutral) -> Body:
    """Reads fields in the type's order, so the first error does not depend on the client's."""
    for path, neutral in refused.items():
        outer, _, inner = path.partition(".")
        value = body.get(outer)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None and value not in neutral:
            raise unsupported(path)
    given = {name: body[name] for name in kind.__struct_fields__ if body.get(name) is not None}
    return read(given, kind)


def _missing(param: str) -> RequestError:
    return RequestError(f"{param} is required.", param=param, code="missing_required_parameter")
