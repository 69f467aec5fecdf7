"""Tools and the choice among them, in the chat API's shape, which the other dialects map to."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from guiderail import limits
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Tool, ToolCall, ToolChoice
from guiderail.parsers.dialects.client_json import Json, json_text, mend_escapes
from guiderail.parsers.dialects.fields import invalid, quoted, read, required, unsupported
from guiderail.parsers.dialects.parts import label
from guiderail.parsers.history import UNNAMED_TOOL

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.NAME_CHARACTERS)]

_LEADING_FLAGS = re.compile(r"\(\?([ims]+)\)")


@dataclass(frozen=True)
class Offer:
    """A request's own tools, and what it says about calling."""

    tools: tuple[Tool, ...] = ()
    mode: ToolChoice = "auto"
    named: str | None = None
    allowed: tuple[str, ...] | None = None
    parallel: bool = True
    left_out: tuple[str, ...] = ()
    """The labels of the tools that the model is not offered."""
    can_load: bool = True
    """Whether a deferred tool may yet be loaded. If not, it is shown from the start."""


class _Function(msgspec.Struct):
    name: Name
    strict: bool | None = None
    defer_loading: bool | None = None


class _Grammar(msgspec.Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _InputFormat(_Grammar):
    type: Literal["text", "grammar"] = "text"
    grammar: _Grammar | None = None


class _Custom(msgspec.Struct):
    format: _InputFormat | None = None


def declared_tool(declaration: Json, param: str) -> Tool:
    """Keeps the keys as sent, but for a cache hint: it moves between turns, and is no prompt."""
    function = read(declaration.get("function"), _Function, f"{param}.function")
    shown = {key: value for key, value in declaration.items() if key != "cache_control"}
    deferred = bool(function.defer_loading or declaration.get("defer_loading"))
    return Tool(function.name, json_text(shown), bool(function.strict), param, deferred)


def function_tool(fields: Json, param: str) -> Tool:
    """From a dialect that has no `function` wrapper. What a model need not see is left out."""
    function = read(fields, _Function, param)
    keys = ("name", "description", "parameters", "strict")
    shown = {key: value for key, value in fields.items() if key in keys and value is not None}
    declaration = json_text({"type": "function", "function": shown})
    deferred = bool(function.defer_loading)
    return Tool(function.name, declaration, bool(function.strict), param, deferred)


def custom_tool(fields: Json, param: str) -> Tool:
    """A tool that takes free text, shown as a function with the one argument `input`."""
    text: Json = {"type": "string"}
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    function = {key: fields.get(key) for key in ("name", "description", "defer_loading")}
    function["parameters"] = schema
    form = read(fields, _Custom, param).format
    if form is None or form.type == "text":
        return function_tool(function, param)
    definition = required((form.grammar or form).definition, f"{param}.format.definition")
    syntax = required((form.grammar or form).syntax, f"{param}.format.syntax")
    if syntax == "regex":
        text["pattern"], function["strict"] = _whole_match(definition), True
    else:
        text["description"] = f"Must follow this Lark grammar:\n{definition}"
    tool = function_tool(function, param)
    return msgspec.structs.replace(tool, input_grammar=(syntax, definition))


def left_out_label(sent: Json, param: str, *, served: bool) -> str | None:
    """Set for a tool of a type that is not `served`, or that only hosted code may call."""
    kind = read(sent.get("type") or "", str, f"{param}.type")
    if not served:
        return label("tool", kind)
    callers = sent.get("allowed_callers")
    if isinstance(callers, list) and callers and "direct" not in callers:
        return label("tool", sent.get("name") or kind)
    return None


def forced_hosted_tool(name: object) -> RequestError:
    return unsupported("tool_choice", f"forcing the hosted tool {quoted(name)}")


def past_call(call_id: str | None, name: str | None, arguments: Any) -> ToolCall:
    if not isinstance(arguments, str):
        arguments = "{}" if arguments is None else json_text(arguments)
    return ToolCall(call_id or "", name or UNNAMED_TOOL, mend_escapes(arguments))


def counted(tools: list[Json] | None, param: str) -> list[tuple[str, Json]]:
    """Each tool with its place in the request."""
    limits.enforce(len(tools or ()), limits.TOOLS, "tools", param)
    return [(f"{param}[{index}]", tool) for index, tool in enumerate(tools or ())]


def choice_mode(word: Any, param: str) -> ToolChoice:
    mode: ToolChoice = "required" if word == "any" else word
    if mode not in ("auto", "none", "required"):
        raise invalid(param, f"must be auto, none, required or a tool, not {quoted(word)}")
    return mode


def _whole_match(regex: str) -> str:
    """A schema's pattern searches. Flags may only lead a pattern, so they move to the group."""
    flags = _LEADING_FLAGS.match(regex)
    return f"^(?{flags[1]}:{regex[flags.end() :]})$" if flags else f"^(?:{regex})$"
