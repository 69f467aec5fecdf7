"""The Responses API's input items, as messages."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, Literal

import msgspec

from guiderail.parsers.conversation import Message, ToolCall
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.fields import first_set, required
from guiderail.parsers.dialects.packed_reasoning import unpack_reasoning
from guiderail.parsers.dialects.parts import (
    Note,
    Part,
    content_parts,
    label,
    result_parts,
    summary_text,
)
from guiderail.parsers.dialects.responses.client_calls import command_text, written_arguments
from guiderail.parsers.dialects.responses.toolbox import Toolbox, shown_name
from guiderail.parsers.dialects.tools import past_call
from guiderail.parsers.history import note

_ANSWERED_IN_PLACE = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
_ASK_FOR_SUMMARY = (
    "The context is nearly full, and all of the conversation above will be replaced by what you "
    "write now. Summarise it for yourself: what the user wants and any rules they set, what has "
    "been done and found, the files, names and values that matter, and what is left to do. "
    "Write only the summary."
)


class ItemPart(Part, omit_defaults=True):
    """Of type `input_text`, `output_text`, `input_image` or `refusal`, or a part of reasoning."""


class InputItem(msgspec.Struct, omit_defaults=True):
    """A message, reasoning, a call or its output, tools, a compaction, or a reference."""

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
    input: Any = None
    output: Any = None
    tools: list[Json] | Json | None = None
    status: str | None = None
    execution: str | None = None
    action: Any = None
    actions: Any = None
    operation: Any = None
    queries: Any = None
    code: Any = None
    revised_prompt: Any = None
    results: Any = None
    outputs: Any = None
    error: Any = None
    reasoning: Any = None
    text: Any = None
    current_time: Any = None

    @property
    def kind(self) -> str:
        """Clients may leave out the type of a message and of a reference."""
        return self.type or ("item_reference" if self.id and not self.role else "message")


class _AssistantTurn:
    """The items that one turn of the model was given out as."""

    def __init__(self) -> None:
        self.thoughts: list[str] = []
        self.content: list[str] = []
        self.calls: list[ToolCall] = []

    def takes(self, item: InputItem) -> bool:
        if item.kind == "reasoning":
            return not (self.content or self.calls)
        if item.kind == "message":
            return item.role == "assistant" and (not self.content or bool(self.calls))
        return item.kind.endswith("_call") and not item.kind.startswith("video_")

    def message(self) -> Message:
        return Message("assistant", tuple(self.content), "".join(self.thoughts), tuple(self.calls))


def as_messages(items: Iterable[tuple[str, InputItem]], toolbox: Toolbox) -> list[Message]:
    """Takes each item with its place in the request. Tools that items declare join `toolbox`."""
    turns: list[Message | _AssistantTurn] = []
    hosted_ids = map("hosted_{}".format, count())
    for param, item in _since_compaction(items):
        last = turns[-1] if turns else None
        turn = last if isinstance(last, _AssistantTurn) and last.takes(item) else _AssistantTurn()
        if not turn.takes(item):
            turns += _messages(item, param, toolbox)
            continue
        if turn is not last:
            turns.append(turn)
        if item.kind == "reasoning":
            turn.thoughts.append(_reasoning(item))
        elif item.kind == "message":
            turn.content += content_parts(item.content, f"{param}.content")
        elif item.kind in _ANSWERED_IN_PLACE:
            turn.calls.append(call := _call(item, next(hosted_ids)))
            turns.append(Message("tool", _hosted_result(item), tool_call_id=call.id))
        else:
            turn.calls.append(_call(item, item.call_id or item.id))
    return [turn if isinstance(turn, Message) else turn.message() for turn in turns]


def _since_compaction(items: Iterable[tuple[str, InputItem]]) -> list[tuple[str, InputItem]]:
    """A stored chain still holds what was summarised, of which only the instructions stay."""
    kept: list[tuple[str, InputItem]] = []
    lasting = 0
    for param, item in items:
        if item.kind == "compaction" and kept and kept[-1][1].kind == "compaction_trigger":
            kept[lasting:] = [pair for pair in kept[lasting:] if _outlasts_compaction(pair[1])]
            lasting = len(kept)
        kept.append((param, item))
    return kept


def _outlasts_compaction(item: InputItem) -> bool:
    return item.role in ("system", "developer") or item.kind == "configuration_update"


def _messages(item: InputItem, param: str, toolbox: Toolbox) -> Iterator[Message]:
    listed = item.tools if isinstance(item.tools, list) else None
    match item.kind:
        case "message":
            is_user = required(item.role, f"{param}.role") == "user"
            content = content_parts(item.content, f"{param}.content")
            yield Message("user" if is_user else "system", content)
        case "additional_tools":
            yield Message("system", tools=toolbox.declare(listed, f"{param}.tools"))
        case "configuration_update":
            if isinstance(item.reasoning, dict) and item.reasoning.get("experimental"):
                yield Message("system", (Note(note("reasoning deadline"), "item:experimental"),))
            if isinstance(item.tools, dict):
                yield from toolbox.update(item.tools, f"{param}.tools")
        case "tool_search_output":
            found = toolbox.declare(listed, f"{param}.tools", lenient=True)
            names = ", ".join(tool.name for tool in found) or "No tool was found."
            yield Message("tool", (names,), tool_call_id=item.call_id, tools=found)
        case "compaction_trigger":
            yield Message("user", (_ASK_FOR_SUMMARY,))
        case "compaction" | "compaction_summary" if text := unpack_reasoning(
            item.encrypted_content
        ):
            yield Message("user", (summary_text(text),))
        case "current_time_reminder":
            yield Message("system", (f"The time is now {item.current_time}.",))
        case kind if kind.endswith("_call_output") and not kind.startswith("video_"):
            output = item.output
            if kind == "shell_call_output" and isinstance(output, list):
                output = "\n".join(map(command_text, output))
            elif kind == "computer_call_output":
                output = [output]
            elif kind == "apply_patch_call_output" and item.status:
                output = f"{item.status}\n{output or ''}".rstrip()
            name = shown_name(item.namespace, item.name) if item.name else None
            content = result_parts(output, f"{param}.output")
            yield Message("tool", content, tool_call_id=item.call_id or item.id, name=name)
        case kind:
            named = label("item", kind)
            content = content_parts(item.content, f"{param}.content")
            yield Message("system", content or (Note(note(f"{named[5:]} item"), named),))


def _reasoning(item: InputItem) -> str:
    if isinstance(item.content, str):
        return item.content
    return (
        "".join(part.text or "" for part in item.content or ())
        or unpack_reasoning(item.encrypted_content)
        or "\n\n".join(part.text or "" for part in item.summary or ())
    )


def _call(item: InputItem, call_id: str | None) -> ToolCall:
    tool = item.kind.removesuffix("_call")
    arguments = first_set(item.arguments, written_arguments(tool, item.action or item.operation))
    if tool == "custom_tool":
        arguments = {"input": item.input or ""}
    elif arguments is None:
        others = ("actions", "queries", "code", "revised_prompt")
        arguments = {name: value for name in others if (value := getattr(item, name))}
    name = item.name or ("" if tool in ("function", "custom_tool") else tool)
    return past_call(call_id, name and shown_name(item.namespace, name), arguments)


def _hosted_result(item: InputItem) -> tuple[str, ...]:
    if item.kind == "image_generation_call":
        return (Note(note("image"), "image"),)
    result = item.error or item.output or item.results or item.outputs
    if not result:
        return (f"[The call {item.status or 'ended'}. Its result was not kept.]",)
    return (result if isinstance(result, str) else json_text(result),)
