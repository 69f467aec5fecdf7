"""Turns what a parser finds in a call into events whose arguments join to a JSON object."""

import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring

from guiderail.parsers.conversation import Tool
from guiderail.parsers.events import CallArguments, CallEnd, CallStart, Event
from guiderail.parsers.model_json import NOT_JSON, json_type, may_begin_json, parse_json

# An array or object that is still sound at this length is taken for JSON and streamed. Holding it
# to its end would allow passing it on as a string, but would make a long edit silent.
TRUSTED_JSON_CHARACTERS = 512

_ANY_TYPE = frozenset({"string", "number", "boolean", "null", "array", "object"})
_CONTAINERS = ("array", "object")
_TYPE_BY_FIRST_CHARACTER = {
    **dict.fromkeys("-0123456789", "number"),
    **dict.fromkeys("tf", "boolean"),
    "n": "null",
    "[": "array",
    "{": "object",
}


class ToolNames:
    """The tools that a turn may call, for a parser that reads a name piece by piece."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self._sorted = sorted(self.tools)
        self.longest = max(map(len, self._sorted), default=0)

    def any_starts_with(self, text: str) -> bool:
        position = bisect_left(self._sorted, text)
        return position < len(self._sorted) and self._sorted[position].startswith(text)

    def at_start_of(self, text: str) -> list[str]:
        """The longest first."""
        return [name for name in reversed(self._sorted) if text.startswith(name)]


class CallWriter:
    """The last brace is written by `end` alone, so a call that was cut never parses."""

    write_value: Callable[[str], None]
    """Takes the next piece of the value that `start_value` began."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._index = -1
        self.is_open = False
        self.has_arguments = False
        self._types = _ANY_TYPE
        self._held: list[str] = []
        self._held_length = self._next_check = 0

    def start(self, name: str) -> None:
        self._index += 1
        self.is_open, self.has_arguments = True, False
        self._events.append(CallStart(self._index, f"call_{os.urandom(12).hex()}", name))

    def write_json(self, text: str) -> None:
        self.has_arguments = True
        self._events.append(CallArguments(self._index, text))

    def end(self, own_closing: str = "") -> None:
        self.write_json(own_closing or ("}" if self.has_arguments else "{}"))
        self.is_open = False
        self._events.append(CallEnd(self._index))

    def abandon(self) -> None:
        """Clients read empty arguments as `{}`, which would make a cut call valid."""
        if self.is_open and not self.has_arguments:
            self.write_json("{")

    def start_value(self, key: str, types: frozenset[str] | None) -> None:
        """A value is JSON if that gives one of `types` (None: any) other than string, else text."""
        lead = f"{', ' if self.has_arguments else '{'}{encode_basestring(key)}: "
        if types is not None and types <= {"string"}:
            self.write_json(lead + '"')
            self.write_value = self._write_string
        else:
            self.write_json(lead)
            self._types = types or _ANY_TYPE
            self._held, self._held_length, self._next_check = [], 0, 0
            self.write_value = self._hold

    def end_value(self, *, as_text: bool = False) -> None:
        """`as_text` keeps a value a string though it spells JSON of an allowed type."""
        if self.write_value == self._write_string:
            self.write_json('"')
        elif self.write_value == self._hold:
            text = "".join(self._held)
            is_json = not as_text and self._is_typed(text)
            self.write_json(text.strip() if is_json else encode_basestring(text))

    def _write_string(self, text: str) -> None:
        self._events.append(CallArguments(self._index, encode_basestring(text)[1:-1]))

    def _hold(self, text: str) -> None:
        self._held.append(text)
        self._held_length += len(text)
        if self._held_length < self._next_check:
            return
        held = "".join(self._held)
        may_be_string = "string" in self._types
        # Looking at lengths that double keeps the cost linear.
        self._next_check = max(2 * len(held), 0 if may_be_string else TRUSTED_JSON_CHARACTERS)
        if held.isspace():
            return
        kind = _TYPE_BY_FIRST_CHARACTER.get(held.lstrip()[0])
        allowed = kind in self._types or (kind == "number" and "integer" in self._types)
        if not allowed or not may_begin_json(held):
            self.write_json(encode_basestring(held)[:-1])
            self.write_value = self._write_string
        elif len(held) >= TRUSTED_JSON_CHARACTERS and kind in _CONTAINERS and not may_be_string:
            self.write_json(held)
            self.write_value = self.write_json

    def _is_typed(self, text: str) -> bool:
        value = parse_json(text)
        if value is NOT_JSON or isinstance(value, str):
            return False
        kind = json_type(value)
        is_whole = kind == "number" and value % 1 == 0
        return kind in self._types or (is_whole and "integer" in self._types)
