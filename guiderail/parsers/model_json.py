"""JSON that a model wrote, which may be unfinished or no JSON at all."""

import json
import re
from typing import Any, NoReturn

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# The decoder reports an unfinished literal or escape at its start, and none is longer than this.
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_STRUCTURE = re.compile(r'[{}"\\]')


def refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


DECODER = json.JSONDecoder(parse_constant=refuse_constant)
NOT_JSON: Any = object()


def parse_json(text: str) -> Any:
    """The value, or NOT_JSON."""
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError):
        return NOT_JSON


def json_type(value: Any) -> str:
    return TYPE_NAMES[type(value)]


def may_begin_json(text: str) -> bool:
    """False once no continuation can make `text` JSON, or a few characters after that."""
    if len(text) <= _LONGEST_ESCAPE:
        return True
    try:
        DECODER.decode(text)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated") or len(text) - error.pos <= _LONGEST_ESCAPE
    except (ValueError, RecursionError):
        return False
    return True


class ObjectScanner:
    """Finds the brace that closes a JSON object, which arrives in pieces from its first brace."""

    def __init__(self) -> None:
        self.in_string = False
        self._depth = 0
        self._escape_pending = False

    def find_end(self, text: str) -> int:
        """The index of that brace in this piece, or -1."""
        position, self._escape_pending = int(self._escape_pending), False
        while found := _STRUCTURE.search(text, position):
            character, position = found[0], found.end()
            if character == '"':
                self.in_string = not self.in_string
            elif self.in_string:
                if character == "\\":
                    position += 1
                    self._escape_pending = position > len(text)
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if self._depth <= 0:
                    return position - 1
        return -1
