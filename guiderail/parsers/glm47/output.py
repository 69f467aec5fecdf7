"""Reads GLM's calls: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...`."""

from collections.abc import Callable

from guiderail.parsers.schema.argument_types import ArgumentTypes, argument_types
from guiderail.parsers.think_parser import CALL_CLOSE, CALL_OPEN, TURN_MARKERS, ThinkParser

KEY_OPEN, KEY_CLOSE = "<arg_key>", "</arg_key>"
VALUE_OPEN, VALUE_CLOSE = "<arg_value>", "</arg_value>"
MARKERS = (*TURN_MARKERS, KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE)
# How much whitespace, or how long a first key without its marker, may follow a tool's name.
_NAME_SLACK = 128
_BLANKS_ROUND_NAME = 8


class GlmParser(ThinkParser):
    _own_markers = MARKERS
    _types_of: ArgumentTypes
    _unwritten: set[str]
    """The arguments that the tool declares and this call has not had."""
    _value: list[str]
    _room = 0
    """The length of the longest name that a marker inside a value may have begun."""
    _name = _key = ""
    _held: list[str]
    """Text since the last marker, or in a value whatever may be ending it."""

    def _expect(self, on_text: Callable[[str], None], on_marker: Callable[[str], None]) -> None:
        self._on_text, self._marker_in_call = on_text, on_marker

    def _read_call(self) -> None:
        self._name = ""
        self._expect(self._name_text, self._name_marker)

    def _name_text(self, text: str) -> None:
        self._name += text
        name = self._name.lstrip()
        may_be_call = self._names.any_starts_with(name) or any(
            len(name[len(known) :].split()) <= 1 for known in self._names.at_start_of(name)
        )
        if not may_be_call or len(self._name) > self._names.longest + _NAME_SLACK:
            self._give_back(self._name)

    def _name_marker(self, marker: str) -> None:
        name = self._whole_name()
        if name is not None and marker in (KEY_OPEN, CALL_CLOSE, VALUE_CLOSE, CALL_OPEN):
            self._start(name)
            self._between_marker(marker)
        elif marker == KEY_CLOSE and (split := self._name_and_key()):
            self._start(split[0])
            self._held.append(split[1])
            self._key_marker(marker)
        else:
            self._give_back(self._name, marker)

    def _whole_name(self) -> str | None:
        tools = self._names.tools
        return next((name for name in (self._name, self._name.strip()) if name in tools), None)

    def _name_and_key(self) -> tuple[str, str] | None:
        """Where `<arg_key>` is missing, the two run together."""
        text = self._name.strip()
        splits = [
            (name, text[len(name) :].strip())
            for name in self._names.at_start_of(text)
            if name != text
        ]
        declared = (
            (name, key) for name, key in splits if argument_types(self._names.tools[name])(key)
        )
        return next(declared, splits[0] if splits else None)

    def _start(self, name: str) -> None:
        self._confirm_call(name)
        self._types_of = argument_types(self._names.tools[name])
        self._unwritten = set(self._types_of.names)
        self._held = []
        self._expect(self._held.append, self._between_marker)

    def _between_marker(self, marker: str) -> None:
        if marker == KEY_OPEN:
            self._held = []
            self._expect(self._held.append, self._key_marker)
        elif marker == KEY_CLOSE:
            self._key_marker(marker)
        elif marker in (CALL_CLOSE, CALL_OPEN):
            self._end_call()
            if marker == CALL_OPEN:
                self._suspect_call()

    def _key_marker(self, marker: str) -> None:
        if marker == CALL_CLOSE:
            self._end_call()
        elif marker in (KEY_CLOSE, VALUE_OPEN):
            self._key, self._held = "".join(self._held), []
            self._expect(self._before_value_text, self._before_value_marker)
            if marker == VALUE_OPEN:
                self._start_value()
        elif marker != KEY_OPEN:
            self._held.append(marker)

    def _before_value_text(self, text: str) -> None:
        if not text.isspace():
            self._start_value()
            self._on_text(text)

    def _before_value_marker(self, marker: str) -> None:
        if marker == VALUE_OPEN:
            self._start_value()
        elif marker != KEY_CLOSE:
            self._between_marker(marker)

    def _start_value(self) -> None:
        key, types = self._key, self._types_of(self._key)
        if not types and key != key.strip() and self._types_of(key.strip()):
            key, types = key.strip(), self._types_of(key.strip())
        self._key, self._value = key, []
        self._unwritten.discard(key)
        self._calls.start_value(key, types or None)
        self._expect(self._value_text, self._value_marker)

    def _write_value(self, text: str) -> None:
        self._value.append(text)
        self._calls.write_value(text)

    def _end_value(self) -> None:
        self._calls.end_value(as_text=self._types_of.read(self._key, "".join(self._value)))

    def _value_text(self, text: str) -> None:
        if self._held:
            if text.isspace():
                self._held.append(text)
                return
            self._release_as_data()
        self._write_value(text)

    def _value_marker(self, marker: str) -> None:
        """A file may quote any marker, so only what follows shows whether one ends the value."""
        if self._held and self._held[0] == VALUE_CLOSE and marker in (KEY_OPEN, CALL_CLOSE):
            self._held = []
            self._end_value()
            self._between_marker(marker)
            return
        if self._held and self._held[0] == CALL_CLOSE and marker == CALL_OPEN:
            self._suspect_end(marker, self._names.longest, self._next_call_marker)
            return
        self._release_as_data()
        if marker in (VALUE_CLOSE, CALL_CLOSE):
            self._held.append(marker)
        elif marker == KEY_OPEN and self._unwritten:
            self._suspect_end(marker, self._types_of.longest_name, self._next_key_marker)
        else:
            self._write_value(marker)

    def _suspect_end(self, marker: str, longest: int, on_marker: Callable[[str], None]) -> None:
        """GLM is known to drop `</arg_value>`. The name after this marker shows whether it did."""
        self._held.append(marker)
        self._name, self._room = "", longest + _BLANKS_ROUND_NAME
        self._expect(self._suspect_text, on_marker)

    def _suspect_text(self, text: str) -> None:
        self._name += text
        if len(self._name) > self._room:
            self._acquit()

    def _next_key_marker(self, marker: str) -> None:
        if marker == KEY_CLOSE and not self._unwritten.isdisjoint([self._name, self._name.strip()]):
            self._end_value()
            self._held = [self._name]
            self._key_marker(marker)
        else:
            self._acquit()
            self._value_marker(marker)

    def _next_call_marker(self, marker: str) -> None:
        name = self._whole_name()
        if name is not None and marker in (KEY_OPEN, CALL_CLOSE):
            self._end_value()
            self._end_call()
            self._start(name)
            self._between_marker(marker)
        else:
            self._acquit()
            self._value_marker(marker)

    def _acquit(self) -> None:
        self._held.append(self._name)
        self._release_as_data()
        self._expect(self._value_text, self._value_marker)

    def _release_as_data(self) -> None:
        if self._held:
            self._write_value("".join(self._held))
            self._held = []

    def _end_in_call(self, *, cut: bool) -> None:
        if cut:
            self._calls.abandon()
        elif self._marker_in_call == self._next_call_marker and self._whole_name() is not None:
            self._next_call_marker(CALL_CLOSE)
        elif self._calls.is_open:
            if self._on_text == self._suspect_text:
                self._acquit()
            if self._marker_in_call == self._value_marker:
                self._end_value()
            self._end_call()
        elif (name := self._whole_name()) is not None:
            self._start(name)
            self._end_call()
        else:
            self._give_back(self._name)
