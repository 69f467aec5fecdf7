"""Tokens that a grammar forces, offered as drafts.

The model still checks every draft, so a wrong guess at how it spells forced text costs a slot in
one step and never changes the output.
"""

from typing import Any

import numpy as np
import xgrammar

from guiderail.parsers.vocabulary import Vocabulary


class GrammarDrafter:
    def __init__(self, vocabulary: Vocabulary, limit: int) -> None:
        self._vocabulary = vocabulary
        self._limit = limit
        self._mask = xgrammar.allocate_token_bitmask(1, len(vocabulary.table.tokens))
        self._mask_words = self._mask.numpy()[0].view(np.uint32)

    def drafts(self, matcher: xgrammar.GrammarMatcher, proposed: list[int]) -> list[int]:
        """The forced tokens, unless another drafter's valid proposal reaches at least as far.

        Leaves the matcher where it was.
        """
        forced: list[int] = []
        while len(forced) < self._limit and self._extend(matcher, forced):
            pass
        if not forced:
            return proposed
        matcher.rollback(len(forced))
        return forced if self._length(forced) > self._length(proposed) else proposed

    def _extend(self, matcher: xgrammar.GrammarMatcher, forced: list[int]) -> bool:
        """Accepts the next forced text or control token. False when there is no going on."""
        run = self._forced_text(matcher) or self._only_token(matcher)
        for token_id in run[: self._limit - len(forced)]:
            if not matcher.accept_token(token_id):
                return False
            forced.append(token_id)
        return bool(run)

    def _forced_text(self, matcher: xgrammar.GrammarMatcher) -> list[int]:
        try:
            text = matcher.find_jump_forward_string()
        except UnicodeDecodeError as error:
            # The forced bytes start or end inside a character.
            text = error.object[: error.start].decode()
        return self._vocabulary.encode_text(text) if text else []

    def _only_token(self, matcher: xgrammar.GrammarMatcher) -> list[int]:
        """xgrammar's forced text stops at a control token, so the mask is asked about those."""
        matcher.fill_next_token_bitmask(self._mask)
        if np.count_nonzero(self._mask_words) != 1:
            return []
        index = int(self._mask_words.argmax())
        word = int(self._mask_words[index])
        token_id = index * 32 + word.bit_length() - 1
        # The step that checks the drafts samples one token more, so a stop gains nothing.
        if word.bit_count() > 1 or token_id in self._vocabulary.table.stop_ids:
            return []
        return [token_id]

    def _length(self, token_ids: list[int]) -> int:
        tokens = self._vocabulary.table.tokens
        return sum(len(tokens[token_id]) for token_id in token_ids)


class NoProposer:
    """vLLM checks drafts only where some proposer is configured. This one proposes nothing."""

    def __init__(self, vllm_config: Any) -> None:
        pass

    def load_model(self, target_model: Any) -> None:
        pass

    def propose(self, sampled: list[list[int]], *_: Any, **__: Any) -> list[list[int]]:
        return [[] for _ in sampled]
