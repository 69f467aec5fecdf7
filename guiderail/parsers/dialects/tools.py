"""Tools and the choice among them, in the chat API's shape, which the other dialects map to."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from guiderail import limits
from guiderail.parsers.conversation import Tool, ToolChoice
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.fields import invalid, quoted, read

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.NAME_CHARACTERS)]

_MODES: dict[str, ToolChoice] = {
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
}


@dataclass(frozen=True)
class Offer:
    """A request's own tools, and what it says about calling."""

    tools: tuple[Tool, ...] = ()
    mode: ToolChoice = "auto"
    named: str | None = None
    allowed: tuple[str, ...] | None = None
    parallel: bool = True


class _Function(msgspec.Struct):
    name: Name
    strict: bool | None = None


def declared_tool(declaration: Json, param: str) -> Tool:
    """Keeps the keys as sent, but for a cache hint: it moves between turns, and is no prompt."""
    function = read(declaration.get("function"), _Function, f"{param}.function")
    shown = {key: value for key, value in declaration.items() if key != "cache_control"}
    return Tool(function.name, json_text(shown), bool(function.strict), param)


def function_tool(fields: Json, param: str) -> Tool:
    """From a dialect that has no `function` wrapper. What a model need not see is left out."""
    read(fields, _Function, param)
    function = {
        key: value
        for key, value in fields.items()
        if key in ("name", "description", "parameters", "strict") and value is not None
    }
    return declared_tool({"type": "function", "function": function}, param)


def counted(tools: list[Json] | None, param: str) -> list[tuple[str, Json]]:
    """Each tool with its place in the request."""
    limits.enforce(len(tools or ()), limits.TOOLS, "tools", param)
    return [(f"{param}[{index}]", tool) for index, tool in enumerate(tools or ())]


def choice_mode(word: Any, param: str) -> ToolChoice:
    if not isinstance(word, str) or word not in _MODES:
        raise invalid(param, f"must be auto, none, required or a tool, not {quoted(word)}")
    return _MODES[word]
