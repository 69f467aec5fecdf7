"""A vocabulary as grammars see it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    import xgrammar

# No UTF-8 text holds this byte, so a control token that starts with it matches only by its id.
_NOT_TEXT = b"\xff"


@dataclass(frozen=True)
class TokenTable:
    tokens: tuple[bytes, ...]
    """The bytes of each id, as wide as the logits. An id that no token has is empty."""
    control_ids: frozenset[int]
    stop_ids: tuple[int, ...]

    @cached_property
    def digest(self) -> str:
        """Covers all but the spec that a compiled grammar depends on.

        xgrammar's release stands for its format version, which only an import (of torch) tells.
        """
        parts = (version("xgrammar"), self.tokens, sorted(self.control_ids), sorted(self.stop_ids))
        return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]

    def tokenizer_info(self) -> "xgrammar.TokenizerInfo":
        """Whoever compiles or loads a grammar builds xgrammar's vocabulary here."""
        import xgrammar

        tokens = list(self.tokens)
        for token_id in self.control_ids:
            tokens[token_id] = _NOT_TEXT + tokens[token_id]
        return xgrammar.TokenizerInfo(
            tokens, vocab_size=len(tokens), stop_token_ids=list(self.stop_ids)
        )
