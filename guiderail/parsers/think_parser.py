"""Turns of the shape `reasoning </think> text <tool_call>...`, which GLM and ChatML share."""

from abc import abstractmethod
from collections.abc import Callable

from guiderail.parsers.call_writer import CallWriter, ToolNames
from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.events import Reasoning, Text
from guiderail.parsers.token_parser import Channel, TokenParser

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
TURN_MARKERS = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE)


class ThinkParser(TokenParser):
    """Reads the prose of a turn. A subclass reads from `<tool_call>` to the end of the call.

    That marker starts a call only once a callable tool's name follows it. Until then the subclass
    holds what it reads, and then either confirms the call or gives the text back.
    """

    _marker_in_call: Callable[[str], None] | None = None

    def __init__(self, vocabulary: Vocabulary, conversation: Conversation, thinking: bool) -> None:
        super().__init__(vocabulary)
        self._names = ToolNames(conversation.callable_tools)
        self._calls = CallWriter(self._events)
        self._answer = Channel(Text, self._events)
        self._channel = Channel(Reasoning, self._events) if thinking else self._answer
        self._constrained = conversation.is_constrained
        self._tokens_before_call = 0
        self._answer_quotes_think = False
        self._read_prose()

    @abstractmethod
    def _read_call(self) -> None:
        """Sets `_on_text` and `_marker_in_call` to read what follows `<tool_call>`."""

    @abstractmethod
    def _end_in_call(self, *, cut: bool) -> None: ...

    def reasoning_close(self) -> list[int]:
        return [self._vocabulary.controls[THINK_CLOSE]] if self.in_reasoning else []

    @property
    def _in_constrained_answer(self) -> bool:
        return self._constrained and self._channel is self._answer

    def _read_prose(self) -> None:
        self.in_reasoning = self._counting = self._channel is not self._answer
        self._marker_in_call = None
        self._on_text = self._channel.write
        if self._in_constrained_answer and not self._names.tools:
            self._answer.keep_blanks()

    def _on_marker(self, marker: str) -> None:
        if self._marker_in_call:
            self._marker_in_call(marker)
        elif marker == CALL_OPEN and self._may_call():
            self._suspect_call()
        elif marker in (THINK_OPEN, THINK_CLOSE) and not self._is_quoted(marker):
            self._channel.end_stretch()
            if marker == THINK_CLOSE:
                self._channel = self._answer
                self._read_prose()
        else:
            self._answer_quotes_think |= marker == THINK_OPEN and self._channel is self._answer
            self.reasoning_tokens += self._counting
            self._on_text(marker)

    def _is_quoted(self, marker: str) -> bool:
        """`<think>` opens nothing once text has begun. In an answer, its `</think>` is text too."""
        if self._in_constrained_answer:
            return True
        return self._channel.begun if marker == THINK_OPEN else self._answer_quotes_think

    def _on_special(self, spelling: str) -> None:
        if self._in_constrained_answer:
            self._on_text(spelling)

    def _may_call(self) -> bool:
        """A turn under a client's constraint is calls or an answer, never both."""
        return bool(self._names.tools) and not (self._in_constrained_answer and self._answer.begun)

    def _suspect_call(self) -> None:
        # A grammar is inside the call by now, and would refuse a think close.
        self.in_reasoning = self._counting = False
        self._tokens_before_call = self._tokens_read - 1
        self._read_call()

    def _confirm_call(self, name: str) -> None:
        self._channel.end_stretch()
        self._channel, self._constrained = self._answer, False
        self._calls.start(name)

    def _end_call(self, prose: str = "") -> None:
        """`prose` is what has been read past the call's end."""
        self._calls.end()
        self._read_prose()
        if prose:
            self._on_text(prose)

    def _give_back(self, held: str, marker: str | None = None) -> None:
        """It was no call. `marker` is the token that showed this, if it was not text that did."""
        self._channel.write(CALL_OPEN + held)
        self._read_prose()
        if self.in_reasoning:
            self.reasoning_tokens += self._tokens_read - self._tokens_before_call - bool(marker)
        if marker:
            self._on_marker(marker)

    def _on_end(self, *, cut: bool) -> None:
        if self._marker_in_call:
            self._end_in_call(cut=cut)
        elif self._in_constrained_answer:
            self._answer.keep_blanks()
