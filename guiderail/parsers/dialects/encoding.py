"""What the encoders share: their contract, the fold of a choice's events, and common shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypedDict

import msgspec

from guiderail.errors import RequestError
from guiderail.parsers.dialects.client_json import Json, parse_body
from guiderail.parsers.dialects.generation import (
    ChoiceEvent,
    Finish,
    Generation,
    Logprob,
    Logprobs,
    P,
    PromptTokens,
    Step,
    TokenIds,
    Usage,
)
from guiderail.parsers.events import CallArguments, CallEnd, CallStart, Reasoning, Text

to_json = msgspec.json.Encoder().encode


class Source(Protocol):
    """The part of a Run that a response describes."""

    @property
    def model(self) -> str: ...

    @property
    def usage(self) -> Usage: ...


class Encoder(ABC):
    """Words one run, either as a stream of server-sent events or whole."""

    keep_alive = b": keep-alive\n\n"
    response_id: str | None = None

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def frames(self, steps: Sequence[Step]) -> bytes:
        """Called for every token, so it stays cheap."""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes:
        """Ends a stream in place of `closing`."""

    @abstractmethod
    def absorb(self, steps: Sequence[Step]) -> None:
        """Takes the place of `frames` when the response goes out whole."""

    @abstractmethod
    def whole(self) -> Any: ...

    async def commit(self) -> None:  # noqa: B027
        """Awaited after the last step, before the client learns that the response is complete."""


@dataclass(frozen=True)
class Decoded(Generic[P]):
    generation: Generation[P]
    stream: bool
    encoder: Callable[[Source], Encoder]
    streamed_refusal: Callable[[RequestError], bytes | None] | None = None
    """The events for a refusal that this dialect's clients only understand inside a stream."""


@dataclass
class FoldedCall:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)
    complete: bool = False


@dataclass
class FoldedChoice:
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: dict[int, FoldedCall] = field(default_factory=dict)
    logprobs: list[Logprob] = field(default_factory=list)
    finish: Finish | None = None
    prompt: PromptTokens | None = None
    token_ids: list[int] = field(default_factory=list)

    def add(self, events: Iterable[ChoiceEvent]) -> None:
        for event in events:
            match event:
                case Text(text):
                    self.text.append(text)
                case Reasoning(text):
                    self.reasoning.append(text)
                case CallArguments(index, text):
                    self.calls[index].arguments.append(text)
                case CallStart(index, call_id, name):
                    self.calls[index] = FoldedCall(call_id, name)
                case Logprobs(tokens):
                    self.logprobs += tokens
                case TokenIds(token_ids):
                    self.token_ids += token_ids
                case PromptTokens():
                    self.prompt = event
                case Finish():
                    self.finish = event
                case CallEnd(index):
                    self.calls[index].complete = True


class SchemaMisfit(TypedDict):
    call_index: int | None
    path: str
    message: str


class FinishDetails(TypedDict, total=False):
    """Our fields beside a dialect's own finish reason. Each is absent unless it has a value."""

    stop_sequence: str | None
    engine_finish_reason: str
    schema_misfits: list[SchemaMisfit]


def finish_details(finish: Finish) -> FinishDetails:
    details: FinishDetails = {}
    if finish.stop_sequence is not None:
        details["stop_sequence"] = finish.stop_sequence
    if finish.engine_reason is not None:
        details["engine_finish_reason"] = finish.engine_reason
    if finish.misfits:
        details["schema_misfits"] = [
            {"call_index": misfit.call_index, "path": misfit.path, "message": misfit.message}
            for misfit in finish.misfits
        ]
    return details


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprobs(tokens: Iterable[Logprob]) -> list[TokenLogprob]:
    return [
        {
            **_logprob(token.token, token.logprob),
            "top_logprobs": [_logprob(*alternative) for alternative in token.top],
        }
        for token in tokens
    ]


def _logprob(token: bytes, logprob: float) -> TopLogprob:
    return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}


def parse_arguments(text: str) -> Json:
    """Without a grammar a model may write something else, which is passed on, not lost."""
    try:
        return parse_body(text.encode())
    except RequestError:
        return {"INVALID_JSON": text}


def data_frame(document: Any) -> bytes:
    return b"data: %b\n\n" % to_json(document)


def event_frame(event: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))
