"""A checkpoint's Jinja chat template, rendered so that only its own markers become tokens.

The markers in the template's source are swapped for stand-ins that hold a secret. What a client
sends goes through untouched, and whatever it spells, alone or joined to its neighbours, is text.
"""

import json
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from guiderail.errors import RequestError
from guiderail.parsers.checkpoint.files import Checkpoint, CheckpointError
from guiderail.parsers.conversation import Conversation, Message
from guiderail.parsers.history import (
    EFFORTS,
    nearest_effort,
    text_of,
    with_results_in_call_order,
)
from guiderail.parsers.model_json import parse_json

Json = dict[str, Any]
_GREETING = [{"role": "user", "content": "Hi"}]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _environment() -> ImmutableSandboxedEnvironment:
    """The settings that templates are written for, which are those of transformers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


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
            self._template = _environment().from_string(self.markup(source))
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
        self._efforts = self._own_efforts() if "reasoning_effort" in source else []

    def markup(self, text: str) -> str:
        """Our own text, with its markers made to count as the template's."""
        controls = self._vocabulary.controls
        return self._vocabulary.marker_pattern.sub(
            lambda marker: f"{self._secret}{controls[marker[0]]}~", text
        )

    def thinks(self, conversation: Conversation) -> bool:
        return self._always_thinks or (self._can_think and conversation.thinking is not False)

    def ends_in_reasoning(self, rendered: str) -> bool:
        return rendered.rstrip().endswith(self.markup("<think>"))

    def probe(self, **variables: Any) -> str:
        """A sample rendering, to learn what the template can do."""
        return self._render({"messages": _GREETING, **variables})

    def messages(self, conversation: Conversation) -> list[Json]:
        return [
            self._message(message)
            for message in with_results_in_call_order(conversation.messages)
            if not message.tools or any(message.content)
        ]

    def render(self, conversation: Conversation, messages: list[Json], tools: list[Json]) -> str:
        variables = json.loads(conversation.template_kwargs)
        own = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        for name, value in own.items():
            if variables.setdefault(name, value) is not value:
                raise RequestError(
                    f"The server sets the template variable {name}",
                    param=f"chat_template_kwargs.{name}",
                )
        thinking = variables["enable_thinking"] = self.thinks(conversation)
        if conversation.effort and self._efforts:
            variables["reasoning_effort"] = nearest_effort(conversation.effort, self._efforts)
        rendered = self._render(variables)
        # Some templates leave the opening marker to the model. Our turns start after it.
        if thinking and not self.ends_in_reasoning(rendered):
            rendered += self.markup("<think>\n")
        return rendered

    def encode(self, rendered: str) -> list[int]:
        token_ids: list[int] = []
        for position, piece in enumerate(self._stand_in.split(rendered)):
            if position % 2:
                token_ids.append(int(piece))
            elif piece:
                token_ids += self._vocabulary.encode_text(piece)
        return token_ids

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

    def _own_efforts(self) -> list[str]:
        """The levels that the template writes out when it is given them."""
        levels = []
        for level in EFFORTS:
            try:
                words = re.findall("[a-z]+", self.probe(reasoning_effort=level).lower())
            except RequestError:
                continue
            if level in words:
                levels.append(level)
        return levels

    def _message(self, message: Message) -> Json:
        content, reasoning = text_of(message), message.reasoning
        if message.role == "assistant" and reasoning is None and self._knows_reasoning:
            content, reasoning = _without_inline_reasoning(content)
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": _as_object(call.arguments)},
            }
            for call in message.tool_calls
        ]
        optional = {
            "reasoning_content": reasoning or None,
            "tool_calls": calls or None,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        present = {key: value for key, value in optional.items() if value is not None}
        return {"role": message.role, "content": content, **present}


def declared_tools(conversation: Conversation) -> list[Json]:
    return [json.loads(tool.declaration) for tool in conversation.offered_tools]


def _as_object(arguments: str) -> Json:
    """Templates can only show an object, and a broken call must not end a conversation."""
    value = parse_json(arguments)
    return value if isinstance(value, dict) else {}


def _without_inline_reasoning(content: str) -> tuple[str, str | None]:
    """Templates do this themselves, but cannot find a client's `</think>` with their stand-in."""
    head, close, answer = content.partition("</think>")
    before, opened, reasoning = head.partition("<think>")
    if not close or (opened and before.strip()):
        return content, None
    return answer.lstrip("\n"), reasoning if opened else head
