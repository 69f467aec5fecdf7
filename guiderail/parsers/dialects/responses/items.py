"""The Responses API's input items, as messages."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from guiderail.parsers.conversation import Image, Message, ToolCall
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.fields import part_text, quoted, required, unsupported
from guiderail.parsers.dialects.images import Images
from guiderail.parsers.dialects.packed_reasoning import unpack_reasoning
from guiderail.parsers.dialects.responses.toolbox import Toolbox, shown_name


class ItemPart(msgspec.Struct, omit_defaults=True):
    """Of type `input_text`, `output_text`, `input_image` or `refusal`, or a part of reasoning."""

    type: str | None = None
    text: str | msgspec.UnsetType | None = msgspec.UNSET
    refusal: str | None = None
    image_url: str | Json | None = None
    file_id: str | None = None


class InputItem(msgspec.Struct, omit_defaults=True):
    """A message, reasoning, a function or custom call or its output, tools, or a reference."""

    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[ItemPart] | Json | None = None
    tools: list[Json] | None = None

    @property
    def kind(self) -> str:
        """Clients may leave out the type of a message and of a reference."""
        return self.type or ("item_reference" if self.id and not self.role else "message")


class _AssistantTurn:
    """The items that one turn of the model was given out as."""

    def __init__(self) -> None:
        self.thoughts: list[str] = []
        self.content: list[str | Image] = []
        self.calls: list[ToolCall] = []

    def takes(self, item: InputItem) -> bool:
        if item.kind == "reasoning":
            return not (self.content or self.calls)
        if item.kind == "message":
            return item.role == "assistant" and (not self.content or bool(self.calls))
        return item.kind in ("function_call", "custom_tool_call")

    def message(self) -> Message:
        return Message("assistant", tuple(self.content), "".join(self.thoughts), tuple(self.calls))


def as_messages(items: Iterable[tuple[str, InputItem]], toolbox: Toolbox) -> list[Message]:
    """Takes each item with its place in the request. Tools that items declare join `toolbox`."""
    images = Images()
    turns: list[Message | _AssistantTurn] = []
    for param, item in items:
        last = turns[-1] if turns else None
        turn = last if isinstance(last, _AssistantTurn) and last.takes(item) else _AssistantTurn()
        if not turn.takes(item):
            turns.append(_message(item, param, images, toolbox))
            continue
        if turn is not last:
            turns.append(turn)
        if item.kind == "reasoning":
            turn.thoughts.append(_reasoning(item))
        elif item.kind == "message":
            turn.content += _content(item.content, f"{param}.content", images)
        else:
            turn.calls.append(_call(item, param))
    return [turn if isinstance(turn, Message) else turn.message() for turn in turns]


def _message(item: InputItem, param: str, images: Images, toolbox: Toolbox) -> Message:
    match item.kind:
        case "message":
            is_user = required(item.role, f"{param}.role") == "user"
            content = _content(item.content, f"{param}.content", images)
            return Message("user" if is_user else "system", content)
        case "function_call_output" | "custom_tool_call_output":
            output = json_text(item.output) if isinstance(item.output, dict) else item.output
            content = _content(output, f"{param}.output", images)
            name = shown_name(item.namespace, item.name) if item.name else None
            return Message("tool", content, tool_call_id=item.call_id, name=name)
        case "additional_tools":
            return Message("system", tools=toolbox.declare(item.tools, f"{param}.tools"))
    raise unsupported(f"{param}.type", f"an item of type {quoted(item.kind)}")


def _reasoning(item: InputItem) -> str:
    if isinstance(item.content, str):
        return item.content
    return (
        "".join(part.text or "" for part in item.content or ())
        or unpack_reasoning(item.encrypted_content)
        or "\n\n".join(part.text or "" for part in item.summary or ())
    )


def _call(item: InputItem, param: str) -> ToolCall:
    name = shown_name(item.namespace, required(item.name, f"{param}.name"))
    arguments = {"input": item.input or ""} if item.kind == "custom_tool_call" else item.arguments
    if not isinstance(arguments, str):
        arguments = json_text(arguments or {})
    return ToolCall(item.call_id or item.id or "", name, arguments)


def _content(
    content: str | list[ItemPart] | None, param: str, images: Images
) -> tuple[str | Image, ...]:
    if isinstance(content, str):
        return (content,)
    return tuple(_part(part, f"{param}[{i}]", images) for i, part in enumerate(content or ()))


def _part(part: ItemPart, param: str, images: Images) -> str | Image:
    match part.type or ("input_image" if part.image_url or part.file_id else "text"):
        case "input_text" | "output_text" | "text":
            return part_text(part.text, param)
        case "refusal":
            return part.refusal or ""
        case "input_image" if part.file_id:
            raise unsupported(f"{param}.file_id", "an uploaded file")
        case "input_image" | "image_url":
            url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
            param = f"{param}.image_url"
            return images.from_url(str(required(url, param)), param)
    raise unsupported(f"{param}.type", f"content of type {quoted(part.type)}")
