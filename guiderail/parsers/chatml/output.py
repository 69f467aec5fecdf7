"""Reads ChatML's calls: `<tool_call>`, `{"name": NAME, "arguments": {...}}`, `</tool_call>`."""

import json
import re

from guiderail.parsers.model_json import ObjectScanner, parse_json
from guiderail.parsers.think_parser import CALL_CLOSE, CALL_OPEN, TURN_MARKERS, ThinkParser

_HEADER = re.compile(
    r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_OUTER_BRACE = re.compile(r"^\s*\}")
# How much more than a tool's name a header may hold, and how much may follow the arguments.
_SLACK = 128
_LONGEST_ESCAPE = 12


class ChatMLParser(ThinkParser):
    """Where the vocabulary has no call markers, they are found in the text."""

    _own_markers = TURN_MARKERS
    _marker_start = ""
    """Prose that may be the start of a spelled `<tool_call>`."""
    _tokens_before_marker = 0
    _held: list[str]
    _held_length = 0
    _scanner: ObjectScanner
    _tail = ""

    def _read_prose(self) -> None:
        super()._read_prose()
        if self._names.tools and CALL_OPEN not in self._vocabulary.controls:
            self._on_text = self._prose_text

    def _prose_text(self, text: str) -> None:
        if not self._marker_start:
            if "<" not in text:
                self._channel.write(text)
                return
            self._tokens_before_marker = self._tokens_read - 1
        text, self._marker_start = self._marker_start + text, ""
        before, marker, after = text.partition(CALL_OPEN)
        start = text.rfind("<")
        if not marker and start >= 0 and CALL_OPEN.startswith(text[start:]):
            before, self._marker_start = text[:start], text[start:]
        if before:
            self._channel.write(before)
        if marker and self._may_call():
            if self._counting:
                self.reasoning_tokens -= self._tokens_read - self._tokens_before_marker
            self._suspect_call()
            self._tokens_before_call = self._tokens_before_marker
        elif marker:
            self._channel.write(marker)
        if after:
            self._on_text(after)

    def _on_marker(self, marker: str) -> None:
        self._release_marker_start()
        super()._on_marker(marker)

    def _release_marker_start(self) -> None:
        if self._marker_start:
            self._channel.write(self._marker_start)
            self._marker_start = ""

    def _read_call(self) -> None:
        self._held, self._held_length, self._scanner = [], 0, ObjectScanner()
        self._on_text, self._marker_in_call = self._opening_text, self._header_marker

    def _opening_text(self, text: str) -> None:
        if text.isspace():
            self._held.append(text)
        elif text.lstrip().startswith("{"):
            self._on_text = self._header_text
            self._header_text(text)
        else:
            self._give_back("".join(self._held))
            self._on_text(text)

    def _header_text(self, text: str) -> None:
        """The usual layout streams from its arguments on. Any other is held until it is whole."""
        self._held.append(text)
        self._held_length += len(text)
        if self._held_length - len(text) <= _LONGEST_ESCAPE * self._names.longest + _SLACK:
            held = "".join(self._held)
            if header := _HEADER.match(held):
                self._stream_arguments(parse_json(header[1]), held, header.end())
                return
        end = self._scanner.find_end(text)
        if end >= 0:
            self._take_whole_object(after=text[end + 1 :])

    def _stream_arguments(self, name: object, held: str, start: int) -> None:
        if not isinstance(name, str) or name not in self._names.tools:
            self._give_back(held)
            return
        self._confirm_call(name)
        self._scanner = ObjectScanner()
        self._on_text, self._marker_in_call = self._arguments_text, self._arguments_marker
        self._arguments_text(held[start:])

    def _take_whole_object(self, after: str) -> None:
        held = "".join(self._held).removesuffix(after)
        call = parse_json(held)
        call = call if isinstance(call, dict) else {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = parse_json(arguments)
        if isinstance(name, str) and name in self._names.tools and isinstance(arguments, dict):
            self._confirm_call(name)
            self._calls.write_json(json.dumps(arguments)[:-1])
            self._read_tail(after)
        else:
            self._give_back(held)
            if after:
                self._on_text(after)

    def _header_marker(self, marker: str) -> None:
        if self._scanner.in_string:
            self._header_text(marker)
        else:
            self._give_back("".join(self._held), marker)

    def _arguments_text(self, text: str) -> None:
        end = self._scanner.find_end(text)
        if end < 0:
            self._calls.write_json(text)
            return
        if end:
            self._calls.write_json(text[:end])
        self._read_tail(text[end + 1 :])

    def _arguments_marker(self, marker: str) -> None:
        if self._scanner.in_string:
            self._arguments_text(marker)
        elif marker == CALL_CLOSE:
            self._end_call()

    def _read_tail(self, text: str) -> None:
        self._tail = ""
        self._on_text, self._marker_in_call = self._tail_text, self._tail_marker
        self._tail_text(text)

    def _tail_text(self, text: str) -> None:
        self._tail += text
        _, marker, after = self._tail.partition(CALL_CLOSE)
        if marker:
            self._end_call(after)
        elif CALL_OPEN in self._tail or len(self._tail) > _SLACK:
            self._end_call(_OUTER_BRACE.sub("", self._tail))

    def _tail_marker(self, marker: str) -> None:
        if marker == CALL_CLOSE:
            self._end_call()
        else:
            self._end_call(_OUTER_BRACE.sub("", self._tail))
            self._on_marker(marker)

    def _on_end(self, *, cut: bool) -> None:
        super()._on_end(cut=cut)
        # A lone `<` is more likely prose than what is left of a marker.
        if not cut or self._marker_start == "<":
            self._release_marker_start()

    def _end_in_call(self, *, cut: bool) -> None:
        if cut:
            return
        if self._marker_in_call == self._tail_marker:
            prose = _OUTER_BRACE.sub("", self._tail)
            self._end_call("" if CALL_CLOSE.startswith(prose.strip()) else prose)
        elif self._calls.is_open:
            self._end_call()
        else:
            self._give_back("".join(self._held))
