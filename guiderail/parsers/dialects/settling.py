"""Settles what a dialect read of a history: its notes, its late tools and its old reasoning."""

import math
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from guiderail import limits
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Image, Message, Tool
from guiderail.parsers.dialects.images import Images
from guiderail.parsers.dialects.parts import Note, ToolChange
from guiderail.parsers.history import newest_from_user

# Past the limit, old images go in batches, so that most turns still extend the last one's prompt.
_IMAGES_GIVEN_UP_AT_ONCE = limits.IMAGES // 4


def with_notes_settled(
    messages: Sequence[Message], *, refusable: bool
) -> tuple[list[Message], list[str]]:
    """Loads images, the newest first. Also gives the labels of what stays a note."""
    settled, newest = list(messages), newest_from_user(messages) if refusable else None
    sent = sum(isinstance(part, Note) and bool(part.load) for m in messages for part in m.content)
    batches = max(0, math.ceil((sent - limits.IMAGES) / _IMAGES_GIVEN_UP_AT_ONCE))
    room = sent - batches * _IMAGES_GIVEN_UP_AT_ONCE
    images, left_out = Images(), []

    def settle(part: str | Image, is_newest: bool) -> str | Image:
        nonlocal room
        if not isinstance(part, Note):
            return str(part) if isinstance(part, str) else part
        try:
            if part.load and (room > 0 or is_newest):
                room -= 1
                return part.load(images)
            if part.refusal:
                raise part.refusal
        except RequestError:
            if is_newest:
                raise
        left_out.append(part.label)
        return str(part)

    for index in reversed(range(len(settled))):
        content = settled[index].content
        if any(type(part) is not str for part in content):
            content = tuple(settle(part, index == newest) for part in content)
            settled[index] = replace(settled[index], content=content)
    return settled, left_out


def with_tools_loaded(
    messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[list[Message], set[str]]:
    """Declares each late tool where it is loaded, after any run of results that this is in.

    Also gives the names of the tools that are withdrawn at the end.
    """
    kinds = {type(part) for message in messages for part in message.content}
    if ToolChange not in kinds and not any(message.tools for message in messages):
        return list(messages), set()
    known = {tool.name: tool for tool in tools}
    shown = {tool.declaration for tool in tools if not tool.deferred}
    withdrawn: set[str] = set()
    placed: list[Message] = []
    for _, run in groupby(messages, key=lambda message: message.role == "tool" or id(message)):
        loaded: dict[str, Tool] = {}
        for message in run:
            changes = [part for part in message.content if isinstance(part, ToolChange)]
            for change in changes:
                if not change.loads:
                    withdrawn.update([change.name] if change.name else known)
                elif change.name in known:
                    loaded[change.name] = known[change.name]
            if message.tools:
                declared = {tool.name: tool for tool in message.tools}
                known |= declared
                limits.enforce(len(known), limits.TOOLS, "tools", "tools")
                if message.role == "system":
                    shown.update(tool.declaration for tool in message.tools)
                    withdrawn -= declared.keys()
                else:
                    loaded |= declared
                    message = replace(message, tools=())
            if not (changes and message.role == "system" and not any(message.content)):
                placed.append(message)
        if restored := sorted(withdrawn & loaded.keys()):
            withdrawn -= loaded.keys()
            placed.append(Message("system", (f"Available again: {', '.join(restored)}.",)))
        if fresh := tuple(tool for tool in loaded.values() if tool.declaration not in shown):
            shown.update(tool.declaration for tool in fresh)
            placed.append(Message("system", tools=fresh))
    return placed, withdrawn


def with_reasoning_of_last(turns: int, messages: Sequence[Message]) -> list[Message]:
    """A turn is all that the model does between two user messages. One under way keeps its own."""
    kept, in_turn, finished = [], False, False
    for message in reversed(messages):
        if message.role == "user":
            in_turn, finished = False, True
        elif message.role == "assistant":
            turns, in_turn = turns - (not in_turn), True
            if finished and turns < 0 and message.reasoning:
                message = replace(message, reasoning="")
        kept.append(message)
    return kept[::-1]
