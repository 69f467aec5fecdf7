"""What all parsers share: tokens become text and markers, and these become events.

A parser is a state machine whose state is the method that takes the next text. It sees one token
at a time however many arrive together, so chunking cannot change a result.
"""

from abc import abstractmethod
from codecs import utf_8_decode
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar

from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.events import CallArguments, Event, Reasoning, Text
from guiderail.parsers.family import OutputParser

_PIECES = (Reasoning, Text, CallArguments)


class TokenParser(OutputParser):
    _on_text: Callable[[str], None]
    _own_markers: ClassVar[tuple[str, ...]] = ()
    """The family's markers, which count as such even where a tokenizer flags them special."""
    _counting = False
    """Whether the next ordinary token is one of reasoning."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._texts = vocabulary.texts
        self._events: list[Event] = []
        self._tokens_read = 0
        self._partial_character = b""

    @abstractmethod
    def _on_marker(self, marker: str) -> None:
        """Takes a control token that is not special, by its spelling."""

    def _on_special(self, spelling: str) -> None:
        """A special token means nothing within a turn, and is not shown."""

    @abstractmethod
    def _on_end(self, *, cut: bool) -> None: ...

    def feed(self, token_ids: Sequence[int]) -> list[Event]:
        texts = self._texts
        for token_id in token_ids:
            self._tokens_read += 1
            text = texts[token_id]
            if text is None or self._partial_character:
                self._read_bytes(token_id)
            else:
                if self._counting:
                    self.reasoning_tokens += 1
                self._on_text(text)
        return self._take_events()

    def finish(self, *, cut: bool) -> list[Event]:
        if not cut:
            self._give_up_character()
        self._on_end(cut=cut)
        return self._take_events()

    def _read_bytes(self, token_id: int) -> None:
        table = self._vocabulary.table
        token = table.tokens[token_id]
        if token_id in table.stop_ids:
            return
        if token_id in table.control_ids:
            self._give_up_character()
            spelling = token.decode()
            if spelling in self._own_markers or token_id not in self._vocabulary.special_ids:
                self._on_marker(spelling)
            else:
                self.reasoning_tokens += self._counting
                self._on_special(spelling)
            return
        self.reasoning_tokens += self._counting
        data = self._partial_character + token
        text, used = utf_8_decode(data, "replace", False)
        self._partial_character = data[used:]
        if text:
            self._on_text(text)

    def _give_up_character(self) -> None:
        if self._partial_character:
            self._partial_character = b""
            self._on_text("\ufffd")

    def _take_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return _joined(events) if len(events) > 1 else events


def _joined(events: list[Event]) -> list[Event]:
    """Neighbouring pieces become one event, and so one frame on the wire."""
    joined: list[Event] = []
    for kind, group in groupby(events, type):
        run: list[Any] = list(group)
        if len(run) > 1 and kind in _PIECES:
            run = [replace(run[0], text="".join([piece.text for piece in run]))]
        joined += run
    return joined


class Channel:
    """Reasoning or answer text. A stretch between markers that is only whitespace is dropped."""

    def __init__(self, kind: type[Reasoning | Text], events: list[Event]) -> None:
        self._kind = kind
        self._events = events
        self._blanks: list[str] = []
        self.begun = False
        """Whether this stretch has had more than whitespace."""

    def write(self, text: str) -> None:
        if self.begun:
            self._events.append(self._kind(text))
        elif text.isspace():
            self._blanks.append(text)
        else:
            self.keep_blanks()
            self._events.append(self._kind(text))

    def keep_blanks(self) -> None:
        """From here to the next marker, whitespace counts as text."""
        self.begun = True
        if self._blanks:
            self._events.append(self._kind("".join(self._blanks)))
            self._blanks.clear()

    def end_stretch(self) -> None:
        self.begun = False
        self._blanks.clear()
