"""A chat request, as a Generation."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from guiderail.parsers.conversation import Image, Message, Role, Tool, ToolCall
from guiderail.parsers.dialects.assembly import UNSUPPORTED as UNSUPPORTED_IN_TURN
from guiderail.parsers.dialects.assembly import count_messages, turn
from guiderail.parsers.dialects.chat.encoder import ChatEncoder
from guiderail.parsers.dialects.chunks import StreamOptions
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.encoding import Decoded
from guiderail.parsers.dialects.fields import (
    Neutral,
    first_set,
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
from guiderail.parsers.dialects.thinking import TurnOptions
from guiderail.parsers.dialects.tools import (
    Offer,
    choice_mode,
    counted,
    declared_tool,
    function_tool,
)

UNSUPPORTED: Neutral = {
    **UNSUPPORTED_IN_TURN,
    "modalities": ([], ["text"]),
    "audio": (),
    "web_search_options": (),
}

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")

ChatTool = Annotated[
    Json,
    msgspec.Meta(
        description="`{type: function, function: {name, description, parameters, strict}}`",
        examples=[{"type": "function", "function": {"name": "clock", "parameters": {}}}],
    ),
]


class ImageUrl(msgspec.Struct):
    url: str


class ChatPart(msgspec.Struct):
    """Of type `text`, `image_url`, `refusal`, `thinking`, `reasoning` or `redacted_thinking`."""

    type: str | None = None
    text: str | msgspec.UnsetType | None = msgspec.UNSET
    image_url: str | ImageUrl | None = None
    refusal: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    signature: str | None = None


class ReasoningDetail(msgspec.Struct):
    text: str | None = None
    summary: str | None = None


class PastFunction(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class PastCall(msgspec.Struct):
    function: PastFunction
    id: str | None = None


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[str | ChatPart] | Json | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[ReasoningDetail] | None = None
    thinking_blocks: list[ChatPart] | None = None
    refusal: str | None = None
    tool_calls: list[PastCall] | None = None
    function_call: PastFunction | None = None
    tool_call_id: str | None = None
    tools: list[ChatTool] | None = None
    partial: bool | None = None
    prefix: bool | None = None


class ChatRequest(TurnOptions, kw_only=True):
    messages: list[ChatMessage]
    tools: list[ChatTool] | None = None
    tool_choice: str | Json | None = None
    functions: list[Json] | None = None
    function_call: str | Json | None = None
    stream_options: StreamOptions | None = None
    include_reasoning: bool | None = None
    safety_identifier: str | None = None


class _Named(msgspec.Struct):
    name: str | None = None


class _ToolChoice(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    function: _Named | None = None
    allowed_tools: "_ToolChoice | None" = None
    mode: str | None = None
    tools: "list[_ToolChoice] | None" = None

    def tool_name(self, param: str) -> str:
        name = self.function.name if self.function else None
        return required(first_set(name, self.name), f"{param}.function.name")


def decode_chat(body: Json) -> Decoded:
    count_messages(body, "messages")
    request = read_body(body, ChatRequest, UNSUPPORTED)
    images = Images()
    messages = [
        _message(message, f"messages[{index}]", images)
        for index, message in enumerate(request.messages)
    ]
    old_form = bool(request.functions) and not request.tools
    generation = turn(
        request,
        messages,
        _offer(request, old_form),
        user=request.safety_identifier,
    )
    hidden = request.include_reasoning is False or (request.reasoning and request.reasoning.exclude)
    encoder = partial(
        ChatEncoder,
        options=request.stream_options,
        choices=generation.n,
        logprobs=generation.sampling.logprobs is not None,
        reasoning=not hidden,
        function_call=old_form,
    )
    return Decoded(generation, bool(request.stream), encoder)


def _message(sent: ChatMessage, param: str, images: Images) -> Message:
    role = _ROLES[sent.role]
    if sent.tools and role != "system":
        raise invalid(f"{param}.tools", "may only be on a system or developer message")
    calls = sent.tool_calls or []
    if not calls and sent.function_call and sent.function_call.name:
        calls = [PastCall(sent.function_call)]
    if calls and role != "assistant":
        raise invalid(f"{param}.tool_calls", "may only be on an assistant message")
    if sent.partial or sent.prefix:
        name = "partial" if sent.partial else "prefix"
        raise unsupported(f"{param}.{name}", "continuing an assistant message")

    content: list[str | Image] = []
    thoughts: list[ChatPart] = []
    parts = first_set(sent.content, sent.refusal) or []
    if isinstance(sent.content, dict) and role == "tool":
        parts = json_text(sent.content)
    if isinstance(parts, dict):
        raise invalid(f"{param}.content", "must be a string or a list of parts")
    for index, part in enumerate([parts] if isinstance(parts, str) else parts):
        if isinstance(part, str):
            content.append(part)
        elif part.type in _THOUGHTS and role == "assistant":
            thoughts.append(part)
        else:
            content.append(_part(part, f"{param}.content[{index}]", images))

    return Message(
        role,
        tuple(content),
        reasoning=_reasoning(sent, thoughts),
        tool_calls=tuple(
            _past_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)
        ),
        tool_call_id=sent.tool_call_id,
        name=sent.name or None,
        tools=_tools(sent.tools, f"{param}.tools"),
    )


def _reasoning(sent: ChatMessage, thoughts: list[ChatPart]) -> str | None:
    """Gateways send the same reasoning in several spellings, so only one is taken."""
    details = sent.reasoning_details or ()
    return (
        sent.reasoning_content
        or sent.reasoning
        or "".join(map(_thought, thoughts))
        or "".join(map(_thought, sent.thinking_blocks or ()))
        or "".join(detail.text or "" for detail in details)
        or "\n\n".join(detail.summary for detail in details if detail.summary)
        or first_set(sent.reasoning_content, sent.reasoning, "" if thoughts else None)
    )


def _thought(part: ChatPart) -> str:
    return part.thinking or part.reasoning or part.text or unpack_reasoning(part.signature)


def _part(part: ChatPart, param: str, images: Images) -> str | Image:
    match part.type or ("image_url" if part.image_url else "text"):
        case "text" | "input_text" | "output_text":
            return part_text(part.text, param)
        case "refusal":
            return part.refusal or ""
        case "image_url" | "input_image":
            param = f"{param}.image_url"
            url = required(part.image_url, param)
            return images.from_url(url if isinstance(url, str) else url.url, param)
    raise unsupported(f"{param}.type", f"content of type {quoted(part.type)}")


def _past_call(call: PastCall, param: str) -> ToolCall:
    arguments = call.function.arguments
    if not isinstance(arguments, str):
        arguments = "{}" if arguments is None else json_text(arguments)
    name = required(call.function.name, f"{param}.function.name")
    return ToolCall(call.id or "", name, arguments)


def _tools(sent: list[Json] | None, param: str) -> tuple[Tool, ...]:
    tools = []
    for path, tool in counted(sent, param):
        if tool.get("type") not in (None, "function"):
            raise unsupported(f"{path}.type", f"a tool of type {quoted(tool['type'])}")
        flat = "function" not in tool and "name" in tool
        tools.append(function_tool(tool, path) if flat else declared_tool(tool, path))
    return tuple(tools)


def _offer(request: ChatRequest, old_form: bool) -> Offer:
    functions = counted(request.functions, "functions")
    tools = _tools(request.tools, "tools") + tuple(function_tool(f, path) for path, f in functions)
    # The old form has room for one call in its response.
    offer = partial(Offer, tools, parallel=not old_form)

    param = "tool_choice" if request.tool_choice else "function_call"
    sent = request.tool_choice or request.function_call or "auto"
    if isinstance(sent, str):
        return offer(choice_mode(sent, param))
    choice = read(sent, _ToolChoice, param)
    names_one = choice.name or (choice.function and choice.function.name)
    kind = choice.type or ("function" if names_one else "auto")
    if kind in ("function", "tool"):
        return offer("required", named=choice.tool_name(param))
    if kind == "allowed_tools" or (not choice.type and choice.allowed_tools):
        subset = choice.allowed_tools or choice
        listed = required(subset.tools, f"{param}.allowed_tools.tools")
        names = tuple(tool.tool_name(f"{param}.allowed_tools.tools") for tool in listed)
        return offer(choice_mode(subset.mode or "auto", param), allowed=names)
    return offer(choice_mode(kind, param))
