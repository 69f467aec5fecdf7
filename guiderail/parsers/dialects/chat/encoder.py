"""A run's events, as chat completion chunks or one chat completion."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from guiderail.parsers.dialects.chunks import (
    ChunkEncoder,
    CompletionHead,
    CompletionUsage,
    StreamOptions,
)
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import (
    FinishDetails,
    FoldedChoice,
    Source,
    TokenLogprob,
    finish_details,
    to_json,
    token_logprobs,
)
from guiderail.parsers.dialects.generation import ChoiceEvent, Finish, Logprob, Logprobs, Step
from guiderail.parsers.events import CallArguments, CallStart, Reasoning, Text

_Piece = Text | Reasoning | CallArguments
_PIECES = (Text, Reasoning, CallArguments)
_HOLE = "\0"


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ChatToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatToolCall]]
    function_call: NotRequired[FunctionCall]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: list[TokenLogprob]


class ChatChoice(FinishDetails):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]


class ChatCompletion(CompletionHead):
    choices: list[ChatChoice]
    usage: CompletionUsage


class ChatEncoder(ChunkEncoder):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        source: Source,
        *,
        options: StreamOptions | None = None,
        choices: int = 1,
        logprobs: bool = False,
        reasoning: bool = True,
        function_call: bool = False,
    ) -> None:
        """With `function_call`, a call goes out in the form that came before `tool_calls`."""
        super().__init__(source, options)
        self._choices = choices
        self._logprobs = logprobs
        self._reasoning = reasoning
        self._function_call = function_call
        self._moulded = reasoning and not self._usage_throughout
        self._moulds: dict[tuple[int, type, int], tuple[bytes, bytes]] = {}

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return b"".join(self._chunk(_choice(index, delta)) for index in range(self._choices))

    def step_frames(self, step: Step) -> bytes:
        """Nearly every step is one piece of text, which is set into a frame encoded once."""
        index, events = step
        if not (self._moulded and len(events) == 1 and isinstance(events[0], _PIECES)):
            return self.plain_frames(index, events)
        piece = events[0]
        key = (index, type(piece), piece.index if isinstance(piece, CallArguments) else 0)
        if key not in self._moulds:
            self._moulds[key] = self._mould(index, piece)
        before, after = self._moulds[key]
        return before + to_json(piece.text) + after

    def plain_frames(self, index: int, events: Sequence[ChoiceEvent]) -> bytes:
        choices = []
        logprobs: list[Logprob] = []
        for event in events:
            if isinstance(event, Logprobs):
                logprobs += event.tokens
            elif isinstance(event, Finish):
                ending = {"finish_reason": self._reason(event), **finish_details(event)}
                choices.append(_choice(index, {}) | ending)
            elif delta := self._delta(event):
                choices.append(_choice(index, delta))
        if logprobs:
            choices = choices or [_choice(index, {})]
            choices[0]["logprobs"] = _chat_logprobs(logprobs)
        return b"".join(map(self._chunk, choices))

    def whole(self) -> ChatCompletion:
        choices = [self._whole_choice(index, self._folded[index]) for index in range(self._choices)]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            "usage": self._usage(),
        }

    def _mould(self, index: int, piece: _Piece) -> tuple[bytes, bytes]:
        hollow = (
            CallArguments(piece.index, _HOLE)
            if isinstance(piece, CallArguments)
            else type(piece)(_HOLE)
        )
        before, _, after = self.plain_frames(index, [hollow]).rpartition(to_json(_HOLE))
        return before, after

    def _delta(self, event: ChoiceEvent) -> Json | None:
        match event:
            case Text(text):
                return {"content": text}
            case Reasoning(text) if self._reasoning:
                return {"reasoning_content": text}
            case CallStart(index, call_id, name):
                function = {"name": name, "arguments": ""}
                return self._call_delta(function, index=index, id=call_id, type="function")
            case CallArguments(index, text):
                return self._call_delta({"arguments": text}, index=index)
        return None

    def _call_delta(self, function: Json, **call: int | str) -> Json:
        if self._function_call:
            return {"function_call": function}
        return {"tool_calls": [{**call, "function": function}]}

    def _reason(self, finish: Finish) -> Literal["stop", "length", "tool_calls", "function_call"]:
        if self._function_call and finish.reason == "tool_calls":
            return "function_call"
        return finish.reason

    def _whole_choice(self, index: int, folded: FoldedChoice) -> ChatChoice:
        assert folded.finish is not None
        calls: list[ChatToolCall] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": "".join(call.arguments)},
            }
            for call in folded.calls.values()
        ]
        content = "".join(folded.text) or None
        message: AssistantMessage = {"role": "assistant", "content": content, "refusal": None}
        if folded.reasoning and self._reasoning:
            message["reasoning_content"] = "".join(folded.reasoning)
        if calls and self._function_call:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return {
            "index": index,
            "message": message,
            "logprobs": _chat_logprobs(folded.logprobs) if self._logprobs else None,
            "finish_reason": self._reason(folded.finish),
            **finish_details(folded.finish),
        }


def _choice(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "finish_reason": None}


def _chat_logprobs(tokens: Sequence[Logprob]) -> ChatLogprobs:
    return {"content": token_logprobs(tokens), "refusal": []}
