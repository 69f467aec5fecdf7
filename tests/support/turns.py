"""Builds requests, and folds a parser's events into what a client would get."""

import json
from dataclasses import dataclass, field

from guiderail.parsers.dialects.chat.decoder import decode_chat
from guiderail.parsers.events import CallArguments, CallEnd, CallStart, Reasoning, Text


def conversation_of(request):
    messages = [{"role": "user", "content": "Go."}]
    return decode_chat({"model": "m", "messages": messages} | request).generation.prompts[0]


def asking(*tools, thinking=False, **fields):
    kwargs = {"enable_thinking": thinking}
    return conversation_of({"tools": list(tools), "chat_template_kwargs": kwargs} | fields)


def function(name, **properties):
    """Each property is a type's name or a schema."""
    schemas = {
        key: {"type": value} if isinstance(value, str) else value
        for key, value in properties.items()
    }
    parameters = {"type": "object", "properties": schemas}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def xtml(shorthand):
    """`«x»` opens a K3 element and `«/x»` closes it."""
    return shorthand.replace("«/", "<|close|>").replace("«", "<|open|>").replace("»", "<|sep|>")


@dataclass
class Turn:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    """The name and arguments, as text, of each finished call."""
    unfinished: tuple | None = None
    reasoning_tokens: int = 0

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def take(self, events):
        for event in events:
            assert getattr(event, "text", "not empty")
            assert getattr(event, "index", len(self.calls)) == len(self.calls)
            match event:
                case Reasoning(text):
                    self.reasoning += text
                case Text(text):
                    self.content += text
                case CallStart(_, call_id, name):
                    assert call_id and name and self.unfinished is None
                    self.unfinished = (name, "")
                case CallArguments(_, text):
                    self.unfinished = (self.unfinished[0], self.unfinished[1] + text)
                case CallEnd():
                    self.calls.append(self.unfinished)
                    self.unfinished = None
        return self


def read_turn(family, conversation, output, *, cut=False, sizes=None):
    """`output` is token ids or text with markers; `sizes` gives the size of each chunk in turn."""
    vocabulary = family.vocabulary
    token_ids = vocabulary.encode_markup(output) if isinstance(output, str) else list(output)
    if not cut:
        token_ids.append(vocabulary.table.stop_ids[0])
    parser, turn, start = family.parser(conversation), Turn(), 0
    while start < len(token_ids):
        size = next(sizes) if sizes else len(token_ids)
        turn.take(parser.feed(token_ids[start : start + size]))
        start += size
    turn.take(parser.finish(cut=cut))
    turn.reasoning_tokens = parser.reasoning_tokens
    return turn
