"""The contract between the dialects and the one pipeline behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.events import Event
from guiderail.parsers.sampling import Sampling
from guiderail.parsers.schema.validation import Misfit


class OpaquePrompt(Protocol):
    """A prompt that is too large to be looked into on an event loop."""

    @property
    def opening(self) -> str: ...


AnyPrompt = Conversation | PlainPrompt | OpaquePrompt


@dataclass(frozen=True)
class Generation:
    """A decoded request. Choice `i` continues prompt `i // n`."""

    model: str
    prompts: tuple[Conversation | PlainPrompt, ...]
    sampling: Sampling
    n: int = 1
    stop: tuple[str, ...] = ()
    thinking_budget: int | None = None
    user: str | None = None
    prompt_param: str = "messages"
    """The dialect's name for the prompt, for errors about it."""
    sealed: tuple[OpaquePrompt, ...] = ()
    """Takes the place of `prompts` in a huge request."""
    cache_key: str | None = None
    """The request's `prompt_cache_key`, which may name its conversation."""
    with_tokens: bool = False
    """Whether each choice also gets `PromptTokens` and `TokenIds` events."""

    @property
    def all_prompts(self) -> tuple[AnyPrompt, ...]:
        return self.prompts or self.sealed


@dataclass(frozen=True)
class Caller:
    """What a request's headers say."""

    request_id: str
    session: str | None = None
    pinned_arm: str | None = None


@dataclass(frozen=True, slots=True)
class Logprob:
    token: bytes
    logprob: float
    top: tuple[tuple[bytes, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Logprobs:
    """Of every token that the model sampled since the last such event."""

    tokens: Sequence[Logprob]


@dataclass(frozen=True, slots=True)
class PromptTokens:
    """A choice's first event."""

    token_ids: Sequence[int]
    spellings: Sequence[bytes]
    logprobs: Sequence[Logprob] = ()
    """Of each token after the first, where `Sampling.prompt_logprobs` asks for them."""


@dataclass(frozen=True, slots=True)
class TokenIds:
    """Of every token that the model sampled since the last such event."""

    token_ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class Finish:
    """The last event of a choice."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_sequence: str | None = None
    engine_reason: str | None = None
    """The engine's own word, where it has no standard equivalent."""
    misfits: tuple[Misfit, ...] = ()
    context_full: bool = False
    """With `length`: the context ended the turn, before the request's own limit."""


ChoiceEvent = Event | Logprobs | PromptTokens | TokenIds | Finish
Step = tuple[int, Sequence[ChoiceEvent]]
"""A choice's index, and its next events."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Run(Protocol):
    """A generation that engines have admitted. Whoever opened it must close it."""

    @property
    def model(self) -> str:
        """The model that serves it, which for a route is the arm."""

    @property
    def usage(self) -> Usage:
        """So far. `prompt_tokens` is final from the start."""

    async def read(self, timeout: float | None = None) -> list[Step] | None:
        """All that has arrived; nothing after `timeout` seconds of silence; None at the end.

        Raises RequestError when the run has failed for good.
        """

    def close(self) -> None:
        """Frees the run's places in the engines. May be called twice."""


@dataclass(frozen=True)
class Tokenized:
    token_ids: Sequence[int]
    max_model_len: int | None
    """None while the model has no replica to say it."""


class Pipeline(Protocol):
    """Each method raises RequestError, with status 404 for a model that is not served."""

    def model_names(self) -> list[str]:
        """Models and routes."""

    async def open(self, generation: Generation, caller: Caller) -> Run:
        """Returns once engines have admitted every choice, so a refusal precedes the headers."""

    async def tokenize(self, model: str, prompt: AnyPrompt, caller: Caller) -> Tokenized: ...

    async def token_bytes(
        self, model: str, token_ids: Sequence[int], caller: Caller
    ) -> list[bytes]:
        """The spelling of each token."""

    async def missing_models(self) -> list[str]:
        """The models that have fewer running replicas than their `min`."""

    async def status(self) -> dict[str, Any]:
        """Load, arms and the grammar cache, over the whole cluster."""
