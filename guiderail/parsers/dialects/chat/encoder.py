"""A run's events, as chat completion chunks or one chat completion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NotRequired, TypedDict

from guiderail.parsers.dialects.chunks import ChunkEncoder, CompletionHead, CompletionUsage
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.custom_input import CustomInput, custom_input
from guiderail.parsers.dialects.encoding import (
    FinishDetails,
    FoldedCall,
    FoldedChoice,
    TokenLogprob,
    finish_details,
    to_json,
    token_logprobs,
)
from guiderail.parsers.dialects.generation import (
    ChoiceEvent,
    Finish,
    Logprob,
    Logprobs,
    PromptTokens,
    Step,
    TokenIds,
)
from guiderail.parsers.events import CallArguments, CallEnd, CallStart, Reasoning, Text

_Piece = Text | Reasoning | CallArguments
_PIECES = (Text, Reasoning, CallArguments)
_HOLE = "\0"
_OPENING = {"role": "assistant", "content": ""}


class FunctionCall(TypedDict):
    name: str
    arguments: str


class CustomCall(TypedDict):
    name: str
    input: str


class ChatToolCall(TypedDict):
    id: str
    type: Literal["function", "custom"]
    function: NotRequired[FunctionCall]
    custom: NotRequired[CustomCall]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]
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
    token_ids: NotRequired[list[int]]


class ChatCompletion(CompletionHead):
    choices: list[ChatChoice]
    usage: CompletionUsage
    prompt_token_ids: NotRequired[list[int]]


@dataclass(kw_only=True)
class ChatEncoder(ChunkEncoder):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    choices: int = 1
    logprobs: bool = False
    reasoning: bool = True
    function_call: bool = False
    """A call goes out in the form that came before `tool_calls`."""
    custom_tools: frozenset[str] = frozenset()
    with_tokens: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._custom_inputs: dict[tuple[int, int], CustomInput] = {}
        self._moulded = self.reasoning and not self._usage_throughout
        self._moulds: dict[tuple[int, type, int], list[bytes]] = {}

    def opening(self) -> bytes:
        """With token ids, a choice opens once those of its prompt have come."""
        indices = () if self.with_tokens else range(self.choices)
        return b"".join(self._chunk(_choice(index, _OPENING)) for index in indices)

    def step_frames(self, step: Step) -> bytes:
        """Nearly every step is one piece of text, which is set into a frame encoded once."""
        index, events = step
        if not (self._moulded and len(events) == 1 and isinstance(events[0], _PIECES)):
            return self.plain_frames(index, events)
        piece = events[0]
        key = (index, type(piece), piece.index if isinstance(piece, CallArguments) else 0)
        if key not in self._moulds:
            if isinstance(piece, CallArguments) and (index, piece.index) in self._custom_inputs:
                return self.plain_frames(index, events)
            self._moulds[key] = self._mould(index, piece)
        return to_json(piece.text).join(self._moulds[key])

    def plain_frames(self, index: int, events: Sequence[ChoiceEvent]) -> bytes:
        opening, choices = b"", []
        logprobs: list[Logprob] = []
        token_ids: list[int] = []
        for event in events:
            if isinstance(event, Logprobs):
                logprobs += event.tokens
            elif isinstance(event, TokenIds):
                token_ids += event.token_ids
            elif isinstance(event, PromptTokens):
                opening = self._chunk(
                    _choice(index, _OPENING), prompt_token_ids=list(event.token_ids)
                )
            elif isinstance(event, Finish):
                ending = {"finish_reason": self._reason(event), **finish_details(event)}
                choices.append(_choice(index, {}) | ending)
            elif delta := self._delta(index, event):
                choices.append(_choice(index, delta))
        if logprobs:
            choices = choices or [_choice(index, {})]
            choices[0]["logprobs"] = _chat_logprobs(logprobs)
        if token_ids:
            choices = choices or [_choice(index, {})]
            choices[0]["token_ids"] = token_ids
        return opening + b"".join(map(self._chunk, choices))

    def whole(self) -> ChatCompletion:
        choices = [self._whole_choice(index, self._folded[index]) for index in range(self.choices)]
        whole: ChatCompletion = {**self._head, "choices": choices, "usage": self._usage()}  # type: ignore[typeddict-item]
        whole["object"] = "chat.completion"
        if prompt := self._folded[0].prompt:
            whole["prompt_token_ids"] = list(prompt.token_ids)
        return whole

    def _mould(self, index: int, piece: _Piece) -> list[bytes]:
        hollow = replace(piece, text=_HOLE)
        holes = 2 if isinstance(piece, Reasoning) else 1
        return self.plain_frames(index, [hollow]).rsplit(to_json(_HOLE), holes)

    def _delta(self, choice: int, event: ChoiceEvent) -> Json | None:
        match event:
            case Text(text):
                return {"content": text}
            case Reasoning(text) if self.reasoning:
                return {"reasoning_content": text, "reasoning": text}
            case CallStart(index, call_id, name) if name in self.custom_tools:
                self._custom_inputs[choice, index] = CustomInput()
                call = {"id": call_id, "type": "custom", "custom": {"name": name, "input": ""}}
                return {"tool_calls": [{"index": index, **call}]}
            case CallArguments(index) | CallEnd(index) if (choice, index) in self._custom_inputs:
                reader = self._custom_inputs[choice, index]
                if isinstance(event, CallArguments):
                    text = reader.feed(event.text)
                else:
                    text = reader.finish(complete=True)
                return (
                    {"tool_calls": [{"index": index, "custom": {"input": text}}]} if text else None
                )
            case CallStart(index, call_id, name):
                function = {"name": name, "arguments": ""}
                return self._call_delta(function, index=index, id=call_id, type="function")
            case CallArguments(index, text):
                return self._call_delta({"arguments": text}, index=index)
        return None

    def _call_delta(self, function: Json, **call: int | str) -> Json:
        if self.function_call:
            return {"function_call": function}
        return {"tool_calls": [{**call, "function": function}]}

    def _reason(self, finish: Finish) -> Literal["stop", "length", "tool_calls", "function_call"]:
        if self.function_call and finish.reason == "tool_calls":
            return "function_call"
        return finish.reason

    def _whole_call(self, call: FoldedCall) -> ChatToolCall:
        arguments = "".join(call.arguments)
        if call.name in self.custom_tools:
            text = custom_input(arguments, complete=call.complete)
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}
        function = FunctionCall(name=call.name, arguments=arguments)
        return {"id": call.id, "type": "function", "function": function}

    def _whole_choice(self, index: int, folded: FoldedChoice) -> ChatChoice:
        assert folded.finish is not None
        calls = list(map(self._whole_call, folded.calls.values()))
        content = "".join(folded.text) or None
        message: AssistantMessage = {"role": "assistant", "content": content, "refusal": None}
        if folded.reasoning and self.reasoning:
            message["reasoning_content"] = message["reasoning"] = "".join(folded.reasoning)
        if calls and self.function_call and calls[0]["type"] == "function":
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        choice: ChatChoice = {
            "index": index,
            "message": message,
            "logprobs": _chat_logprobs(folded.logprobs) if self.logprobs else None,
            "finish_reason": self._reason(folded.finish),
            **finish_details(folded.finish),  # type: ignore[typeddict-item]
        }
        return choice | {"token_ids": folded.token_ids} if self.with_tokens else choice


def _choice(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "finish_reason": None}


def _chat_logprobs(tokens: Sequence[Logprob]) -> ChatLogprobs:
    return {"content": token_logprobs(tokens), "refusal": []}
