"""A checkpoint's tokens, with text and control tokens kept apart."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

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

    @abstractmethod
    def encode_markup(self, text: str) -> list[int]:
        """Turns each spelled marker into its control token. Never for a chat client's text."""

    def decode(self, token_ids: Iterable[int]) -> str:
        tokens = self.table.tokens
        return b"".join([tokens[token_id] for token_id in token_ids]).decode(errors="replace")
