"""An Anthropic Messages request, as a Generation."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from guiderail.parsers.conversation import Image, Message, Tool, ToolCall
from guiderail.parsers.dialects.anthropic.encoder import MessagesEncoder
from guiderail.parsers.dialects.assembly import UNSUPPORTED as UNSUPPORTED_IN_TURN
from guiderail.parsers.dialects.assembly import count_messages, one_choice_only, turn
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.encoding import Decoded
from guiderail.parsers.dialects.fields import (
    Neutral,
    invalid,
    part_text,
    quoted,
    read,
    read_body,
    required,
    unsupported,
)
from guiderail.parsers.dialects.images import Images
from guiderail.parsers.dialects.packed_reasoning import unpack_reasoning
from guiderail.parsers.dialects.thinking import ThinkingObject, TurnOptions
from guiderail.parsers.dialects.tools import Offer, choice_mode, counted, function_tool

UNSUPPORTED: Neutral = {
    **UNSUPPORTED_IN_TURN,
    "mcp_servers": ([],),
    "container": (),
    "logprobs": (False,),
    "top_logprobs": (0,),
}

# Claude Code opens its system prompt with this line. It changes with every request, so with it
# no prefix would ever be cached.
_BILLING_LINE = "x-anthropic-billing-header:"

AnthropicTool = Annotated[
    Json,
    msgspec.Meta(
        description="`{name, description, input_schema, strict}`",
        examples=[{"name": "clock", "input_schema": {"type": "object"}}],
    ),
]


class ContentBlock(msgspec.Struct):
    """Of type `text`, `image`, `document`, `thinking`, `tool_use` or `tool_result`."""

    type: str | None = None
    text: str | msgspec.UnsetType | None = msgspec.UNSET
    source: Any = None
    title: str | None = None
    context: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    tool_name: str | None = None


class AnthropicMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[ContentBlock] | None = None


class AnthropicToolChoice(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class AnthropicMetadata(msgspec.Struct):
    user_id: str | None = None


class MessagesRequest(TurnOptions, kw_only=True):
    messages: list[AnthropicMessage]
    system: str | list[ContentBlock] | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: str | AnthropicToolChoice | None = None
    output_format: Json | None = None
    metadata: AnthropicMetadata | None = None


class _Source(msgspec.Struct):
    type: str
    data: str | None = None
    url: str | None = None


def decode_messages(body: Json) -> Decoded:
    count_messages(body, "messages")
    request = read_body(body, MessagesRequest, UNSUPPORTED)
    one_choice_only(request)
    configured_format = request.output_config.format if request.output_config else None
    generation = turn(
        request,
        _conversation(request),
        _offer(request),
        own_formats={
            "output_config.format": configured_format,
            "output_format": request.output_format,
        },
        user=request.metadata.user_id if request.metadata else None,
    )
    hidden = isinstance(request.thinking, ThinkingObject) and request.thinking.display == "omitted"
    return Decoded(generation, bool(request.stream), partial(MessagesEncoder, hide_thinking=hidden))


def decode_message_to_answer(body: Json) -> Decoded:
    """Unlike a count of tokens, this cannot end on an assistant message."""
    decoded = decode_messages(body)
    if body["messages"][-1]["role"] == "assistant" and body["messages"][-1].get("content"):
        param = f"messages[{len(body['messages']) - 1}]"
        raise unsupported(param, "continuing an assistant message (prefill)")
    return decoded


def _conversation(request: MessagesRequest) -> list[Message]:
    if not request.messages:
        raise invalid("messages", "must hold at least one message")
    images = Images()
    system = tuple(
        part
        for path, block in _blocks(request.system, "system")
        if not _is_billing_line(part := _part(block, path, images))
    )
    messages = [Message("system", system)] if any(system) else []
    for index, sent in enumerate(request.messages):
        blocks = _blocks(sent.content, f"messages[{index}].content")
        if sent.role == "user":
            messages += _user_turn(blocks, images)
        elif sent.role != "assistant":
            messages.append(Message("system", _parts(blocks, images)))
        elif sent.content or index < len(request.messages) - 1:
            messages.append(_assistant_turn(blocks, images))
    return messages


def _is_billing_line(part: str | Image) -> bool:
    return isinstance(part, str) and part.startswith(_BILLING_LINE) and "\n" not in part.rstrip()


def _blocks(content: str | list[ContentBlock] | None, param: str) -> list[tuple[str, ContentBlock]]:
    if isinstance(content, str):
        return [(param, ContentBlock(text=content))]
    return [(f"{param}[{index}]", block) for index, block in enumerate(content or ())]


def _user_turn(blocks: list[tuple[str, ContentBlock]], images: Images) -> list[Message]:
    """Results come first, as tool messages, since they answer the calls just before them."""
    messages = []
    for path, block in blocks:
        if block.type == "tool_result":
            parts = _result(block, f"{path}.content", images)
            call_id = required(block.tool_use_id, f"{path}.tool_use_id")
            messages.append(Message("tool", parts, tool_call_id=call_id))
    said = [(path, block) for path, block in blocks if block.type != "tool_result"]
    if said or not messages:
        messages.append(Message("user", _parts(said, images)))
    return messages


def _result(block: ContentBlock, param: str, images: Images) -> tuple[str | Image, ...]:
    content = json_text(block.content) if isinstance(block.content, dict) else block.content or ""
    if not isinstance(content, str):
        content = read(content, list[ContentBlock], param)
    parts = _parts(_blocks(content, param), images)
    if not block.is_error:
        return parts
    # No model's format has a flag for a failure, so the text must say it.
    first, *rest = parts
    if not isinstance(first, str):
        return ("Error", *parts)
    if first[:5].lower() == "error":
        return parts
    return (f"Error: {first}" if first else "Error", *rest)


def _assistant_turn(blocks: list[tuple[str, ContentBlock]], images: Images) -> Message:
    thoughts, calls, content = [], [], []
    for path, block in blocks:
        if block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking or unpack_reasoning(block.signature))
        elif block.type == "tool_use":
            sent = block.input or {}
            arguments = sent if isinstance(sent, str) else json_text(sent)
            calls.append(ToolCall(block.id or "", required(block.name, f"{path}.name"), arguments))
        else:
            content.append(_part(block, path, images))
    return Message("assistant", tuple(content), "".join(thoughts), tuple(calls))


def _parts(blocks: list[tuple[str, ContentBlock]], images: Images) -> tuple[str | Image, ...]:
    return tuple(_part(block, path, images) for path, block in blocks)


def _part(block: ContentBlock, param: str, images: Images) -> str | Image:
    if block.type in (None, "text"):
        return part_text(block.text, param)
    if block.type == "tool_reference":
        return required(block.tool_name, f"{param}.tool_name")
    if block.type not in ("image", "document"):
        raise unsupported(f"{param}.type", f"a block of type {quoted(block.type)} in this place")
    param = f"{param}.source"
    source = read(block.source, _Source, param)
    match block.type, source.type:
        case "image", "base64":
            return images.from_base64(required(source.data, f"{param}.data"), param)
        case "image", "url":
            return images.from_url(required(source.url, f"{param}.url"), param)
        case "document", "text":
            text = required(source.data, f"{param}.data")
            return "\n".join(filter(None, (block.title, block.context, text)))
    raise unsupported(param, f"{block.type} data of type {quoted(source.type)}")


def _tool(sent: Json, param: str) -> Tool:
    if sent.get("type") not in (None, "custom"):
        raise unsupported(f"{param}.type", f"the built-in tool {quoted(sent['type'])}")
    fields = {"parameters" if key == "input_schema" else key: value for key, value in sent.items()}
    if examples := sent.get("input_examples"):
        description = sent.get("description") or ""
        fields["description"] = f"{description}\nExample inputs: {json_text(examples)}".lstrip()
    return function_tool(fields, param)


def _offer(request: MessagesRequest) -> Offer:
    tools = tuple(_tool(tool, path) for path, tool in counted(request.tools, "tools"))
    choice = request.tool_choice or AnthropicToolChoice()
    if isinstance(choice, str):
        choice = AnthropicToolChoice(choice)
    offer = partial(Offer, tools, parallel=not choice.disable_parallel_tool_use)
    kind = choice.type or ("tool" if choice.name else "auto")
    if kind == "tool":
        return offer("required", named=required(choice.name, "tool_choice.name"))
    return offer(choice_mode(kind, "tool_choice"))
