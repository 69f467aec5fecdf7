"""A client's JSON text, read into values that every later stage can carry.

What comes out has bounded depth and size, finite numbers, and strings that encode as UTF-8.
"""

import gc
import json
import re
import sys
from contextlib import suppress
from typing import Any

import msgspec

from guiderail import limits
from guiderail.errors import RequestError

Json = dict[str, Any]

_SLICE_BYTES = 1 << 17
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{",'))
_ESCAPED = re.compile(rb'\\[\\"]')
# An odd run of backslashes, and then a whole pair or half of one.
_SURROGATE = re.compile(
    r"\\(?<!\\\\)(?:\\\\)*+u(?i:d[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(d[89a-f][\da-f]{2}))", re.A
)


def parse_json(raw: bytes, param: str | None = None) -> Any:
    # Each array, object or value takes two bytes, so a shorter text has no room for too many.
    if len(raw) >= 2 * min(limits.JSON_CONTAINERS, limits.JSON_VALUES):
        _enforce_counts(raw, param)
    try:
        value = _decoded(raw)
        depth = _depth(value)
    except RecursionError:
        value, depth = None, sys.maxsize
    except ValueError as error:
        message = f"{param or 'The request body'} is not valid JSON: {error}"
        raise RequestError(message, param=param, code="invalid_json") from None
    limits.enforce(depth, limits.NESTING, "levels of nesting", param)
    return value


def parse_body(raw: bytes) -> Json:
    body = parse_json(raw)
    if not isinstance(body, dict):
        raise RequestError("The request body must be a JSON object.", code="invalid_json")
    return body


def json_text(value: Any) -> str:
    """In the spacing that models write, with keys in their order."""
    return json.dumps(value, ensure_ascii=False)


def mend(text: str) -> str:
    """Replaces lone surrogates, which a client makes by cutting a string inside an emoji."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def mend_escapes(text: str) -> str:
    """As `mend`, for JSON text: a body, or the arguments of a call within one."""
    return _SURROGATE.sub(lambda found: found[0][:-4] + "fffd" if found[1] else found[0], text)


def _decoded(raw: bytes) -> Any:
    with suppress(ValueError):  # Mending reads slower than decoding, and few bodies need it.
        return msgspec.json.decode(raw)
    text = mend_escapes(raw.decode("utf-8-sig"))
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        json.loads(text)  # Its error gives a line and a column.
        raise


def _depth(value: Any) -> int:
    """A level at a time. `get_referents` lists the members of many containers in one call."""
    depth, level = 0, [value]
    while containers := [one for one in level if type(one) is dict or type(one) is list]:
        depth, level = depth + 1, gc.get_referents(*containers)
    return depth


def _enforce_counts(raw: bytes, param: str | None) -> None:
    """Counts brackets and commas outside strings, before any memory is spent on values."""
    containers = commas = quotes = 0
    open_escape = b""
    for start in range(0, len(raw), _SLICE_BYTES):
        text = _ESCAPED.sub(b"", open_escape + raw[start : start + _SLICE_BYTES])
        open_escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.translate(None, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        containers += structure.count(b"[") + structure.count(b"{")
        commas += structure.count(b",")
        limits.enforce(containers, limits.JSON_CONTAINERS, "arrays and objects", param)
        limits.enforce(commas + 1, limits.JSON_VALUES, "JSON values", param)
