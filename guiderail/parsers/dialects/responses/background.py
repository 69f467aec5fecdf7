"""What is said of a background response from its stored form alone, with no run at hand."""

from typing import Annotated, Any

import msgspec

from guiderail.errors import RequestError
from guiderail.parsers.dialects.encoding import event_frame, to_json
from guiderail.parsers.dialects.responses.encoder import error_fields

FINISHED = ("completed", "incomplete")
"""Such a response has its output, and can be continued."""


class RetrieveQuery(msgspec.Struct):
    stream: bool = False
    starting_after: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 48)] | None = None


class _Error(msgspec.Struct):
    code: str
    message: str


class _Ended(msgspec.Struct):
    status: str
    error: _Error | None


def stored_error(error: RequestError) -> bytes:
    """The API has few codes for a response that failed."""
    code = "invalid_prompt" if error.status == 400 else "server_error"
    return to_json(_Error(code, error.message))


def as_it_stands(queued: bytes, status: str, error: bytes | None) -> bytes:
    fields = msgspec.json.decode(queued, type=dict[str, msgspec.Raw])
    return to_json({**fields, "status": status, "error": msgspec.Raw(error or b"null")})


def last_frames(response: bytes, first: int) -> list[bytes]:
    """The API has no event for `cancelled`, and without any the stream would look cut off."""
    ended = msgspec.json.decode(response, type=_Ended)
    kind = "incomplete" if ended.status == "cancelled" else ended.status
    frames = []
    if said := ended.error:
        status = 400 if said.code == "invalid_prompt" else 500
        frames.append(error_frame(RequestError(said.message, code=said.code, status=status), first))
    number = first + len(frames)
    return [*frames, _frame(f"response.{kind}", number, response=msgspec.Raw(response))]


def error_frame(error: RequestError, number: int) -> bytes:
    return _frame("error", number, **error_fields(error))


def _frame(kind: str, number: int, **fields: Any) -> bytes:
    return event_frame({"type": kind, "sequence_number": number, **fields})
