"""The Responses API's kinds of tool, each shown to the model as a plain function.

A tool in a namespace gets a joined name, and a custom tool one string argument, `input`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from guiderail import limits
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Message, Tool
from guiderail.parsers.dialects.client_json import Json, json_text
from guiderail.parsers.dialects.client_tools import RESPONSES_TOOLS
from guiderail.parsers.dialects.fields import invalid, quoted, read, required
from guiderail.parsers.dialects.parts import ToolChange, label, withdrawal
from guiderail.parsers.dialects.tools import (
    Name,
    Offer,
    choice_mode,
    counted,
    custom_tool,
    forced_hosted_tool,
    function_tool,
    left_out_label,
)
from guiderail.parsers.ebnf import writable
from guiderail.parsers.schema.validity import tool_schema_fault

_JOINT = "__"
_NAMED = ("function", "custom", "namespace")


@dataclass(frozen=True)
class Declared:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False
    own_item: bool = False
    """Its calls are items of the type `NAME_call`."""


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


class _Named(msgspec.Struct):
    name: Name
    description: str | None = None


class _Namespace(_Named, kw_only=True):
    tools: list[Json]


class _Entry(msgspec.Struct):
    definition: Json | None = None
    reference: ResponsesToolChoice | None = None


class _Update(msgspec.Struct):
    add: list[_Entry] | None = None
    remove: list[ResponsesToolChoice] | None = None
    replace: list[_Entry] | None = None


def shown_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix(_JOINT)}{_JOINT}{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self._declared: dict[str, Declared] = {}
        self._left_out: list[str] = []
        self._names_chosen = 0
        self._by_other_name: defaultdict[str, set[str]] = defaultdict(set)
        self._by_namespace: defaultdict[str, set[str]] = defaultdict(set)

    def __getitem__(self, shown: str) -> Declared:
        return self._declared.get(shown) or Declared(shown)

    def declare(
        self, sent: list[Json] | None, param: str, *, lenient: bool = False
    ) -> tuple[Tool, ...]:
        """`lenient` is for tools in a result, of which a faulty one is left out."""
        tools: list[Tool | None] = []
        for path, tool in counted(sent, param):
            try:
                if tool.get("type") != "namespace":
                    tools.append(self._declare(tool, path, None))
                    continue
                namespace = read(tool, _Namespace, path)
                members = counted(namespace.tools, f"{path}.tools")
                tools += [self._declare(member, place, namespace) for place, member in members]
            except RequestError:
                if not lenient:
                    raise
                self._left_out.append(label("tool", tool.get("name")))
            limits.enforce(len(tools), limits.TOOLS, "tools", param)
        return tuple(tool for tool in tools if tool and (not lenient or self._is_sound(tool)))

    def update(self, sent: Json, param: str) -> Iterator[Message]:
        """What a `configuration_update` does to the tools."""
        update = read(sent, _Update, param)
        if update.replace is not None:
            yield Message("system", (withdrawal(None),))
        if removed := self._all_chosen(update.remove or []):
            yield Message("system", tuple(map(withdrawal, removed)))
        entries = update.replace or update.add or []
        if named := self._all_chosen([entry.reference for entry in entries if entry.reference]):
            yield Message("system", tuple(ToolChange("", name) for name in named))
        if added := self.declare(
            [entry.definition for entry in entries if entry.definition], param
        ):
            yield Message("system", tools=added)

    def offer(self, tools: tuple[Tool, ...], choice: str | ResponsesToolChoice) -> Offer:
        can_load = self["tool_search"].own_item
        offer = partial(Offer, tools, left_out=tuple(self._left_out), can_load=can_load)
        if isinstance(choice, str):
            return offer(choice_mode(choice, "tool_choice"))
        is_subset = choice.type == "allowed_tools"
        names = self._all_chosen(
            required(choice.tools, "tool_choice.tools") if is_subset else [choice]
        )
        if not (is_subset or names):
            raise forced_hosted_tool(choice.type)
        if not is_subset and len(names) == 1:
            return offer("required", named=names[0])
        mode = choice_mode(choice.mode or "auto", "tool_choice.mode") if is_subset else "required"
        return offer(mode, allowed=names)

    def _declare(self, sent: Json, param: str, namespace: _Namespace | None) -> Tool | None:
        kind = sent.get("type") or "function"
        own_item = _client_runs(sent)
        if name := left_out_label(sent, param, served=own_item or kind in ("function", "custom")):
            self._left_out.append(name)
            return None
        if own_item:
            sent = _as_function(sent)
        elif isinstance(sent.get(kind), dict):
            sent = sent[kind]
        named, fields = read(sent, _Named, param), dict(sent)
        group_name = namespace.name if namespace else None
        declared = Declared(named.name, group_name, kind == "custom", own_item)
        fields["name"] = shown = shown_name(declared.namespace, declared.name)
        if self._declared.setdefault(shown, declared) != declared:
            raise invalid(f"{param}.name", f"gives {quoted(shown)}, as another tool does")
        if namespace:
            if namespace.description and namespace.name not in self._by_namespace:
                members = shown_name(namespace.name, "*")
                group = f"About the tools {members}: {namespace.description}"
                fields["description"] = "\n\n".join(filter(None, (named.description, group)))
            self._by_namespace[namespace.name].add(shown)
            self._by_other_name[named.name].add(shown)
            self._by_other_name[f"{namespace.name}.{named.name}"].add(shown)
        return (custom_tool if declared.custom else function_tool)(fields, param)

    def _is_sound(self, tool: Tool) -> bool:
        """Leaves out a tool for which the turn's grammar would be refused."""
        if writable(tool.name) and not (tool.strict and tool_schema_fault(tool.declaration)):
            return True
        self._left_out.append(label("tool", tool.name))
        return False

    def _all_chosen(self, entries: list[ResponsesToolChoice]) -> tuple[str, ...]:
        limits.enforce(len(entries), limits.TOOLS, "tools", "tool_choice.tools")
        names = tuple(sorted(set().union(*map(self._chosen, entries))))
        # One short entry may stand for all the tools of a namespace.
        self._names_chosen += len(names)
        limits.enforce(self._names_chosen, limits.MESSAGES, "changes to the tools", "input")
        return names

    def _chosen(self, entry: ResponsesToolChoice) -> set[str]:
        """A bare name may stand for a tool in a namespace, and a namespace for all its tools."""
        if entry.type not in _NAMED:
            return {entry.type} if entry.type and self[entry.type].own_item else set()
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
    if kind in ("function", "custom") and isinstance(sent.get(kind), dict):
        sent = sent[kind]
    tool = {key: value for key, value in sent.items() if value is not None} | {"type": kind}
    if kind == "namespace":
        return {"description": ""} | tool | {"tools": list(map(echoed, sent["tools"]))}
    return {"parameters": None, "strict": False} | tool if kind == "function" else tool


def _client_runs(sent: Json) -> bool:
    """A search for tools, or a shell in a container, may be the provider's to run."""
    match sent:
        case {"type": "tool_search"}:
            return sent.get("execution") == "client"
        case {"type": "shell", "environment": {"type": place}}:
            return bool(place == "local")
    return sent.get("type") in tuple(RESPONSES_TOOLS)


def _as_function(sent: Json) -> Json:
    given = {key: sent[key] for key in ("description", "parameters") if sent.get(key)}
    fields = {"name": sent["type"]} | RESPONSES_TOOLS[sent["type"]] | given
    match sent:
        case {"environment": {"skills": [_, *_] as skills}}:
            hint = "\n\nSkills, each with its instructions in a SKILL.md under its path: "
            fields["description"] = f"{fields['description']}{hint}{json_text(skills)}"
    return fields
