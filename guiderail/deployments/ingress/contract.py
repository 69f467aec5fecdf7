"""The contract between the HTTP routes and the one pipeline behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from guiderail.deployments.ingress.record import Entry
from guiderail.deployments.ingress.troubles import Troubles
from guiderail.parsers.dialects.encoding import Source
from guiderail.parsers.dialects.generation import Generation, Step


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

    async def open(self, generation: Generation[PackedPrompt], caller: Caller) -> Run:
        """Returns once the first choice is admitted, so a refusal precedes the headers."""

    def release(self, entry: Entry) -> None:
        """Gives up a hold on a request. With the last, the request ends and has its record."""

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
