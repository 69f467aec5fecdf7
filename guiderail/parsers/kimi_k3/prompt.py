"""K3's prompt. The checkpoint has no template, only code, and we run none of that."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.conversation import AnswerFormat, Conversation, Message, Tool, ToolCall
from guiderail.parsers.family import Prompt
from guiderail.parsers.history import (
    UNNAMED_TOOL,
    image_refusal,
    nearest_effort,
    with_results_in_call_order,
)
from guiderail.parsers.kimi_k3.xtml import XtmlWriter
from guiderail.parsers.model_json import DECODER, json_type, parse_json

# The model was trained on these sentences, to the letter.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_LATER_TOOLS = (
    "## New Tools Available\n"
    "The system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICE = {
    "required": "The system is invoked with `tool_choice=required`.\n"
    "You MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\n"
    "You MUST NOT call any tools in the next message.",
}
_RESPONSE_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any "
    "additional formatting."
)
_RESPONSE_SCHEMA = "\nThe JSON data must match the following schema:\n"

# The sentence above also lists `medium`, which the vendor's encoder refuses.
_EFFORT_LEVELS = ("low", "high", "max")
_PUNCTUATION = re.compile(r"\s*[{:,]?\s*")


def encode_prompt(
    vocabulary: Vocabulary,
    conversation: Conversation,
    thinking: bool,
    image_placeholder: str | None,
) -> Prompt:
    """`image_placeholder` is None for a checkpoint that takes no images."""
    writer = _MessageWriter(vocabulary, thinking, image_placeholder)
    if tools := [tool for tool in conversation.tools if not tool.deferred]:
        writer.declare(_TOOLS, tools)
    if thinking:
        effort = nearest_effort(conversation.effort or "max", _EFFORT_LEVELS)
        writer.directive("thinking-effort", _EFFORT.format(effort))
    for message in with_results_in_call_order(conversation.history):
        writer.message(message)
    if conversation.named_tool is None and conversation.tool_choice in _TOOL_CHOICE:
        writer.directive("tool-choice", _TOOL_CHOICE[conversation.tool_choice])
    if conversation.answer and conversation.answer.response_format:
        writer.directive("response-format", _response_format(conversation.answer))
    begun = conversation.messages[-1] if conversation.prefill else Message("assistant")
    writer.begin(begun, in_answer=conversation.prefill == "answer")
    return writer.prompt(conversation.left_out)


class _MessageWriter(XtmlWriter):
    def __init__(
        self, vocabulary: Vocabulary, thinking: bool, image_placeholder: str | None
    ) -> None:
        super().__init__(vocabulary)
        self._thinking = thinking
        self._image_placeholder = image_placeholder
        self._last_calls: Sequence[ToolCall] = ()
        self._results = 0

    def directive(self, kind: str, text: str) -> None:
        self.open("message", role="system", type=kind)
        self.text(text)
        self.end_message()

    def declare(self, heading: str, tools: Sequence[Tool]) -> None:
        declarations = f"[{','.join(tool.declaration for tool in tools)}]"
        shown = json.loads(declarations, object_pairs_hook=_sorted)
        self.directive("tool-declare", heading + _json_block(shown))

    def message(self, message: Message) -> None:
        if message.tools:
            self.declare(_LATER_TOOLS, message.tools)
            if not any(message.content):
                return
        if message.role == "assistant":
            self.begin(message, in_answer=True)
            self._end_turn(message.tool_calls)
        else:
            self._open_message(message)
            self._content(message)
        self.end_message()

    def begin(self, turn: Message, *, in_answer: bool) -> None:
        """A turn as far as the end of its answer, or else of its reasoning."""
        self._open_message(turn)
        if self._thinking:
            self.open("think")
            self.text(turn.reasoning or "")
            if not in_answer:
                return
            self.close("think")
        self.open("response")
        self._content(turn)

    def _open_message(self, message: Message) -> None:
        if message.role == "tool":
            called = self._last_calls[self._results : self._results + 1]
            self._results += 1
            name = message.name or (called[0].name if called else UNNAMED_TOOL)
            self.open("message", role="tool", tool=name, index=str(self._results))
        elif message.name:
            self.open("message", role=message.role, name=message.name)
        else:
            self.open("message", role=message.role)

    def _content(self, message: Message) -> None:
        for part in message.content:
            if isinstance(part, str):
                self.text(part)
            elif self._image_placeholder is None:
                raise image_refusal(part)
            else:
                self.image(part.data, self._image_placeholder)

    def _end_turn(self, calls: Sequence[ToolCall]) -> None:
        self._last_calls, self._results = calls, 0
        self.close("response")
        if calls:
            self.open("tools")
            for index, call in enumerate(calls, start=1):
                self.open("call", tool=call.name, index=str(index))
                self._arguments(call.arguments)
                self.close("call")
            self.close("tools")

    def _arguments(self, arguments: str) -> None:
        if isinstance(parse_json(arguments), dict):
            for key, kind, text in _members(arguments):
                self.element("argument", text, key=key, type=kind)
        elif arguments.strip():
            self.element("json", arguments, type="object")


def _members(arguments: str) -> Iterator[tuple[str, str, str]]:
    """Key, type and text. Values keep the model's own bytes, and so its prefix cache."""

    def past_punctuation(position: int) -> int:
        found = _PUNCTUATION.match(arguments, position)
        return found.end() if found else position

    position = past_punctuation(0)
    while arguments[position] != "}":
        key, position = DECODER.raw_decode(arguments, position)
        start = past_punctuation(position)
        value, end = DECODER.raw_decode(arguments, start)
        yield key, json_type(value), value if isinstance(value, str) else arguments[start:end]
        position = past_punctuation(end)


def _json_block(value: Any) -> str:
    compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return f"```json\n{compact}\n```"


def _sorted(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The vendor's encoder sorts the keys at every depth."""
    return dict(sorted(dict(members).items()))


def _in_order_of_answer(value: Any, *, names: bool = False) -> Any:
    """Sorted, but for `properties`, whose order the grammar holds an answer to.

    A model that followed the sorted order would pass a key that it could then no longer write.
    It cannot where the object is closed and `required` gives every key in order.
    """
    if isinstance(value, list):
        return [_in_order_of_answer(item) for item in value]
    if not isinstance(value, dict):
        return value
    listed = value.get("properties")
    is_free = isinstance(listed, dict) and not (
        value.get("additionalProperties") is False and value.get("required") == list(listed)
    )
    members = {
        key: _in_order_of_answer(item, names=key == "properties" and is_free and not names)
        for key, item in value.items()
    }
    return members if names else _sorted(members.items())


def _response_format(answer: AnswerFormat) -> str:
    text = _RESPONSE_FORMAT.format(answer.response_format)
    if answer.response_format == "json_schema":
        text += _RESPONSE_SCHEMA + _json_block(_in_order_of_answer(json.loads(answer.spec)))
    return text
