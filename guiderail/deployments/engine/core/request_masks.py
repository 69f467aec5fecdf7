"""A request's masks for one step, filled only in a situation that its grammar has not met.

The GPU waits for these, and a fill walks the vocabulary. A parser shows its place in the grammar,
and where its open rules began, but not the rules that wait there. So we label each such position
by the situation and the tokens that led to it. A place with equal labels is the same situation,
in any request, whatever the strings on the way held.

Our grammars spell free text as a loop over tokens. There, the parser need not even see a draft.
"""

import itertools
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from guiderail.deployments.engine.core.bounded_matcher import BoundedMatcher
from guiderail.grammar_cache.token_table import TokenTable

_STARTS = re.compile(r"rule_start_pos=(-?\d+)")
_REMEMBERED_MASKS = 4096
_RECENT_TOKENS = 16


@dataclass(eq=False)
class Mask:
    words: Any
    """One bit for each token, in 32-bit words."""
    place: str | None = None
    is_free_text: bool = False
    """No ordinary token changes it."""


@dataclass
class MaskKit:
    """What the requests of one engine share."""

    everything: Mask
    unusual_ids: frozenset[int]
    """All but the ordinary tokens, and the placeholder for a missing draft."""
    ordinary_id: int
    masks: LRUCache[int, Mask] = field(default_factory=lambda: LRUCache(_REMEMBERED_MASKS))
    """By situation."""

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
    serial: int = field(default_factory=itertools.count(1).__next__)


class _Point(NamedTuple):
    """Where a parser stands after a token."""

    token_id: int
    mask: Mask
    situation: int
    new_starts: dict[str, int]
    state: str | None = None


class RequestMasks:
    def __init__(self, matcher: BoundedMatcher, kit: MaskKit, memory: GrammarMemory) -> None:
        self.matcher = matcher
        self.memory = memory
        self.recent: deque[int] = deque(maxlen=_RECENT_TOKENS)
        """The last tokens of the turn that were not free text."""
        self._kit = kit
        self._starts: dict[str, int] = {}
        """A label for each position at which a rule was seen to have started."""
        self._here = _Point(-1, kit.everything, memory.serial, {})
        self._since: list[int] = []
        """The tokens that the matcher has taken after `_here`."""
        self._ahead: deque[_Point] = deque()
        """Along the last drafts."""

    def note(self, token_ids: Sequence[int]) -> None:
        """Of all tokens that the matcher is given for good."""
        for token_id in token_ids:
            if not self._since and self._is_idle(self._here.mask, token_id):
                # The parser saw no such draft, so its positions are not those of the walk.
                self._ahead = deque(one._replace(new_starts={}, state=None) for one in self._ahead)
                continue
            self.recent.append(token_id)
            if not self._since and self._ahead and self._ahead[0].token_id == token_id:
                self._here = self._ahead.popleft()
                self._starts.update(self._here.new_starts)
            else:
                self._since.append(token_id)

    def along(self, drafts: Sequence[int]) -> list[Mask]:
        """The mask before the drafts, and after each up to the first that the grammar refuses."""
        if self._since or self._here.mask is self._kit.everything:
            self._here, self._since = self._look(self._here, self._since), []
        point, ahead = self._here, self._ahead
        ahead.clear()
        if point.mask.is_free_text and self._kit.unusual_ids.isdisjoint(drafts):
            return [point.mask] * (len(drafts) + 1)
        masks = [point.mask]
        for token_id in drafts:
            if not self._is_idle(point.mask, token_id):
                is_over = token_id < 0 or point.mask is self._kit.everything
                if is_over or not self.matcher.accept_token(token_id):
                    break
                ahead.append(point := self._look(point, [token_id]))
            masks.append(point.mask)
        if ahead:
            self.matcher.rollback(len(ahead))
        # Other tokens may come to stand where the drafts did.
        for point in ahead:
            for start in point.new_starts:
                del self._starts[start]
        return masks

    def _is_idle(self, mask: Mask, token_id: int) -> bool:
        return mask.is_free_text and token_id not in self._kit.unusual_ids

    def _look(self, before: _Point, token_ids: list[int]) -> _Point:
        """At the parser, which has taken these tokens since `before`."""
        last = token_ids[-1] if token_ids else -1
        if self.matcher.is_terminated():
            return _Point(last, self._kit.everything, 0, {})
        if (state := self.matcher.state()) is None:
            return _Point(last, self._filled(None), 0, {})
        if state == before.state:
            return _Point(last, before.mask, before.situation, {}, state)
        place, starts = _split(state)
        new_starts = {}
        for index, start in enumerate(starts):
            if start not in self._starts:
                label = hash((before.situation, place, index, *token_ids))
                self._starts[start] = new_starts[start] = label
        situation = hash((self.memory.serial, place, *map(self._starts.get, starts)))
        mask = self.memory.free_text.get(place) or self._kit.masks.get(situation)
        if mask is None:
            mask = self._kit.masks[situation] = self._filled(place)
        return _Point(last, mask, situation, new_starts, state)

    def _filled(self, place: str | None) -> Mask:
        words = np.empty((1, len(self._kit.everything.words)), np.int32)
        self.matcher.fill_next_token_bitmask(words)
        mask = Mask(words[0], place)
        is_wide = mask.words[len(mask.words) // 2] == -1
        if is_wide and place and place not in self.memory.free_text:
            mask.is_free_text = self._loops_over_tokens(place)
            self.memory.free_text[place] = mask if mask.is_free_text else None
        return mask

    def _loops_over_tokens(self, place: str) -> bool:
        """Where no byte can be read, the mask depends on the place alone, and on no parent."""
        if self.matcher.reads_bytes() or not self.matcher.accept_token(self._kit.ordinary_id):
            return False
        after = self.matcher.state()
        self.matcher.rollback(1)
        return after is not None and _split(after)[0] == place


def _split(state: str) -> tuple[str, list[str]]:
    """Where in the grammar a parser is, and the positions in the turn at which its rules began."""
    parts = _STARTS.split(state)
    return "".join(parts[::2]), parts[1::2]
