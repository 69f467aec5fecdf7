"""The contract between the HTTP routes and the one pipeline behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Protocol, TypedDict

import msgspec

from guiderail import limits
from guiderail.deployments.ingress.journal import Journal
from guiderail.deployments.ingress.record import Entry
from guiderail.parsers.dialects.encoding import Source
from guiderail.parsers.dialects.generation import Generation, Step

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.NAME_CHARACTERS)]


@dataclass(frozen=True)
class PackedPrompt:
    """A prompt as msgpack, so that the ingress can pass it on without looking into it."""

    whole: bytes
    terms: bytes
    """What a parser needs. It is small once the whole is known to fit a context."""
    opening: str
    huge: bool

    @property
    def size(self) -> int:
        return len(self.whole)


@dataclass(frozen=True)
class Caller:
    """What a request's headers say."""

    request_id: str
    session: str | None = None
    pinned_arm: str | None = None
    agent_session: str | None = None
    """The name that a coding agent gives its conversation, in a header of its own."""
    tenant: str | None = None
    """As the keys file names it."""
    admin: bool = field(default=False, compare=False)
    entry: Entry = field(default_factory=Entry, compare=False)

    def may_read(self, tenant: str | None) -> bool:
        """A tenant's usage and records. None stands for the keys that have no tenant."""
        return self.admin or tenant == self.tenant


class Addressee(NamedTuple):
    """What chooses an arm, of a body that was refused."""

    model: str
    user: str | None
    cache_key: str | None
    opening: str


class Feedback(msgspec.Struct):
    """A score, and either the request or the conversation that it is for."""

    score: Annotated[float, msgspec.Meta(ge=0, le=1)]
    request_id: _Name | None = None
    session_id: _Name | None = None


class Troubles(TypedDict, total=False):
    """Only those that hold."""

    missing_prefill_pools: list[str]
    missing_deployments: list[str]
    stalled_models: list[str]
    silent_models: list[str]
    redis_is_down: bool


class Records(Protocol):
    """Each method raises RequestError, with status 503 without Redis."""

    async def explain(self, given_id: str, caller: Caller, tenant: str | None) -> dict[str, Any]:
        """A request's record, by its own id or its response's."""

    async def score(self, feedback: Feedback, caller: Caller) -> None: ...

    async def compare(self, route: str, caller: Caller) -> dict[str, Any]: ...


class Run(Source, Protocol):
    """A generation that engines have admitted. Whoever opened it must close it."""

    @property
    def left_out(self) -> tuple[str, ...]:
        """What the model was not shown, as `Prompt.left_out` words it."""

    @property
    def replica(self) -> str | None:
        """The one that admitted the first choice."""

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

    async def open(
        self, generation: Generation[PackedPrompt], caller: Caller, journal: Journal | None = None
    ) -> Run:
        """Returns once the first choice is admitted, so a refusal precedes the headers.

        With a journal, there is one choice, and it returns once that is prepared.
        """

    def release(self, entry: Entry) -> None:
        """Gives up a hold on a request. With the last, the request ends and has its record."""

    def address(self, addressee: Addressee, caller: Caller) -> None:
        """Gives the record of a request that will not be opened the arm that it would have had."""

    @property
    def records(self) -> Records: ...

    async def tokenize(self, model: str, prompt: PackedPrompt, caller: Caller) -> Tokenized: ...

    async def token_bytes(
        self, model: str, token_ids: Sequence[int], caller: Caller
    ) -> list[bytes]:
        """The spelling of each token."""

    async def context(self, name: str) -> int | None:
        """The context length of a model, route or alias; None while it has no replica."""

    async def missing_models(self) -> list[str]:
        """The models that have fewer running replicas than their `min`."""

    def troubles(self) -> Troubles:
        """What else is wrong."""

    async def status(self) -> dict[str, Any]:
        """Load, arms and the grammar cache, over the whole cluster."""

    async def usage(self) -> dict[str, Any]:
        """Of every tenant."""
