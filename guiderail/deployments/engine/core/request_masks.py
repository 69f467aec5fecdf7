"""A request's masks for one step, filled only where its parser has moved to a new state.

The GPU waits for these, and a fill walks the vocabulary. Two things spare most fills:

- Inside a JSON string, the parser is in the very same state after each token.
- Our grammars spell free text as a loop over tokens. There, the parser need not even see a draft.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from guiderail.deployments.engine.core.bounded_matcher import BoundedMatcher
from guiderail.grammar_cache.token_table import TokenTable

_POSITIONS = re.compile(r"rule_start_pos=-?\d+")
_RECENT_TOKENS = 16


@dataclass(eq=False)
class Mask:
    words: Any
    """One bit for each token, in 32-bit words."""
    state: str | None = None
    is_free_text: bool = False
    """No ordinary token changes it."""

    @cached_property
    def place(self) -> str | None:
        return _place(self.state)


@dataclass
class MaskKit:
    """What the requests of one engine share."""

    everything: Mask
    unusual_ids: frozenset[int]
    """All but the ordinary tokens, and the placeholder for a missing draft."""
    ordinary_id: int

    @classmethod
    def of(cls, table: TokenTable) -> "MaskKit":
        unused = (token_id for token_id, token in enumerate(table.tokens) if not token)
        unusual = table.control_ids.union(table.stop_ids, unused, [-1])
        ordinary = next(
            token_id for token_id in range(len(table.tokens)) if token_id not in unusual
        )
        return cls(Mask(np.full(-(-len(table.tokens) // 32), -1, np.int32)), unusual, ordinary)


@dataclass
class GrammarMemory:
    """What the requests under one grammar have learned about it."""

    free_text: dict[str, Mask | None] = field(default_factory=dict)
    """By place; None where a wide mask turned out not to be free text."""
    draft_rows: dict[Any, Any] = field(default_factory=dict)


class RequestMasks:
    def __init__(self, matcher: BoundedMatcher, kit: MaskKit, memory: GrammarMemory) -> None:
        self.matcher = matcher
        self.memory = memory
        self.recent: deque[int] = deque(maxlen=_RECENT_TOKENS)
        """The last tokens of the turn that were not free text."""
        self._kit = kit
        self._last = kit.everything
        self._stays = False

    def note(self, token_ids: Sequence[int]) -> None:
        """Of the tokens that the matcher is given for good."""
        if not (self._stays and self._kit.unusual_ids.isdisjoint(token_ids)):
            self._stays = False
            self.recent.extend(token_ids)

    def along(self, drafts: Sequence[int]) -> list[Mask]:
        """The mask before the drafts, and after each up to the first that the grammar refuses."""
        if not self._stays:
            # Only a mask from before the drafts is kept. A state names its parents by their
            # position, and other tokens may come to stand where the drafts did.
            self._last = self._mask_here(self._last)
            self._stays = self._last.is_free_text
        mask, unusual = self._last, self._kit.unusual_ids
        if self._stays and unusual.isdisjoint(drafts):
            return [mask] * (len(drafts) + 1)
        masks, taken = [mask], 0
        for token_id in drafts:
            if not mask.is_free_text or token_id in unusual:
                if (
                    token_id < 0
                    or mask is self._kit.everything
                    or not self.matcher.accept_token(token_id)
                ):
                    break
                taken += 1
                mask = self._mask_here(mask)
            masks.append(mask)
        if taken:
            self.matcher.rollback(taken)
        return masks

    def _mask_here(self, before: Mask) -> Mask:
        if self.matcher.is_terminated():
            return self._kit.everything
        state = self.matcher.state()
        if state is not None and state == before.state:
            return before
        mask = Mask(np.empty((1, len(before.words)), np.int32), state)
        if known := self.memory.free_text.get(mask.place or ""):
            return known
        self.matcher.fill_next_token_bitmask(mask.words)
        mask.words = mask.words[0]
        is_wide = mask.words[len(mask.words) // 2] == -1
        if is_wide and mask.place and mask.place not in self.memory.free_text:
            mask.is_free_text = self._loops_over_tokens(mask.place)
            self.memory.free_text[mask.place] = mask if mask.is_free_text else None
        return mask

    def _loops_over_tokens(self, place: str) -> bool:
        """Where no byte can be read, the mask depends on the place alone, and on no parent."""
        if self.matcher.reads_bytes() or not self.matcher.accept_token(self._kit.ordinary_id):
            return False
        after = self.matcher.state()
        self.matcher.rollback(1)
        return _place(after) == place


def _place(state: str | None) -> str | None:
    """Where in the grammar a parser is, whatever the way by which it came."""
    return state and _POSITIONS.sub("", state)
