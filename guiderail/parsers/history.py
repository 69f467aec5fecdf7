"""Readings of a conversation that every family's prompt needs."""

import hashlib
import io
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from operator import attrgetter

from cachetools import LRUCache, cached
from msgspec.structs import replace

from guiderail.errors import RequestError
from guiderail.parsers.conversation import Conversation, Image, Message

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
UNNAMED_TOOL = "unknown"
"""Stands for the tool of a call with no name, and of a result with no call."""

_Places = dict[str | None, deque[tuple[int, str]]]
"""By id, the place and the name of each call that has it."""


def nearest_effort(effort: str, levels: Sequence[str]) -> str:
    """The nearest of a model's own levels; of two as near, the higher."""
    if effort not in EFFORTS:
        raise RequestError(
            f"The reasoning effort must be one of {', '.join(EFFORTS)}", param="reasoning_effort"
        )
    wanted = EFFORTS.index(effort)
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted - 0.25))


def image_refusal(image: Image) -> RequestError:
    return RequestError("This model takes text only, and cannot be shown images", param=image.param)


def note(what: str) -> str:
    return f"[The {what} that was here is left out: you cannot be shown it.]"


def newest_from_user(messages: Sequence[Message]) -> int | None:
    """The index of the one message that may be refused for what it holds.

    Beside tools' results there is none: agents send what a tool returned as the user's, too.
    """
    newest = None
    for index in reversed(range(len(messages))):
        role = messages[index].role
        if role == "tool":
            return None
        if role == "assistant":
            break
        if role == "user" and newest is None:
            newest = index
    return newest


def with_unreadable_images_noted(conversation: Conversation, *, takes_images: bool) -> Conversation:
    messages, left_out = list(conversation.messages), conversation.left_out
    newest = newest_from_user(messages) if conversation.refusable else None

    def unreadable(part: str | Image) -> bool:
        return isinstance(part, Image) and not (takes_images and _decodes(part.data))

    for index, message in enumerate(messages):
        if index != newest and any(map(unreadable, message.content)):
            content = tuple(note("image") if unreadable(part) else part for part in message.content)
            messages[index] = replace(message, content=content)
            left_out += () if "image" in left_out else ("image",)
    return replace(conversation, messages=tuple(messages), left_out=left_out)


@cached(LRUCache(16_384), key=lambda data: hashlib.sha256(data).digest(), lock=threading.Lock())
def _decodes(data: bytes) -> bool:
    """A file that was cut short has a sound header, and an engine would refuse it at every turn."""
    from PIL import Image as Pillow

    try:
        with Pillow.open(io.BytesIO(data)) as image:
            image.load()
    except Exception:  # Each of Pillow's readers fails in its own way.
        return False
    return True


def text_of(message: Message) -> str:
    """The content for a model that takes no images."""
    texts = []
    for part in message.content:
        if isinstance(part, Image):
            raise image_refusal(part)
        texts.append(part)
    return ("\n" if message.role == "tool" else "").join(texts)


def with_results_in_call_order(messages: Sequence[Message]) -> list[Message]:
    """No format shows call ids, so only its position tells which call a result answers.

    A run of results whose ids all match earlier calls is sorted and named after them. Any other run
    stays as it was sent.
    """
    ordered: list[Message] = []
    # Providers reuse ids: the latest turn's count, and its results take equal ones in turn.
    places: _Places = {}
    serials = count()
    for role, group in groupby(messages, key=attrgetter("role")):
        run = list(group)
        if role == "assistant":
            run = list(_whole_turns(run)) if len(run) > 1 else run
            for message in run:
                latest: _Places = {}
                for call in message.tool_calls:
                    latest.setdefault(call.id, deque()).append((next(serials), call.name))
                places |= latest
        elif role == "tool":
            run = _named_in_order(run, places)
        ordered += run
    return ordered


def _named_in_order(results: list[Message], places: _Places) -> list[Message]:
    for result in results:
        if result.tool_call_id not in places:
            return results
    placed: list[tuple[int, int, Message]] = []
    for result in results:
        left = places[result.tool_call_id]
        place, name = left.popleft() if len(left) > 1 else left[0]
        placed.append((place, len(placed), replace(result, name=name)))
    return [result for _, _, result in sorted(placed)]


def _whole_turns(assistants: Sequence[Message]) -> Iterator[Message]:
    """Clients may store one turn as several messages: its reasoning, its text, each call."""
    for name, group in groupby(assistants, key=attrgetter("name")):
        run = list(group)
        if len(run) == 1 or not any(map(_is_part_of_turn, run)):
            yield from run
            continue
        thoughts = [message.reasoning for message in run if message.reasoning is not None]
        yield Message(
            "assistant",
            tuple(part for message in run for part in message.content),
            "".join(thoughts) if thoughts else None,
            tuple(call for message in run for call in message.tool_calls),
            name=name,
        )


def _is_part_of_turn(message: Message) -> bool:
    return bool(message.tool_calls or (message.reasoning and not any(message.content)))
