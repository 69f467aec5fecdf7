"""A RequestError in OpenAI's words and in Anthropic's."""

import re
from typing import Literal, TypedDict

from guiderail.errors import RequestError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class ErrorObject(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: ErrorObject


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: ErrorObject


def openai_error(error: RequestError) -> OpenAIError:
    return {"error": _error_object(error, error.message, _type(error.status, "server_error"))}


def anthropic_error(error: RequestError) -> AnthropicError:
    kind = _ANTHROPIC_TYPES.get(error.status) or _type(error.status, "api_error")
    lead = ""
    if error.code == "context_length_exceeded":
        # By these words Claude Code knows to compact, and by the numbers how much must go.
        counts = re.search(r"(\d+) tokens\D+(\d+) tokens", error.message)
        excess = counts.expand(r"\2 tokens > \1 maximum. ") if counts else ""
        lead = f"prompt is too long: {excess}"
    return {"type": "error", "error": _error_object(error, lead + error.message, kind)}


def _type(status: int, our_fault: str) -> str:
    return _TYPES.get(status, our_fault if status >= 500 else "invalid_request_error")


def _error_object(error: RequestError, message: str, kind: str) -> ErrorObject:
    return {"message": message, "type": kind, "param": error.param, "code": error.code}
