"""A chat request, as a Generation."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from guiderail.parsers.conversation import Conversation, Message, Role, Tool, ToolCall
from guiderail.parsers.dialects.assembly import UNSUPPORTED as UNSUPPORTED_IN_TURN
from guiderail.parsers.dialects.assembly import count_messages, turn
from guiderail.parsers.dialects.chat.encoder import ChatEncoder
from guiderail.parsers.dialects.chunks import StreamOptions
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import Decoded
from guiderail.parsers.dialects.fields import (
    Neutral,
    first_set,
    invalid,
    read,
    read_body,
    required,
    unsupported,
)
from guiderail.parsers.dialects.packed_reasoning import unpack_reasoning
from guiderail.parsers.dialects.parts import Note, Part, part_texts, result_parts
from guiderail.parsers.dialects.thinking import TurnOptions
from guiderail.parsers.dialects.tools import (
    Offer,
    choice_mode,
    counted,
    custom_tool,
    declared_tool,
    forced_hosted_tool,
    function_tool,
    left_out_label,
    past_call,
)
from guiderail.parsers.history import note

_HONOURED = ("add_generation_prompt", "continue_final_message")
UNSUPPORTED: Neutral = {
    **{name: neutral for name, neutral in UNSUPPORTED_IN_TURN.items() if name not in _HONOURED},
    "modalities": ([], ["text"]),
    "audio": (),
}

_ROLE_SYNONYMS: dict[str, Any] = {"developer": "system", "function": "tool"}
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")

ChatTool = Annotated[
    Json,
    msgspec.Meta(
        description="`{type: function, function: {name, description, parameters, strict}}`, or "
        "`{type: custom, custom: {name, description, format}}`",
        examples=[{"type": "function", "function": {"name": "clock", "parameters": {}}}],
    ),
]


class ChatPart(Part):
    """Of type `text`, `image_url`, `file`, `refusal`, `thinking` or `reasoning`."""

    thinking: str | None = None
    reasoning: str | None = None
    signature: str | None = None


class ReasoningDetail(msgspec.Struct):
    text: str | None = None
    summary: str | None = None


class PastFunction(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class PastCustom(msgspec.Struct):
    name: str | None = None
    input: Any = None


class PastCall(msgspec.Struct):
    function: PastFunction | None = None
    id: str | None = None
    custom: PastCustom | None = None


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        Any, msgspec.Meta(description="Text or a list of parts. A tool's may be any JSON.")
    ] = None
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
    audio: Json | None = None


class ChatRequest(TurnOptions, kw_only=True):
    messages: list[ChatMessage]
    tools: list[ChatTool] | None = None
    tool_choice: str | Json | None = None
    functions: list[Json] | None = None
    function_call: str | Json | None = None
    stream_options: StreamOptions | None = None
    include_reasoning: bool | None = None
    safety_identifier: str | None = None
    web_search_options: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class _Named(msgspec.Struct):
    name: str | None = None


class _ToolChoice(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    function: _Named | None = None
    custom: _Named | None = None
    allowed_tools: "_ToolChoice | None" = None
    mode: str | None = None
    tools: "list[_ToolChoice] | None" = None

    def tool_name(self, param: str) -> str:
        name = (self.function or self.custom or _Named()).name
        return required(first_set(name, self.name), f"{param}.function.name")


def decode_chat(body: Json) -> Decoded[Conversation]:
    count_messages(body, "messages")
    request = read_body(body, ChatRequest, UNSUPPORTED)
    tools = _Tools([] if request.web_search_options is None else ["tool:web_search"])
    messages = [
        _message(message, f"messages[{index}]", tools)
        for index, message in enumerate(request.messages)
    ]
    old_form = bool(request.functions) and not request.tools
    generation = turn(
        request,
        messages,
        _offer(request, tools, old_form),
        user=request.safety_identifier,
        prefill_param=_prefill_param(request),
    )
    hidden = request.include_reasoning is False or (request.reasoning and request.reasoning.exclude)
    encoder = partial(
        ChatEncoder,
        options=request.stream_options,
        choices=generation.n,
        logprobs=generation.sampling.logprobs is not None,
        reasoning=not hidden,
        function_call=old_form,
        with_tokens=generation.with_tokens,
        custom_tools=frozenset(tools.custom),
    )
    return Decoded(generation, bool(request.stream), encoder)


def _prefill_param(request: ChatRequest) -> str | None:
    """The spellings of vLLM, Moonshot and DeepSeek."""
    if request.continue_final_message:
        return "continue_final_message"
    for name in ("partial", "prefix"):
        if request.messages and getattr(request.messages[-1], name):
            return f"messages[{len(request.messages) - 1}].{name}"
    if request.add_generation_prompt is False:
        raise unsupported("add_generation_prompt", "false without continue_final_message")
    return None


def _message(sent: ChatMessage, param: str, tools: "_Tools") -> Message:
    role: Role = _ROLE_SYNONYMS.get(sent.role, sent.role)
    if sent.tools and role != "system":
        raise invalid(f"{param}.tools", "may only be on a system or developer message")
    calls = sent.tool_calls or []
    if not calls and sent.function_call and sent.function_call.name:
        calls = [PastCall(sent.function_call)]
    if calls and role != "assistant":
        raise invalid(f"{param}.tool_calls", "may only be on an assistant message")

    content: list[str] = []
    thoughts: list[ChatPart] = []
    parts, path = first_set(sent.content, sent.refusal), f"{param}.content"
    if role == "tool":
        content += result_parts(parts, path) if parts != "" else ()
    elif parts and isinstance(parts, str):
        content.append(parts)
    elif parts and not isinstance(parts, list):
        raise invalid(path, "must be a string or a list of parts")
    elif parts:
        for index, part in enumerate(read(parts, list[str | ChatPart], path)):
            if not isinstance(part, str) and part.type in _THOUGHTS and role == "assistant":
                thoughts.append(part)
            else:
                content += part_texts(part, f"{path}[{index}]")
    if sent.audio:
        content.append(Note(note("audio"), "audio"))

    return Message(
        role,
        tuple(content),
        reasoning=_reasoning(sent, thoughts),
        tool_calls=tuple(map(_past_call, calls)),
        tool_call_id=sent.tool_call_id,
        name=sent.name or None,
        tools=tools.read(sent.tools, f"{param}.tools") if sent.tools else (),
    )


def _reasoning(sent: ChatMessage, thoughts: list[ChatPart]) -> str | None:
    """Gateways send the same reasoning in several spellings, so only one is taken."""
    details = sent.reasoning_details or ()
    if not (thoughts or details or sent.thinking_blocks):
        return sent.reasoning_content or first_set(sent.reasoning, sent.reasoning_content)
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


def _past_call(call: PastCall) -> ToolCall:
    if call.custom:
        return past_call(call.id, call.custom.name, {"input": call.custom.input or ""})
    function = call.function or PastFunction()
    return past_call(call.id, function.name, function.arguments)


class _Tools:
    def __init__(self, left_out: list[str]) -> None:
        self.left_out = left_out
        self.custom: set[str] = set()

    def read(self, sent: list[Json] | None, param: str) -> tuple[Tool, ...]:
        tools = []
        for path, tool in counted(sent, param):
            kind = tool.get("type") or "function"
            if label := left_out_label(tool, path, served=kind in ("function", "custom")):
                self.left_out.append(label)
                continue
            if kind == "custom":
                inner = f"{path}.custom" if "custom" in tool else path
                tools.append(custom_tool(read(tool.get("custom", tool), Json, inner), inner))
                self.custom.add(tools[-1].name)
            else:
                flat = "function" not in tool and "name" in tool
                tools.append(function_tool(tool, path) if flat else declared_tool(tool, path))
        return tuple(tools)


def _offer(request: ChatRequest, reader: _Tools, old_form: bool) -> Offer:
    functions = [function_tool(f, path) for path, f in counted(request.functions, "functions")]
    tools = (*reader.read(request.tools, "tools"), *functions)
    # The old form has room for one call in its response.
    offer = partial(Offer, tools, parallel=not old_form, left_out=tuple(reader.left_out))

    param = "tool_choice" if request.tool_choice else "function_call"
    sent = request.tool_choice or request.function_call or "auto"
    if isinstance(sent, str):
        return offer(choice_mode(sent, param))
    choice = read(sent, _ToolChoice, param)
    names_one = choice.name or (choice.function and choice.function.name)
    kind = choice.type or ("function" if names_one else "auto")
    if f"tool:{kind}" in reader.left_out and kind not in ("function", "custom"):
        raise forced_hosted_tool(kind)
    if kind in ("function", "tool", "custom"):
        return offer("required", named=choice.tool_name(param))
    if kind == "allowed_tools" or (not choice.type and choice.allowed_tools):
        subset = choice.allowed_tools or choice
        listed = required(subset.tools, f"{param}.allowed_tools.tools")
        served = (tool for tool in listed if tool.type in (None, "function", "tool", "custom"))
        names = tuple(tool.tool_name(f"{param}.allowed_tools.tools") for tool in served)
        return offer(choice_mode(subset.mode or "auto", param), allowed=names)
    return offer(choice_mode(kind, param))
