"""An Anthropic Messages request, as a Generation."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec

from guiderail.parsers.conversation import Conversation, Message, Tool, ToolCall
from guiderail.parsers.dialects.anthropic.encoder import MessagesEncoder
from guiderail.parsers.dialects.assembly import UNSUPPORTED as UNSUPPORTED_IN_TURN
from guiderail.parsers.dialects.assembly import count_messages, one_choice_only, turn
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.client_tools import anthropic_tool
from guiderail.parsers.dialects.encoding import Decoded
from guiderail.parsers.dialects.fields import (
    Neutral,
    invalid,
    read,
    read_body,
    required,
    unsupported,
)
from guiderail.parsers.dialects.packed_reasoning import unpack_reasoning
from guiderail.parsers.dialects.parts import (
    Part,
    ToolChange,
    part_texts,
    result_parts,
    summary_text,
    withdrawal,
)
from guiderail.parsers.dialects.thinking import OutputConfig, ThinkingObject, TurnOptions
from guiderail.parsers.dialects.tools import (
    Offer,
    choice_mode,
    counted,
    forced_hosted_tool,
    function_tool,
    left_out_label,
    past_call,
)

UNSUPPORTED: Neutral = {
    **UNSUPPORTED_IN_TURN,
    "return_token_ids": (False,),
    "thread": (),
    "compaction": (),
    "resumption": ({"type": "disabled"},),
    "container": (),
    "logprobs": (False,),
    "top_logprobs": (0,),
}

# Claude Code opens its system prompt with this line. It changes with every request, so with it
# no prefix would ever be cached.
_BILLING_LINE = "x-anthropic-billing-header:"
_NOT_CONTENT = ("compaction", "tool_addition", "tool_removal", "mcp_tool_listing", "fallback")

AnthropicTool = Annotated[
    Json,
    msgspec.Meta(
        description="`{name, description, input_schema, strict}`",
        examples=[{"name": "clock", "input_schema": {"type": "object"}}],
    ),
]


class ContentBlock(Part):
    """Of type `text`, `image`, `document`, `search_result`, `thinking`, `tool_use` and so on."""

    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    status: str | None = None
    tool: Json | None = None
    tool_changes: "list[ContentBlock] | None" = None


class AnthropicMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[ContentBlock] | None = None
    clear_at: str | None = None
    output_config: OutputConfig | None = None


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
    mcp_servers: list[Json] | None = None


_Blocks = list[tuple[str, ContentBlock]]


def decode_messages(body: Json) -> Decoded[Conversation]:
    count_messages(body, "messages")
    request = read_body(body, MessagesRequest, UNSUPPORTED)
    one_choice_only(request)
    if not request.messages:
        raise invalid("messages", "must hold at least one message")
    config = request.output_config = request.output_config or OutputConfig()
    for sent in request.messages:
        config.effort = (sent.output_config and sent.output_config.effort) or config.effort
    left_out = ["tool:mcp"] if request.mcp_servers else []
    messages = list(_conversation(request, left_out))
    last = len(request.messages) - 1
    # A count of tokens may be asked of a history that ends on calls.
    prefills = any(end.role == "assistant" and not end.tool_calls for end in messages[-1:])
    generation = turn(
        request,
        messages,
        _offer(request, left_out),
        prefill_param=f"messages[{last}]" if prefills else None,
        # An agent merges a refused message into the next, where it would be the newest for good.
        refusable=not request.tools,
        own_formats={"output_config.format": config.format, "output_format": request.output_format},
        user=request.metadata.user_id if request.metadata else None,
    )
    hidden = isinstance(request.thinking, ThinkingObject) and request.thinking.display == "omitted"
    return Decoded(generation, bool(request.stream), partial(MessagesEncoder, hide_thinking=hidden))


def decode_message_to_answer(body: Json) -> Decoded:
    """Unlike a count of tokens, this cannot end on calls that have no results."""
    decoded = decode_messages(body)
    if decoded.generation.prompts[0].messages[-1].tool_calls:
        param = f"messages[{len(body['messages']) - 1}]"
        raise unsupported(param, "continuing a message that has tool calls")
    return decoded


def _conversation(request: MessagesRequest, left_out: list[str]) -> Iterator[Message]:
    system = tuple(p for p in _parts(_blocks(request.system, "system")) if not _is_billing_line(p))
    if any(system):
        yield Message("system", system)
    turns = [
        (sent, _blocks(sent.content, f"messages[{index}].content"))
        for index, sent in enumerate(request.messages)
    ]
    compacted = [i for i, (_, blocks) in enumerate(turns) if any(_is_summary(b) for _, b in blocks)]
    last_user = max((i for i, (sent, _) in enumerate(turns) if sent.role == "user"), default=-1)
    for index in range(max(compacted, default=0), len(turns)):
        sent, blocks = turns[index]
        for path, block in blocks:
            if _is_summary(block):
                yield Message("user", (summary_text(block.content),))
                yield from _tool_changes(
                    _blocks(block.tool_changes, f"{path}.tool_changes"), left_out
                )
        said = [(path, block) for path, block in blocks if block.type not in _NOT_CONTENT]
        if sent.role == "user" and (said or not blocks):
            yield from _user_turn(said)
        elif sent.role == "assistant" and (said or not blocks):
            yield from _assistant_turn(said)
        elif said and not (sent.clear_at == "next_user_message" and index < last_user):
            yield Message("system", _parts(said))
        yield from _tool_changes(blocks, left_out)


def _is_billing_line(part: str) -> bool:
    return part.startswith(_BILLING_LINE) and "\n" not in part.rstrip()


def _is_summary(block: ContentBlock) -> bool:
    """It takes the place of all that came before it."""
    return block.type == "compaction" and isinstance(block.content, str)


def _blocks(content: str | list[ContentBlock] | None, param: str) -> _Blocks:
    if isinstance(content, str):
        return [(param, ContentBlock(text=content))]
    return [(f"{param}[{index}]", block) for index, block in enumerate(content or ())]


def _parts(blocks: _Blocks) -> tuple[str, ...]:
    return tuple(text for path, block in blocks for text in part_texts(block, path))


def _user_turn(blocks: _Blocks) -> Iterator[Message]:
    """Results come first, as tool messages, since they answer the calls just before them."""
    said = [(path, block) for path, block in blocks if not _is_result(block)]
    yield from (_result(block, path) for path, block in blocks if _is_result(block))
    if said or not blocks:
        yield Message("user", _parts(said))


def _is_result(block: ContentBlock) -> bool:
    return (block.type or "").endswith("tool_result")


def _result(block: ContentBlock, param: str) -> Message:
    content = block.content
    if block.type != "tool_result" and isinstance(content, dict):
        content = [{key: value for key, value in content.items() if "encrypted_" not in key}]
    parts = result_parts(content or "", f"{param}.content")
    # No model's format has a flag for a failure, so the text must say it.
    if (block.is_error or block.status == "failed") and parts[0][:5].lower() != "error":
        first, *rest = parts
        plain = type(first) is str
        parts = (f"Error: {first}" if first else "Error", *rest) if plain else ("Error", *parts)
    return Message("tool", parts, tool_call_id=block.tool_use_id)


def _assistant_turn(blocks: _Blocks) -> Iterator[Message]:
    """A hosted call has its result in the same message. The model sees a round of its own."""
    for are_results, run in groupby(blocks, key=lambda pair: _is_result(pair[1])):
        if are_results:
            yield from (_result(block, path) for path, block in run)
            continue
        thoughts: list[str] = []
        content: list[str] = []
        calls: list[ToolCall] = []
        for path, block in run:
            if block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking or unpack_reasoning(block.signature))
            elif (block.type or "").endswith("tool_use"):
                calls.append(past_call(block.id, block.name, block.input or {}))
            else:
                content += part_texts(block, path)
        yield Message("assistant", tuple(content), "".join(thoughts), tuple(calls))
    if not blocks:
        yield Message("assistant", (), "")


def _tool_changes(blocks: _Blocks, left_out: list[str]) -> Iterator[Message]:
    for path, block in blocks:
        tool = block.tool or {}
        name = tool.get("name") if tool.get("type") == "tool_reference" else None
        if block.type == "tool_addition" and "definition" in tool:
            param = f"{path}.tool.definition"
            if added := _tool(read(tool["definition"], Json, param), param, left_out):
                yield Message("system", tools=(added,))
        elif block.type == "tool_addition" and name:
            yield Message("system", (ToolChange("", str(name)),))
        elif block.type == "tool_removal" and name:
            yield Message("system", (withdrawal(str(name)),))
        elif block.type == "tool_addition":
            left_out.append("tool:mcp")


def _tool(sent: Json, param: str, left_out: list[str]) -> Tool | None:
    kind = sent.get("type") or "custom"
    known = {} if kind == "custom" else anthropic_tool(str(kind))
    if label := left_out_label(sent, param, served=known is not None):
        left_out.append(label)
        return None
    fields = {"parameters" if key == "input_schema" else key: value for key, value in sent.items()}
    fields |= known or {}
    if examples := sent.get("input_examples"):
        description = fields.get("description") or ""
        fields["description"] = f"{description}\nExample inputs: {json_text(examples)}".lstrip()
    return function_tool(fields, param)


def _offer(request: MessagesRequest, left_out: list[str]) -> Offer:
    read_tools = [
        (sent, _tool(sent, path, left_out)) for path, sent in counted(request.tools, "tools")
    ]
    tools = tuple(tool for _, tool in read_tools if tool)
    choice = request.tool_choice or AnthropicToolChoice()
    if isinstance(choice, str):
        choice = AnthropicToolChoice(choice)
    parallel = not choice.disable_parallel_tool_use
    offer = partial(Offer, tools, parallel=parallel, left_out=tuple(left_out))
    kind = choice.type or ("tool" if choice.name else "auto")
    if kind != "tool":
        return offer(choice_mode(kind, "tool_choice"))
    name = required(choice.name, "tool_choice.name")
    if any(sent.get("name") == name and not tool for sent, tool in read_tools):
        raise forced_hosted_tool(name)
    return offer("required", named=name)
