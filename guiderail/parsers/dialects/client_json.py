"""A client's JSON text, read into values that every later stage can carry.

What comes out has bounded depth and size, finite numbers, and strings that encode as UTF-8.
"""

import json
import re
from array import array
from contextlib import suppress
from itertools import accumulate
from typing import Any

import msgspec

from guiderail import limits
from guiderail.errors import RequestError

Json = dict[str, Any]

_SLICE_BYTES = 1 << 17
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_NOT_STRUCTURE = _NOT_BRACKETS.translate(None, b'",')
_ESCAPED = re.compile(rb'\\[\\"]')
# An odd run of backslashes, and then a whole pair or half of one.
_SURROGATE = re.compile(
    r"\\(?<!\\\\)(?:\\\\)*+u(?i:d[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(d[89a-f][\da-f]{2}))", re.A
)


def parse_json(raw: bytes, param: str | None = None) -> Any:
    _enforce_shape(raw, param)
    with suppress(ValueError):  # Mending reads slower than decoding, and few bodies need it.
        return msgspec.json.decode(raw)
    try:
        return msgspec.json.decode(mend_escapes(raw.decode("utf-8-sig")))
    except ValueError as error:
        message = f"{param or 'The request body'} is not valid JSON: {error}"
        raise RequestError(message, param=param, code="invalid_json") from None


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


def _enforce_shape(raw: bytes, param: str | None) -> None:
    """Counts brackets and commas outside strings, before any memory is spent on values."""
    depth = containers = commas = quotes = 0
    open_escape = b""
    for start in range(0, len(raw), _SLICE_BYTES):
        text = _ESCAPED.sub(b"", open_escape + raw[start : start + _SLICE_BYTES])
        open_escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.translate(None, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1

        steps = structure.translate(_DEPTH_STEPS, _NOT_BRACKETS)
        depths = list(accumulate(array("b", steps), initial=depth))
        depth = depths[-1]
        containers += steps.count(1)
        commas += structure.count(b",")
        limits.enforce(max(depths), limits.NESTING, "levels of nesting", param)
        limits.enforce(containers, limits.JSON_CONTAINERS, "arrays and objects", param)
        limits.enforce(commas + 1, limits.JSON_VALUES, "JSON values", param)
