"""A Responses request, as a Generation."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import msgspec

from guiderail import limits
from guiderail.parsers.conversation import Message
from guiderail.parsers.dialects.answer_format import format_type
from guiderail.parsers.dialects.assembly import UNSUPPORTED as UNSUPPORTED_IN_TURN
from guiderail.parsers.dialects.assembly import count_messages, one_choice_only, turn
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import Decoded
from guiderail.parsers.dialects.fields import Neutral, invalid, read, read_body, required
from guiderail.parsers.dialects.responses.codex import codex_can_compact, streamed_overflow
from guiderail.parsers.dialects.responses.encoder import (
    CompactionEncoder,
    Echo,
    ResponsesEncoder,
    Save,
)
from guiderail.parsers.dialects.responses.items import InputItem, as_messages
from guiderail.parsers.dialects.responses.toolbox import ResponsesToolChoice, Toolbox, echoed
from guiderail.parsers.dialects.thinking import ReasoningObject, TurnOptions

UNSUPPORTED: Neutral = {
    **UNSUPPORTED_IN_TURN,
    "conversation": (),
    "prompt": (),
    "return_token_ids": (False,),
}

ResponsesTool = Annotated[
    Json,
    msgspec.Meta(
        description="Of type `function`, `custom`, `namespace`, `apply_patch`, `shell`, "
        "`local_shell` or `tool_search`. A hosted tool is left out.",
        examples=[{"type": "function", "name": "clock", "parameters": {"type": "object"}}],
    ),
]


class TextOptions(msgspec.Struct):
    format: Json | None = None
    verbosity: str | None = None


class ResponsesRequest(TurnOptions, kw_only=True):
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: str | ResponsesToolChoice | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    store: bool | None = None
    metadata: Json | None = None
    safety_identifier: str | None = None
    client_metadata: Any = None
    background: bool | None = None

    @property
    def items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [InputItem(role="user", content=self.input)]
        return self.input or []


def read_responses_request(body: Json) -> ResponsesRequest:
    count_messages(body, "input")
    request = read_body(body, ResponsesRequest, UNSUPPORTED)
    if not request.previous_response_id:
        required(request.input, "input")
    if request.background and request.store is False:
        raise invalid("store", "cannot be false for a background response")
    if "message.output_text.logprobs" in (request.include or ()):
        request.logprobs = True
    if isinstance(request.tool_choice, ResponsesToolChoice):
        request.tool_choice = request.tool_choice.standard()
    one_choice_only(request)
    return request


def decode_responses(
    request: ResponsesRequest, history: Sequence[InputItem] = (), save: Save | None = None
) -> Decoded:
    """`history` is what `previous_response_id` stands for. References must be resolved already."""
    limits.enforce(len(history) + len(request.items), limits.MESSAGES, "messages", "input")
    toolbox = Toolbox()
    tools = toolbox.declare(request.tools, "tools")
    placed = [("previous_response_id", item) for item in history]
    placed += [(f"input[{index}]", item) for index, item in enumerate(request.items)]
    messages = as_messages(placed, toolbox)
    if request.instructions:
        messages.insert(0, Message("system", (request.instructions,)))
    options = _as_updated(request, placed)
    text_format = options.text.format if options.text else None
    last = request.items[-1] if request.items else InputItem()
    compacts = last.kind == "compaction_trigger"
    if compacts:
        options = msgspec.structs.replace(options, tool_choice="none", response_format=None)
    # vLLM's spelling: a last message or reasoning item that is not complete is continued.
    prefills = last.status in ("in_progress", "incomplete") and (
        last.kind == "reasoning" or (last.role == "assistant" and not messages[-1].tool_calls)
    )
    generation = turn(
        options,
        messages,
        toolbox.offer(tools, options.tool_choice or "auto"),
        own_formats={"text.format": None if compacts else text_format},
        prompt_param="input",
        user=request.safety_identifier,
        prefill_param=placed[-1][0] if prefills else None,
    )
    is_live = bool(request.stream) and not request.background
    codex_compacts = is_live and codex_can_compact(request.client_metadata, messages)
    encoder = partial(
        CompactionEncoder if compacts else ResponsesEncoder,
        echo=_echo(request, generation.sampling.max_tokens),
        toolbox=toolbox,
        packs_reasoning="reasoning.encrypted_content" in (request.include or ()),
        save=None if request.store is False else save,
        codex_compacts=codex_compacts,
    )
    refusal = streamed_overflow if codex_compacts else None
    return Decoded(generation, bool(request.stream), encoder, refusal)


def _as_updated(request: ResponsesRequest, placed: list[tuple[str, InputItem]]) -> ResponsesRequest:
    """The request with the settings that its `configuration_update` items have changed."""
    text, reasoning = request.text or TextOptions(), request.reasoning or ReasoningObject()
    verbosity = text.verbosity or request.verbosity
    # A client asks for packed reasoning in order to send it back.
    if "reasoning.encrypted_content" in (request.include or ()) and reasoning.context is None:
        reasoning = msgspec.structs.replace(reasoning, context="all_turns")
    for param, item in placed:
        if item.kind == "configuration_update":
            text = read(item.text, TextOptions, f"{param}.text") if item.text else text
            effort = read(item.reasoning or {}, ReasoningObject, f"{param}.reasoning").effort
            reasoning = msgspec.structs.replace(reasoning, effort=effort or reasoning.effort)
    return msgspec.structs.replace(request, text=text, reasoning=reasoning, verbosity=verbosity)


def _echo(request: ResponsesRequest, max_tokens: int | None) -> Echo:
    sent = (request.text.format if request.text else None) or {}
    text_format = sent | {"type": format_type(sent)}
    if text_format["type"] == "json_schema":
        text_format.setdefault("name", "response")
    choice = request.tool_choice or "auto"
    effort = request.reasoning.effort if request.reasoning else None
    return {
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "tools": [echoed(tool) for tool in request.tools or ()],
        "tool_choice": msgspec.to_builtins(choice),
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "text": {"format": text_format},
        "reasoning": {"effort": effort and effort.lower().replace("ultra", "max"), "summary": None},
        "max_output_tokens": max_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "truncation": "disabled",
        "metadata": request.metadata or {},
    }
