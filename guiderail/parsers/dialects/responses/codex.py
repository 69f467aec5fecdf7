"""How Codex is told that the context is full.

It compacts only when a completed response counts more tokens than the context that it believes in.
An error ends its turn, and every later one meets the same error.
"""

import secrets
from collections.abc import Sequence

from guiderail.errors import RequestError
from guiderail.parsers.conversation import Message
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import event_frame
from guiderail.parsers.model_json import parse_json

FULL_CONTEXT_TOKENS = 10_000_000
"""Above any context. It stands in `total_tokens` alone, which Codex does not count as spent."""


def codex_can_compact(client_metadata: object, messages: Sequence[Message]) -> bool:
    """Not while it compacts, nor if that would free nothing: it would start over for ever."""
    sent = client_metadata.get("x-codex-turn-metadata") if isinstance(client_metadata, dict) else ""
    about = parse_json(sent) if isinstance(sent, str) else None
    is_turn = isinstance(about, dict) and about.get("request_kind") == "turn"
    return is_turn and any(message.role == "assistant" for message in messages)


def as_full_context(response: Json) -> Json:
    usage = response["usage"] | {"total_tokens": FULL_CONTEXT_TOKENS}
    ending = {"status": "completed", "incomplete_details": None, "end_turn": False}
    return response | ending | {"usage": usage}


def streamed_overflow(error: RequestError) -> bytes | None:
    if error.code != "context_length_exceeded":
        return None
    begun = {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "output": []}
    ended = as_full_context(begun | {"usage": {"input_tokens": 0, "output_tokens": 0}})
    created = {"type": "response.created", "sequence_number": 0, "response": begun}
    completed = {"type": "response.completed", "sequence_number": 1, "response": ended}
    return event_frame(created) + event_frame(completed)
