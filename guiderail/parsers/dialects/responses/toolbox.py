"""The Responses API's kinds of tool, each shown to the model as a plain function.

A tool in a namespace gets a joined name, and a custom tool one string argument, `input`.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import msgspec

from guiderail import limits
from guiderail.parsers.conversation import Tool
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.fields import (
    invalid,
    quoted,
    read,
    required,
    unsupported,
)
from guiderail.parsers.dialects.tools import (
    Name,
    Offer,
    choice_mode,
    counted,
    function_tool,
)

_JOINT = "__"
_LEADING_FLAGS = re.compile(r"\(\?([ims]+)\)")


@dataclass(frozen=True)
class Declared:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class ResponsesToolChoice(msgspec.Struct, omit_defaults=True):
    type: str | None = None
    name: str | None = None
    namespace: str | None = None
    mode: str | None = None
    tools: "list[ResponsesToolChoice] | None" = None
    function: "ResponsesToolChoice | None" = None
    allowed_tools: "ResponsesToolChoice | None" = None

    def standard(self) -> "str | ResponsesToolChoice":
        """From the shapes that clients bring along from the other APIs."""
        choice = self._flat()
        if choice.type in ("auto", "none", "required", "any"):
            return choice_mode(choice.type, "tool_choice")
        return choice

    def _flat(self) -> "ResponsesToolChoice":
        name = (self.function or self).name or self.name
        subset = self.allowed_tools or self
        kind = self.type or ("allowed_tools" if subset.tools else "function" if name else "auto")
        tools = subset.tools and [tool._flat() for tool in subset.tools]
        return ResponsesToolChoice(kind, name, self.namespace, subset.mode, tools)


class _Namespace(msgspec.Struct):
    name: Name
    tools: list[Json]
    description: str | None = None


class _InputFormat(msgspec.Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _Named(msgspec.Struct):
    name: Name
    description: str | None = None
    format: _InputFormat | None = None


def shown_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix(_JOINT)}{_JOINT}{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self._declared: dict[str, Declared] = {}
        self._by_other_name: defaultdict[str, set[str]] = defaultdict(set)
        self._by_namespace: defaultdict[str, set[str]] = defaultdict(set)

    def __getitem__(self, shown: str) -> Declared:
        return self._declared.get(shown) or Declared(shown)

    def declare(self, sent: list[Json] | None, param: str) -> tuple[Tool, ...]:
        tools: list[Tool] = []
        for path, tool in counted(sent, param):
            if tool.get("type") != "namespace":
                tools.append(self._declare(tool, path, None))
                continue
            namespace = read(tool, _Namespace, path)
            members = counted(namespace.tools, f"{path}.tools")
            tools += [self._declare(member, place, namespace) for place, member in members]
            limits.enforce(len(tools), limits.TOOLS, "tools", param)
        return tuple(tools)

    def offer(self, tools: tuple[Tool, ...], choice: str | ResponsesToolChoice) -> Offer:
        if isinstance(choice, str):
            return Offer(tools, choice_mode(choice, "tool_choice"))
        is_subset = choice.type == "allowed_tools"
        entries = required(choice.tools, "tool_choice.tools") if is_subset else [choice]
        limits.enforce(len(entries), limits.TOOLS, "tools", "tool_choice.tools")
        names = tuple(sorted(set().union(*map(self._chosen, entries))))
        if not is_subset and len(names) == 1:
            return Offer(tools, "required", named=names[0])
        mode = choice_mode(choice.mode or "auto", "tool_choice.mode") if is_subset else "required"
        return Offer(tools, mode, allowed=names)

    def _declare(self, sent: Json, param: str, namespace: _Namespace | None) -> Tool:
        kind = sent.get("type") or "function"
        if kind not in ("function", "custom"):
            raise unsupported(f"{param}.type", f"the hosted tool {quoted(kind)}")
        if isinstance(sent.get("function"), dict):
            sent = sent["function"]
        named = read(sent, _Named, param)
        fields = _as_function(named, param) if kind == "custom" else dict(sent)
        declared = Declared(named.name, namespace.name if namespace else None, kind == "custom")
        fields["name"] = shown = shown_name(declared.namespace, declared.name)
        if self._declared.setdefault(shown, declared) != declared:
            raise invalid(f"{param}.name", f"gives {quoted(shown)}, as another tool does")
        if namespace:
            if namespace.description and namespace.name not in self._by_namespace:
                group = (
                    f"About the tools {shown_name(namespace.name, '*')}: {namespace.description}"
                )
                fields["description"] = _paragraphs(named.description, group)
            self._by_namespace[namespace.name].add(shown)
            self._by_other_name[named.name].add(shown)
            self._by_other_name[f"{namespace.name}.{named.name}"].add(shown)
        return function_tool(fields, param)

    def _chosen(self, entry: ResponsesToolChoice) -> set[str]:
        """A bare name may stand for a tool in a namespace, and a namespace for all its tools."""
        if entry.type not in ("function", "custom", "namespace"):
            raise unsupported("tool_choice", f"the hosted tool {quoted(entry.type)}")
        name = required(entry.name, "tool_choice.name")
        if entry.type == "namespace":
            return self._by_namespace.get(name, {name})
        exact = shown_name(entry.namespace, name)
        if entry.namespace or exact in self._declared:
            return {exact}
        return self._by_other_name.get(name, {name})


def echoed(sent: Json) -> Json:
    """A tool as a response repeats it, with the fields that the API requires there."""
    kind = sent.get("type") or "function"
    if kind != "namespace" and isinstance(sent.get("function"), dict):
        sent = sent["function"]
    tool = {key: value for key, value in sent.items() if value is not None} | {"type": kind}
    if kind == "namespace":
        return {"description": ""} | tool | {"tools": list(map(echoed, sent["tools"]))}
    return tool if kind == "custom" else {"parameters": None, "strict": False} | tool


def _as_function(tool: _Named, param: str) -> Json:
    """A regex binds the input. A Lark grammar is only shown, as xgrammar cannot embed it."""
    text: Json = {"type": "string"}
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    fields: Json = {"name": tool.name, "description": tool.description, "parameters": schema}
    if tool.format and tool.format.type == "grammar":
        definition = required(tool.format.definition, f"{param}.format.definition")
        if required(tool.format.syntax, f"{param}.format.syntax") == "regex":
            text["pattern"] = _whole_match(definition)
            fields["strict"] = True
        else:
            text["description"] = f"Must follow this Lark grammar:\n{definition}"
    return fields


def _whole_match(regex: str) -> str:
    """A schema's pattern searches. Flags may only lead a pattern, so they move to the group."""
    flags = _LEADING_FLAGS.match(regex)
    return f"^(?{flags[1]}:{regex[flags.end() :]})$" if flags else f"^(?:{regex})$"


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
