"""Grammar drafts for a worker that knows a step's tokens before the scheduler does.

With a step's masks goes a table: "if this request samples N tokens, and the last is T, then these
are forced next". The worker lays the row that matches over its own drafter's guesses.
"""

from collections.abc import Sequence
from typing import NamedTuple

from guiderail.deployments.engine.core.grammar_drafts import GrammarDrafter
from guiderail.deployments.engine.core.request_masks import Mask, RequestMasks

# Building a row takes a fill for each of its tokens, and the GPU waits.
_NEW_ROWS_A_STEP = 64
_REMEMBERED_A_GRAMMAR = 512

Choices = list[tuple[int, list[int]]]


class DraftRow(NamedTuple):
    sampled: int
    last_token: int
    forced: list[int]


class DraftRows:
    def __init__(self, drafter: GrammarDrafter) -> None:
        self._drafter = drafter
        self._allowance = _NEW_ROWS_A_STEP

    def start_step(self) -> None:
        self._allowance = _NEW_ROWS_A_STEP

    def of(self, request: RequestMasks, drafts: Sequence[int], masks: list[Mask]) -> list[DraftRow]:
        """For a step that keeps all its valid drafts, or none. `masks` are those along them."""
        return [
            DraftRow(kept + 1, token_id, forced)
            for kept in {0, len(masks) - 1}
            if not masks[kept].is_free_text and self._drafter.is_narrow(masks[kept].words)
            for token_id, forced in self._choices(request, drafts[:kept], masks[kept])
        ]

    def _choices(self, request: RequestMasks, kept: Sequence[int], mask: Mask) -> Choices:
        """The key need not be exact, since the model checks every draft."""
        remembered = request.memory.draft_rows
        recent = (*request.recent, *kept)[-(request.recent.maxlen or 0) :]
        key = mask.place or hash(mask.words.tobytes()), recent
        choices: Choices | None = remembered.get(key)
        if choices is None and self._allowance > 0:
            taken = sum(map(request.matcher.accept_token, kept))
            choices = self._drafter.after_each_choice(request.matcher, mask.words)
            request.matcher.rollback(taken)
            self._allowance -= max(1, len(choices))
            if len(remembered) >= _REMEMBERED_A_GRAMMAR:
                remembered.clear()
            remembered[key] = choices
        return choices or []
