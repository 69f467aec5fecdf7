"""Readings of a conversation that every family's prompt needs."""

from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from guiderail.errors import RequestError
from guiderail.parsers.conversation import Image, Message, ToolCall

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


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

    A run of results whose ids all match calls is sorted and named after them. Any other run stays
    as it was sent.
    """
    ordered: list[Message] = []
    calls: Sequence[ToolCall] = ()
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "assistant":
            calls = run[-1].tool_calls
        ordered += _paired(run, calls) if role == "tool" else run
    return ordered


def _paired(results: list[Message], calls: Sequence[ToolCall]) -> list[Message]:
    # Some providers give parallel calls one id; the results then take them in turn.
    positions: dict[str | None, list[int]] = {}
    for position in reversed(range(len(calls))):
        positions.setdefault(calls[position].id, []).append(position)
    placed = []
    for result in results:
        candidates = positions.get(result.tool_call_id)
        if candidates is None:
            return results
        placed.append((candidates.pop() if len(candidates) > 1 else candidates[0], result))
    placed.sort(key=lambda pair: pair[0])
    return [replace(result, name=calls[position].name) for position, result in placed]
