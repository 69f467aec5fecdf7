"""A checkpoint's Jinja chat template, rendered so that only its own markers become tokens.

The markers in the template's source are swapped for stand-ins that hold a secret. What a client
sends goes through untouched, and whatever it spells, alone or joined to its neighbours, is text.
"""

import json
import re
import secrets
from array import array
from collections.abc import Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import loopcontrols
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from guiderail.errors import RequestError
from guiderail.parsers.checkpoint.files import Checkpoint, CheckpointError
from guiderail.parsers.conversation import Conversation, Message, Tool, ToolCall
from guiderail.parsers.history import EFFORTS, nearest_effort, text_of, with_results_in_call_order
from guiderail.parsers.model_json import parse_json

Json = dict[str, Any]
SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "declared_tool", "description": "", "parameters": {"properties": {}}},
}
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS: dict[type, set[str]] = {
    str: {"strip", "lstrip", "rstrip", "split", "startswith", "endswith"},
    dict: {"items", "get"},
    LoopContext: {"index", "index0", "first", "last", "previtem", "nextitem"},
}
_PLAIN_VALUES = (int, bool, str)
_PAGE_CHARACTERS = 16_384
_GREETING = [{"role": "user", "content": "Hi"}]
_LATER_TOOLS = "From here on you may also call these tools, in the same way:\n<tools>\n{}\n</tools>"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds a message's field only after an exception, which is half of a rendering."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and type(value := getattr(obj, attribute, None)) in _PLAIN_VALUES:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A method of a string or a dict has none of the marks that Jinja would look for."""
        if type(obj) is BuiltinMethodType and obj.__name__ in _HARMLESS.get(type(obj.__self__), ()):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)


# The settings that templates are written for, which are those of transformers.
_ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._vocabulary = checkpoint.vocabulary
        # Digits pass unchanged through filters such as `upper` and `tojson`.
        self._secret = f"~{secrets.randbits(128)}~"
        self._stand_in = re.compile(rf"{self._secret}(\d+)~")
        source = checkpoint.chat_template()
        named = checkpoint.named_tokens()
        self._named_tokens = {key: self.markup(token) for key, token in named.items()}
        self._knows_reasoning = "</think>" in source and "</think>" in self._vocabulary.controls
        # These tags only mark what training learns from.
        source = re.sub(r"(\{%-?)\s*generation\s*(-?%\})", r"\1 if true \2", source)
        source = re.sub(r"(\{%-?)\s*endgeneration\s*(-?%\})", r"\1 endif \2", source)
        try:
            self._template = _ENVIRONMENT.from_string(self.markup(source))
            thinking = self.probe(enable_thinking=True)
            direct = self.probe(enable_thinking=False)
        except (TemplateError, RequestError) as error:
            raise CheckpointError(
                f"Cannot use the template of {checkpoint.source}: {error}"
            ) from error
        if any(self._vocabulary.marker_pattern.search(text) for text in (thinking, direct)):
            raise CheckpointError(
                f"The template of {checkpoint.source} builds markers from parts, "
                "so they cannot be told from a client's text"
            )
        self._always_thinks = self._knows_reasoning and self.ends_in_reasoning(direct)
        self._can_think = self._knows_reasoning and (self._always_thinks or thinking != direct)
        self._efforts = [*filter(self._writes_out, EFFORTS)] if "reasoning_effort" in source else []
        later = self.shown(messages=[*_GREETING, {"role": "system", "content": "later_text"}])
        self._later_system_role = "system" if "later_text" in later else "user"
        self._round_system_text = self._frame_of_tools()

    def markup(self, text: str) -> str:
        """Our own text, with its markers made to count as the template's."""
        controls = self._vocabulary.controls
        return self._vocabulary.marker_pattern.sub(
            lambda marker: f"{self._secret}{controls[marker[0]]}~", text
        )

    def thinks(self, conversation: Conversation) -> bool:
        return conversation.prefill != "answer" and self._may_think(conversation)

    def ends_in_reasoning(self, rendered: str) -> bool:
        return rendered.rstrip().endswith(self.markup("<think>"))

    def probe(self, **variables: Any) -> str:
        """A sample rendering, to learn what the template can do."""
        return self._render({"messages": _GREETING, **variables})

    def shown(self, **variables: Any) -> str:
        """As `probe`, but a template that refuses the sample shows nothing."""
        try:
            return self.probe(**variables)
        except RequestError:
            return ""

    def messages(self, conversation: Conversation) -> list[Json]:
        """A tool that comes later is declared in its place, so that the top stays as it was."""
        at_top = {tool.declaration for tool in self._tools_at_top(conversation)}
        knows_calls = bool(at_top)
        messages: list[Json] = []
        for message in with_results_in_call_order(conversation.history):
            loaded = message.tools
            later = loaded and [t.declaration for t in loaded if t.declaration not in at_top]
            if loaded and not later and not any(message.content):
                continue
            shown = self._message(message)
            if later:
                # The first tools come with the template's own words on how to write a call.
                declared = (
                    _LATER_TOOLS.format("\n".join(later))
                    if knows_calls
                    else self._tools_text(list(map(json.loads, later)))
                )
                knows_calls = True
                shown["content"] = f"{declared}\n\n{shown['content']}".rstrip("\n")
            if messages and message.role == "system":
                shown["role"] = self._later_system_role
            messages.append(shown)
        return messages

    def tools(self, conversation: Conversation) -> list[Json]:
        """Those that the template itself declares."""
        return [json.loads(tool.declaration) for tool in self._tools_at_top(conversation)]

    def render(self, conversation: Conversation, messages: list[Json], tools: list[Json]) -> str:
        variables = json.loads(conversation.template_kwargs)
        own = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        for name, value in own.items():
            if variables.setdefault(name, value) is not value:
                raise RequestError(
                    f"The server sets the template variable {name}",
                    param=f"chat_template_kwargs.{name}",
                )
        if "clear_thinking" in variables:  # Qwen's templates have their own word for it.
            variables["preserve_thinking"] = not variables["clear_thinking"]
        begun = self._message(conversation.messages[-1]) if conversation.prefill else {}
        thought = begun.get("reasoning_content", "")
        thinking = self._may_think(conversation) if thought else self.thinks(conversation)
        thinking = variables["enable_thinking"] = thinking or self._always_thinks
        if conversation.effort and self._efforts:
            variables["reasoning_effort"] = nearest_effort(conversation.effort, self._efforts)
        rendered = self._render(variables)
        # Some templates leave the opening marker to the model. Our turns start after it.
        if thinking and not self.ends_in_reasoning(rendered):
            rendered += self.markup("<think>\n")
        if thinking:
            rendered += thought + ("" if self.thinks(conversation) else self.markup("</think>"))
        return rendered + str(begun.get("content", ""))

    def encode(self, rendered: str) -> list[int]:
        return self.packed(rendered).tolist()

    def packed(self, rendered: str) -> "array[int]":
        """Cut at markers into pages, which the conversation's next turn will mostly repeat."""
        token_ids, start = array("I"), 0
        while cut := self._stand_in.search(rendered, start + _PAGE_CHARACTERS):
            token_ids += self._vocabulary.remembered(rendered[start : cut.start()], self._ids_of)
            start = cut.start()
        token_ids += self._ids_of(rendered[start:])
        return token_ids

    def _ids_of(self, page: str) -> "array[int]":
        return self._vocabulary.encode_split(self._stand_in.split(page), int)

    def _render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(
                {"add_generation_prompt": True, **self._named_tokens, **variables}
            )
        except Exception as error:  # a template can raise whatever Python can
            reason = self._stand_in.sub(
                lambda found: self._vocabulary.decode([int(found[1])]), str(error)
            )
            raise RequestError(
                f"The model's chat template refuses this conversation: {reason}", param="messages"
            ) from None

    def _may_think(self, conversation: Conversation) -> bool:
        return self._always_thinks or (self._can_think and conversation.thinking is not False)

    def _tools_at_top(self, conversation: Conversation) -> list[Tool]:
        """Late ones go there if it has no others, and only the top can say how to write a call."""
        tools = [tool for tool in conversation.tools if not tool.deferred]
        begun = False
        for message in conversation.messages:
            begun = begun or message.role != "system"
            if begun and (tools or self._round_system_text):
                break
            tools += message.tools
        return list({tool.name: tool for tool in tools}.values())

    def _frame_of_tools(self) -> tuple[str, str] | None:
        """What stands before and after a system message, if tools are declared as one."""
        spoken = self.shown(messages=[{"role": "system", "content": "system_text"}, *_GREETING])
        declared = self.shown(tools=[SAMPLE_TOOL])
        before, _, after = spoken.partition("system_text")
        text = declared.removeprefix(before).removesuffix(after)
        is_framed = after and declared == before + text + after
        return (before, after) if is_framed and "declared_tool" in text else None

    def _tools_text(self, tools: list[Json]) -> str:
        assert self._round_system_text
        before, after = self._round_system_text
        return self.probe(tools=tools).removeprefix(before).removesuffix(after)

    def _writes_out(self, effort: str) -> bool:
        return effort in re.findall("[a-z]+", self.shown(reasoning_effort=effort).lower())

    def _message(self, message: Message) -> Json:
        content, reasoning = text_of(message), message.reasoning
        if message.role == "assistant" and reasoning is None and self._knows_reasoning:
            content, reasoning = _without_inline_reasoning(content)
        shown: Json = {"role": message.role, "content": content}
        if reasoning:
            shown["reasoning_content"] = reasoning
        if message.tool_calls:
            shown["tool_calls"] = list(map(_call, message.tool_calls))
        if message.tool_call_id is not None:
            shown["tool_call_id"] = message.tool_call_id
        if message.name is not None:
            shown["name"] = message.name
        return shown


def _call(call: ToolCall) -> Json:
    """Templates can only show an object, and a broken call must not end a conversation."""
    value = parse_json(call.arguments)
    function = {"name": call.name, "arguments": value if isinstance(value, dict) else {}}
    return {"id": call.id, "type": "function", "function": function}


def _without_inline_reasoning(content: str) -> tuple[str, str | None]:
    """Templates do this themselves, but cannot find a client's `</think>` with their stand-in."""
    head, close, answer = content.partition("</think>")
    before, opened, reasoning = head.partition("<think>")
    if not close or (opened and before.strip()):
        return content, None
    return answer.lstrip("\n"), reasoning if opened else head
