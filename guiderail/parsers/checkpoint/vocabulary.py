"""A checkpoint's tokens, with text and control tokens kept apart."""

import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from guiderail.grammar_cache.token_table import TokenTable


class Vocabulary(ABC):
    table: TokenTable
    controls: Mapping[str, int]
    """The id of every role token and marker, by its spelling."""
    special_ids: frozenset[int]
    """The controls that the tokenizer flags as special. Others, such as `</think>`, may be data."""

    @abstractmethod
    def encode_text(self, text: str) -> list[int]:
        """Ordinary tokens only, whatever the text spells."""

    def add_text(self, token_ids: "array[int]", text: str) -> None:
        """Appends what `encode_text` gives."""
        token_ids.extend(self.encode_text(text))

    def remembered(self, text: str, encode: Callable[[str], "array[int]"]) -> "array[int]":
        """What `encode` gives for the text, perhaps from an earlier call. Not to be changed."""
        return encode(text)

    def encode_markup(self, text: str) -> list[int]:
        """Turns each spelled marker into its control token. Never for a chat client's text."""
        pieces = self.marker_pattern.split(text)
        return self.encode_split(pieces, self.controls.__getitem__).tolist()

    def encode_split(self, pieces: list[str], control_id: Callable[[str], int]) -> "array[int]":
        """Takes texts and markers in turn, as a pattern that captures the markers splits them."""
        token_ids = array("I")
        for position, piece in enumerate(pieces):
            if position % 2:
                token_ids.append(control_id(piece))
            elif piece:
                self.add_text(token_ids, piece)
        return token_ids

    @cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        """Captures the spelling of any control token, the longest first."""
        spellings = sorted(self.controls, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    @cached_property
    def texts(self) -> tuple[str | None, ...]:
        """The text of each id; None for a control or stop token, and for part of a character."""
        texts: list[str | None] = [token.decode(errors="replace") for token in self.table.tokens]
        for token_id in (*self.table.control_ids, *self.table.stop_ids):
            texts[token_id] = None
        return tuple(text if text and "\ufffd" not in text else None for text in texts)

    def decode(self, token_ids: Iterable[int]) -> str:
        tokens = self.table.tokens
        return b"".join([tokens[token_id] for token_id in token_ids]).decode(errors="replace")
