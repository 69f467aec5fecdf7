"""Carries one choice from its first token to its last, over as many legs as it takes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from guiderail.deployments.ingress.choice import Choice
from guiderail.deployments.ingress.generation import ChoiceEvent
from guiderail.deployments.ingress.leg import Leg, LegFinder, LegLost
from guiderail.deployments.messages import Admitted, Delta, EngineRequest
from guiderail.errors import RequestError

logger = logging.getLogger("ray.serve")

_MOST_RESUMES = 3

Emit = Callable[[Sequence[ChoiceEvent]], None]


@dataclass
class Turn:
    request: EngineRequest
    choice: Choice
    finder: LegFinder
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    lost_at: list[int] = field(default_factory=list)
    """How many tokens the turn had at each loss of a replica."""

    async def run(self, emit: Emit, on_admitted: Callable[[], None]) -> None:
        """Raises what `LegFinder.start` raises, and RequestError once it has been admitted."""
        leg = await self.finder.start(self.request)
        self.prompt_tokens = leg.admitted.prompt_tokens
        max_tokens = leg.admitted.max_tokens
        on_admitted()
        while True:
            try:
                await self._follow(leg, emit)
            except LegLost as loss:
                self._note_loss(leg.admitted, loss)
            if self.choice.out_of_thinking_budget and not self.choice.finished:
                emit(self.choice.close_reasoning(max_tokens - self.choice.completion_tokens))
            if self.choice.completion_tokens >= max_tokens and not self.choice.finished:
                emit(self.choice.feed(Delta([], "length")))
            if self.choice.finished:
                return
            generated = tuple(self.choice.generated)
            resumed = msgspec.structs.replace(self.request, generated=generated, resumed=True)
            leg = await self.finder.start(resumed)

    async def _follow(self, leg: Leg, emit: Emit) -> None:
        choice = self.choice
        with leg.watched(self.finder.silence_s):
            while not (choice.finished or choice.out_of_thinking_budget):
                delta = await leg.next_delta()
                if delta.finish_reason == "error":
                    emit(choice.feed(Delta(delta.token_ids, logprobs=delta.logprobs)))
                    raise RequestError("The engine failed", code="engine_error", status=500)
                if self.cached_tokens is None and delta.token_ids:
                    self.cached_tokens = min(delta.cached_tokens, self.prompt_tokens)
                emit(choice.feed(delta))

    def _note_loss(self, admitted: Admitted, loss: LegLost) -> None:
        """A request that kills engines does so at the same place again, and is stopped there."""
        tokens = self.choice.completion_tokens
        logger.warning(
            "Request %s lost replica %s of %s after %d tokens: %s",
            *(self.request.request_id, admitted.replica, self.finder.model, tokens, loss),
        )
        if self.lost_at[-1:] == [tokens] or len(self.lost_at) == _MOST_RESUMES:
            message = f"{len(self.lost_at) + 1} engines failed while they served this request"
            raise RequestError(message, code="engines_lost", status=500)
        self.lost_at.append(tokens)
        self.finder.failed.add(admitted.replica)
