"""What every dialect decodes a request into, and the events that it encodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from typing_extensions import TypeVar

from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.events import Event
from guiderail.parsers.sampling import Sampling
from guiderail.parsers.schema.validation import Misfit

P = TypeVar("P", covariant=True, default=Conversation | PlainPrompt)


@dataclass(frozen=True)
class Generation(Generic[P]):
    """A decoded request. Choice `i` continues prompt `i // n`."""

    model: str
    prompts: tuple[P, ...]
    sampling: Sampling
    n: int = 1
    stop: tuple[str, ...] = ()
    thinking_budget: int | None = None
    user: str | None = None
    prompt_param: str = "messages"
    """The dialect's name for the prompt, for errors about it."""
    cache_key: str | None = None
    """The request's `prompt_cache_key`, which may name its conversation."""
    with_tokens: bool = False
    """Whether each choice also gets `PromptTokens` and `TokenIds` events."""
    is_flex: bool = False
    """Its `service_tier` asks only for capacity that is spare."""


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
