"""Carries one choice from its first token to its last, over as many attempts as it takes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from guiderail.deployments.ingress.streams.attempt import (
    AttemptFinder,
    AttemptLost,
    EngineCrashed,
    engines_lost,
)
from guiderail.deployments.ingress.streams.choice import Choice
from guiderail.deployments.messages import Admitted, Delta, EngineRequest
from guiderail.errors import RequestError
from guiderail.parsers.dialects.generation import ChoiceEvent

logger = logging.getLogger("ray.serve")

_MOST_RESUMES = 3

Emit = Callable[[Sequence[ChoiceEvent]], None]


@dataclass
class Turn:
    request: EngineRequest
    choice: Choice
    finder: AttemptFinder
    prompt_tokens: int = 0
    cached_tokens: int = 0
    lost_at: list[int] = field(default_factory=list)
    """How many tokens the turn had at each loss of a replica."""

    async def run(self, emit: Emit, on_admitted: Callable[[], None]) -> None:
        """Raises what `AttemptFinder.start` raises, and RequestError once it has been admitted."""
        request = self.request
        while not self.choice.finished:
            attempt = await self.finder.start(request)
            self.prompt_tokens = attempt.admitted.prompt_tokens
            try:
                with attempt.watched(self.finder.silence_s):
                    if not request.resumed:
                        # An engine admits requests for a moment after it has died. While the
                        # arm can still change, wait for a token or a sign of life.
                        if self.finder.has_other_arm:
                            self._take(await attempt.next_delta(), emit)
                        request = replace(request, resumed=True)
                        on_admitted()
                    while not self.choice.finished:
                        self._take(await attempt.next_delta(), emit)
            except AttemptLost as loss:
                self._note_loss(attempt.admitted, loss)
                if isinstance(loss, EngineCrashed):
                    await self.finder.suspect()
                request = replace(request, generated=tuple(self.choice.generated))

    def _take(self, delta: Delta, emit: Emit) -> None:
        if delta.finish_reason == "error":
            message = "The engine ended this request; its grammar may be too costly to follow"
            raise RequestError(message, code="engine_error", status=500)
        if delta.cached_tokens and not self.lost_at:
            self.cached_tokens = delta.cached_tokens
        emit(self.choice.feed(delta))

    def _note_loss(self, admitted: Admitted, loss: AttemptLost) -> None:
        """A request that kills engines does so at the same place again, and is stopped there."""
        tokens = self.choice.completion_tokens
        logger.warning(
            "Request %s lost replica %s of %s after %d tokens: %s",
            *(self.request.request_id, admitted.replica, self.finder.model, tokens, loss),
        )
        if self.lost_at[-1:] == [tokens] or len(self.lost_at) == _MOST_RESUMES:
            raise engines_lost(len(self.lost_at) + 1)
        self.lost_at.append(tokens)
        self.finder.failed.add(admitted.replica)
