"""The parser of a plain completion, which has no reasoning and no calls."""

from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.events import Text
from guiderail.parsers.token_parser import TokenParser


class PlainParser(TokenParser):
    """Everything is text, markers included, except special and stop tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._on_text = self._on_marker

    def _on_marker(self, marker: str) -> None:
        self._events.append(Text(marker))

    def _on_end(self, *, cut: bool) -> None:
        """Nothing is ever held back."""
