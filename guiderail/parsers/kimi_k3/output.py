"""Reads K3's turn: the elements think, response and tools, the last with calls and arguments."""

from collections.abc import Callable

from guiderail.parsers.call_writer import CallWriter
from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.events import Reasoning, Text
from guiderail.parsers.kimi_k3 import tags
from guiderail.parsers.kimi_k3.xtml import CLOSE, OPEN, SEP, unescape_attribute
from guiderail.parsers.model_json import ObjectScanner
from guiderail.parsers.schema.shape import JSON_TYPES
from guiderail.parsers.token_parser import Channel, TokenParser

_IN_CALLS = ("tools", "call", "argument", "json", "refused")
_TYPES = {name: frozenset({name}) for name in JSON_TYPES}
_THINK_OPEN = f"{OPEN}think"
_ANSWER_ENDS = (f"{CLOSE}response{SEP}{CLOSE}message{SEP}", f"{CLOSE}message{SEP}")
_CALLS_INSTEAD = (f"{CLOSE}response{SEP}{OPEN}tools{SEP}", f"{OPEN}tools{SEP}")


def _discard(text: str) -> None:
    """Takes the text of calls that may not be made."""


class K3Parser(TokenParser):
    _own_markers = (OPEN, CLOSE, SEP)

    def __init__(self, vocabulary: Vocabulary, conversation: Conversation, thinking: bool) -> None:
        super().__init__(vocabulary)
        self._may_call = bool(conversation.callable_tools)
        self._constrained = conversation.is_constrained
        self._calls = CallWriter(self._events)
        self._reasoning = Channel(Reasoning, self._events)
        self._answer = Channel(Text, self._events)
        self._element = ""
        """The innermost one that is open; `answer` is a response under a client's constraint."""
        self._body: Callable[[str], None] = _discard
        self._marker = ""
        """The one that began the tag being read, if any."""
        self._tag = ""
        self._attributes: list[str] = []
        self._held = ""
        self._json = ObjectScanner()
        self._json_tail: list[str] = []
        if thinking:
            self._enter("think", self._first_reasoning_text)
        else:
            self._enter_response()

    def reasoning_close(self) -> list[int]:
        if not self.in_reasoning:
            return []
        controls, rest = self._vocabulary.controls, "think".removeprefix(self._tag)
        begin = [] if self._marker else [controls[CLOSE]]
        return [*begin, *self._vocabulary.encode_text(rest), controls[SEP]]

    def _enter(self, element: str, body: Callable[[str], None]) -> None:
        self._element = element
        self._on_text = self._body = body
        self.in_reasoning = self._counting = element == "think"

    def _enter_response(self) -> None:
        if not self._constrained:
            self._enter("response", self._answer.write)
            return
        self._enter("answer", self._constrained_text)
        if not self._may_call:
            self._answer.keep_blanks()

    # Tags

    def _on_marker(self, marker: str) -> None:
        if self._element == "answer":
            self._constrained_marker(marker)
        elif marker not in self._own_markers:
            self.reasoning_tokens += self._counting
        elif self._marker:
            if tags.is_tag(self._tag, separated=marker == SEP):
                self._end_tag()
            else:
                self._end_as_prose()
            if marker != SEP:
                self._on_marker(marker)
        else:
            if marker == SEP and self._held == _THINK_OPEN:
                self._held, self.reasoning_tokens = "", 0
            self._release_held()
            self._reasoning.end_stretch()
            self._answer.end_stretch()
            if marker != SEP:
                self._marker, self._on_text, self._counting = marker, self._tag_text, False
                self.in_reasoning &= marker == CLOSE

    def _tag_text(self, text: str) -> None:
        tag = self._tag = self._tag + text
        self.in_reasoning &= "think".startswith(tag)
        name = tags.NAME.match(tag)
        if self._marker == OPEN and tags.has_attributes(tag):
            self._on_text = self._attributes.append
        elif name and self._prose_follows(name[0], rest := tag[name.end() :]):
            self._tag = name[0]
            self._end_tag()
            if prose := rest.removeprefix(SEP):
                self.reasoning_tokens += self._counting
                self._on_text(prose)
        elif not tags.may_become_tag(tag):
            self._end_as_prose()

    def _prose_follows(self, name: str, rest: str) -> bool:
        """Whether the tag has ended without its `<|sep|>`, or with one in ordinary tokens."""
        if rest.startswith(SEP):
            return True
        if SEP.startswith(rest):
            return False
        if name in ("think", "response"):
            return True
        # The other names are everyday words, so they count only where they close something.
        closes = self._marker == CLOSE and (name == "message" or self._element in _IN_CALLS)
        return closes and not rest[0].islower()

    def _take_tag(self) -> tuple[str, str]:
        marker, tag = self._marker, self._tag + "".join(self._attributes)
        self._marker, self._tag, self._attributes, self._on_text = "", "", [], self._body
        if self._element == "think":
            self._enter("", self._answer.write)
        return marker, tag

    def _end_as_prose(self) -> None:
        """The marker was a stray one. It ends reasoning, and what follows it is kept."""
        _, text = self._take_tag()
        self._on_text(text)

    def _end_tag(self) -> None:
        marker, tag = self._take_tag()
        name, attributes, value = tags.read_tag(tag)
        if marker == CLOSE:
            self._close(name or self._element)
        elif name:
            self._open(name, attributes)
            # A value that follows its attributes without a `<|sep|>` is still the value.
            if attributes and value.strip() and self._element in ("argument", "json"):
                self._on_text(value)

    def _open(self, name: str, attributes: dict[str, str]) -> None:
        if name in ("argument", "json"):
            self._end_argument()
            if self._element == "call" and not self._json_tail:
                self._start_argument(name, attributes)
            return
        self._end_call()
        if name in ("tools", "call"):
            self._start_calls(attributes.get("tool", "") if name == "call" else None)
        elif name == "think":
            self._enter("think", self._reasoning.write)
        else:
            self._enter_response()

    def _close(self, name: str) -> None:
        if name in ("argument", "json"):
            self._end_argument()
        elif self._element != "refused" or name != "call":
            self._end_call()
            # Text outside every element is not thrown away.
            self._enter("", self._answer.write)

    # Calls

    def _start_calls(self, tool: str | None) -> None:
        """Enters a call of `tool`, or with None the element that holds the calls."""
        self._constrained &= not self._may_call
        if not self._may_call or tool == "":
            self._enter("refused", _discard)
        elif tool is None:
            self._enter("tools", self._answer.write)
        else:
            self._calls.start(unescape_attribute(tool))
            self._enter("call", self._answer.write)

    def _start_argument(self, name: str, attributes: dict[str, str]) -> None:
        if name == "json" and not self._calls.has_arguments:
            self._json = ObjectScanner()
            self._enter("json", self._json_text)
        else:
            key = unescape_attribute(attributes.get("key", name))
            self._calls.start_value(key, _TYPES.get(attributes.get("type", "")))
            self._enter("argument", self._value_text)

    def _value_text(self, text: str) -> None:
        self._calls.write_value(text)

    def _json_text(self, text: str) -> None:
        """Streams an object up to its last brace. Anything else waits for the end of the call."""
        if not self._calls.has_arguments:
            text = text.lstrip()
        if not text:
            return
        end = self._json.find_end(text) if self._calls.has_arguments or text[0] == "{" else 0
        if end >= 0:
            self._json_tail.append(text[end:])
            self._on_text = self._body = self._json_tail.append
            text = text[:end]
        if text:
            self._calls.write_json(text)

    def _end_argument(self) -> None:
        if self._element == "argument":
            self._calls.end_value()
        if self._element in ("argument", "json"):
            self._enter("call", self._answer.write)

    def _end_call(self) -> None:
        self._end_argument()
        if self._calls.is_open:
            self._calls.end("".join(self._json_tail))
            self._json_tail = []

    # Prose

    def _first_reasoning_text(self, text: str) -> None:
        """The model may repeat the think tag, and spell its first half in ordinary tokens."""
        self._held += text
        if not _THINK_OPEN.startswith(self._held):
            self._release_held()

    def _release_held(self) -> None:
        if self._element == "think":
            self._on_text = self._body = self._reasoning.write
        if self._held:
            (self._reasoning if self._element == "think" else self._answer).write(self._held)
            self._held = ""

    def _constrained_text(self, text: str) -> None:
        if self._held:
            self._hold_if_ending(text)
        else:
            self._answer.write(text)

    def _constrained_marker(self, marker: str) -> None:
        """Markers are data here, except those that end the turn or make calls of it."""
        if self._held and not self._may_be_ending(self._held + marker):
            self._release_held()
        self._hold_if_ending(marker)

    def _may_be_ending(self, text: str) -> bool:
        calls = _CALLS_INSTEAD if self._may_call and not self._answer.begun else ()
        return any(ending.startswith(text) for ending in (*_ANSWER_ENDS, *calls))

    def _hold_if_ending(self, text: str) -> None:
        self._held += text
        if not self._may_be_ending(self._held):
            self._release_held()
        elif self._held in _CALLS_INSTEAD:
            self._held = ""
            self._answer.end_stretch()
            self._start_calls(None)

    def _on_special(self, spelling: str) -> None:
        if self._element == "answer":
            self._constrained_marker(spelling)

    def _on_end(self, *, cut: bool) -> None:
        if self._element == "answer":
            self._answer.keep_blanks()
        elif not self._marker:
            self._release_held()
        elif not tags.is_tag(self._tag, separated=cut):
            self._end_as_prose()
        if cut:
            self._calls.abandon()
        else:
            self._end_call()
