"""Tokens that a grammar forces, offered as drafts.

The model still checks every draft, so a wrong guess at how it spells forced text costs a slot in
one step and never changes the output.
"""

from itertools import groupby, zip_longest
from typing import Any

import numpy as np

from guiderail.deployments.engine.core.bounded_matcher import BoundedMatcher
from guiderail.parsers.checkpoint.vocabulary import Vocabulary

# Forced text allows only its own prefixes and the few tokens that run past its end.
_MOST_CANDIDATES = 64
# The first tokens of a hundred tools' names.
_MOST_CHOICES = 256
_MOST_ROWS = 48


class GrammarDrafter:
    """Reads what is forced from the matcher's masks, one token at a time.

    xgrammar's `find_jump_forward_string` stops at control tokens, and never returns from a
    grammar that forces text without end, such as `root ::= "a" root`.
    """

    def __init__(self, vocabulary: Vocabulary, limit: int) -> None:
        self._vocabulary = vocabulary
        self._table = vocabulary.table
        self._limit = limit
        self._mask = np.empty((1, -(-len(self._table.tokens) // 32)), np.int32)

    def drafts(self, matcher: BoundedMatcher, proposed: list[int]) -> list[int]:
        """The forced tokens, unless another drafter's valid proposal reaches at least as far.

        Leaves the matcher where it was.
        """
        forced: list[int] = []
        while len(forced) < self._limit:
            matcher.fill_next_token_bitmask(self._mask)
            token_id = self._longest_forced(_allowed(self._mask[0], _MOST_CANDIDATES))
            if token_id is None or not matcher.accept_token(token_id):
                break
            forced.append(token_id)
        if not forced:
            return proposed
        matcher.rollback(len(forced))
        forced = self._respelled(forced)[: self._limit]
        return forced if self._length(forced) > self._length(proposed) else proposed

    def is_narrow(self, mask: Any) -> bool:
        return bool(np.count_nonzero(mask) <= _MOST_CHOICES)

    def after_each_choice(self, matcher: BoundedMatcher, mask: Any) -> list[tuple[int, list[int]]]:
        """The likely tokens under the matcher's mask, each with what it would force."""
        tokens, choices = self._table.tokens, dict[int, list[int]]()
        allowed = sorted(_allowed(mask, _MOST_CHOICES), key=tokens.__getitem__)
        # A model rarely stops short of a longer token that fits.
        likely = [
            token_id
            for token_id, following in zip_longest(allowed, allowed[1:])
            if following is None or not tokens[following].startswith(tokens[token_id])
        ]
        for token_id in likely[:_MOST_ROWS]:
            if token_id not in self._table.stop_ids and matcher.accept_token(token_id):
                if forced := self.drafts(matcher, []):
                    choices[token_id] = forced
                    # But it does where its tokenizer would, as with `t`, `icker` for `tick`, `er`.
                    first, *rest = self._respelled([token_id, *forced])
                    if rest and first in allowed:
                        choices.setdefault(first, rest[: self._limit])
                matcher.rollback(1)
        return list(choices.items())

    def _longest_forced(self, allowed: list[int]) -> int | None:
        """The longest token that every longer allowed one starts with."""
        if any(token_id in self._table.stop_ids for token_id in allowed):
            # The step that checks the drafts samples one token more, so a stop gains nothing.
            return None
        if markers := self._table.control_ids.intersection(allowed):
            # A few ordinary tokens beside a marker are there for rare text, such as a quotation.
            return min(markers) if len(markers) == 1 else None
        tokens, forced = self._table.tokens, None
        by_length = sorted(allowed, key=lambda token_id: len(tokens[token_id]))
        for rank, token_id in enumerate(by_length):
            if not all(tokens[other].startswith(tokens[token_id]) for other in by_length[rank:]):
                break
            forced = token_id
        return forced

    def _respelled(self, token_ids: list[int]) -> list[int]:
        """A model spells text as its tokenizer does, which is not always longest first."""
        result: list[int] = []
        for is_control, group in groupby(token_ids, self._table.control_ids.__contains__):
            run = list(group)
            text = self._vocabulary.decode(run)
            whole_characters = "\N{REPLACEMENT CHARACTER}" not in text
            result += (
                self._vocabulary.encode_text(text) if whole_characters and not is_control else run
            )
        return result

    def _length(self, token_ids: list[int]) -> int:
        tokens = self._table.tokens
        return sum(len(tokens[token_id]) for token_id in token_ids)


def _allowed(mask: Any, most: int) -> list[int]:
    """Nothing where the choice is wider than `most`."""
    if np.count_nonzero(mask) > most:
        return []
    words = np.flatnonzero(mask != 0)
    bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").nonzero()[0]
    allowed: list[int] = (words[bits // 32] * 32 + bits % 32).tolist()
    return allowed if len(allowed) <= most else []


class NoProposer:
    """vLLM checks drafts only where some proposer is configured. This one proposes nothing."""

    def __init__(self, vllm_config: Any) -> None:
        pass

    def load_model(self, target_model: Any) -> None:
        pass

    def propose(self, sampled: list[list[int]], *_: Any, **__: Any) -> list[list[int]]:
        return [[] for _ in sampled]
