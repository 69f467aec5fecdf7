"""Ends a turn's reasoning at its budget.

The engine does it, not the ingress, because a replica that is draining takes no new request.
"""

from msgspec.structs import replace

from guiderail.deployments.messages import Delta, ThinkingBudget
from guiderail.parsers.family import Family


class BudgetKeeper:
    """Counts with the parser that the ingress reads the turn with, so the two agree."""

    def __init__(self, family: Family, budget: ThinkingBudget, generated: tuple[int, ...]) -> None:
        self._parser = family.parser(budget.terms)
        self._tokens = budget.tokens
        self._parser.feed(generated)
        self.generated = list(generated)
        """Complete for as long as the turn reasons."""

    @property
    def spent(self) -> bool:
        parser = self._parser
        if not parser.in_reasoning or parser.reasoning_tokens < self._tokens:
            return False
        # Inside another marker there is no close to write, and the model ends it by itself.
        return bool(parser.reasoning_close())

    def within_budget(self, delta: Delta) -> Delta:
        """The delta without what the model wrote after the budget was spent."""
        for kept, token_id in enumerate(delta.token_ids):
            if not self._parser.in_reasoning:
                break
            if self.spent:
                logprobs = delta.logprobs and delta.logprobs[:kept]
                token_ids = delta.token_ids[:kept]
                return replace(delta, token_ids=token_ids, finish_reason=None, logprobs=logprobs)
            self._parser.feed((token_id,))
            self.generated.append(token_id)
        return delta

    def close_reasoning(self, max_tokens: int) -> Delta:
        """Writes the think close for the model, as far as the turn's limit lets it."""
        close = self._parser.reasoning_close()[: max_tokens - len(self.generated)]
        self._parser.feed(close)
        self.generated += close
        return Delta(close)
