"""What a client asked for, whatever dialect it spoke.

These cross from the ingress to the preprocessor, so they grow only at the end, by fields with
defaults. A client's JSON travels as text: that keeps its key order and its large integers, and
serves as a cache key.
"""

import json
from typing import Any, Literal

import msgspec

from guiderail.grammar_cache.constraint import ConstraintType

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]


class Tool(msgspec.Struct, frozen=True, array_like=True):
    name: str
    declaration: str
    """The whole tool as JSON in the chat API's shape, with the keys as sent and none added."""
    strict: bool = False
    param: str = "tools"
    """Where the request declared it, for errors."""
    deferred: bool = False
    """It may be called, but is shown only where a message loads it."""
    input_grammar: tuple[str, str] | None = None
    """The syntax (`lark` or `regex`) and the definition that bind a custom tool's `input`."""

    def parameters(self) -> Any:
        """The schema of the arguments as sent, valid or not; None where there is none."""
        return json.loads(self.declaration)["function"].get("parameters")


class ToolCall(msgspec.Struct, frozen=True, array_like=True):
    id: str
    name: str
    arguments: str
    """As the client sent them, which may not be JSON."""


class Image(msgspec.Struct, frozen=True, array_like=True):
    data: bytes
    """An encoded image file."""
    param: str = "messages"


class Message(msgspec.Struct, frozen=True, array_like=True):
    role: Role
    content: tuple[str | Image, ...] = ()
    reasoning: str | None = None
    """None: not said, so it may stand inline in the content. Empty: there was none."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    tools: tuple[Tool, ...] = ()


class AnswerFormat(msgspec.Struct, frozen=True, array_like=True):
    """A client's own constraint. It binds the answer, not the reasoning or the calls."""

    type: ConstraintType
    spec: str
    param: str
    response_format: Literal["json_object", "json_schema"] | None = None
    """Set when it came as a response format, which some families show in the prompt."""


class Conversation(msgspec.Struct, frozen=True, array_like=True, tag="chat"):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    """The request's own. `offered_tools` adds those on messages."""
    tool_choice: ToolChoice = "auto"
    named_tool: str | None = None
    """The one tool that must be called; `tool_choice` is then `required`."""
    allowed_tools: tuple[str, ...] | None = None
    """Narrows what may be called, and leaves the prompt as it is."""
    parallel_tool_calls: bool = True
    answer: AnswerFormat | None = None
    """Moot when `tool_choice` is `required`."""
    thinking: bool | None = None
    """None leaves it to the model."""
    effort: str | None = None
    """minimal, low, medium, high, xhigh or max. A family takes its nearest level."""
    template_kwargs: str = "{}"
    """A JSON object of further template variables, without those that decide thinking."""
    prefill: Literal["reasoning", "answer"] | None = None
    """Where the turn goes on, if the last message is its start."""
    left_out: tuple[str, ...] = ()
    """As `Prompt.left_out`, so far."""
    refusable: bool = True
    """Whether what the user has just attached may be refused. If not, it becomes a note too."""

    @property
    def history(self) -> tuple[Message, ...]:
        """The messages before the turn that is asked for."""
        return self.messages[:-1] if self.prefill else self.messages

    @property
    def is_constrained(self) -> bool:
        return self.answer is not None and self.tool_choice != "required"

    @property
    def offered_tools(self) -> tuple[Tool, ...]:
        """The one effective tool list. A later declaration of a name replaces an earlier one."""
        declared = [*self.tools, *(tool for message in self.messages for tool in message.tools)]
        return tuple({tool.name: tool for tool in declared}.values())

    def terms(self) -> "Conversation":
        """All that a grammar or a parser depends on, which leaves out the history."""
        return msgspec.structs.replace(self, messages=(), tools=self.offered_tools, left_out=())

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        """The tools that this turn may call."""
        if self.tool_choice == "none":
            return ()
        names = self.allowed_tools if self.named_tool is None else (self.named_tool,)
        if names is None:
            return self.offered_tools
        wanted = set(names)
        return tuple(tool for tool in self.offered_tools if tool.name in wanted)


class PlainPrompt(msgspec.Struct, frozen=True, array_like=True, tag="plain"):
    """Text or token ids to go on from, with no chat format round them."""

    content: str | tuple[int, ...]
    answer: AnswerFormat | None = None
