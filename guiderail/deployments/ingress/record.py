"""The one record of a request. Its log line, metrics, spans and arm statistics all come from it.

It holds no text of a client's but the request's id: no prompt, no session's name, and no error
message, which may quote either.
"""

import hashlib
import re
import time
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from guiderail.errors import OVER_QUOTA, RequestError

CLIENT_GONE = 499
FAULTS = ("error", "unavailable")

Outcome = Literal["ok", "cancelled", "refused", "overloaded", "unavailable", "error"]
Cut = Literal["error", "slow_reader"]
Placing = Literal["weighted", "pinned", "fallback"]

_FIELD_PATH = re.compile(r"[\w.\[\]-]{1,100}", re.ASCII)
_REASONS = {404: "not_found", 405: "method_not_allowed", 415: "unsupported_encoding"}


class Phase(msgspec.Struct, gc=False):
    name: str
    """`reading`, `elsewhere` (before the last takeover), or a field of `Seconds`."""
    start_s: float
    seconds: float
    replica: str | None = None


class Tokens(msgspec.Struct, gc=False):
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    sources: dict[str, int] = {}
    """The prompt's, by `PROMPT_SOURCES`. Empty before a first token."""


class Seconds(msgspec.Struct, gc=False):
    total: float = 0.0
    first_token: float | None = None
    generation: float = 0.0
    """From the first token to the last, times the choices."""
    preparation: float = 0.0
    compile: float = 0.0
    queue: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0


class Record(msgspec.Struct):
    """Stored, so it grows only by fields with defaults."""

    request_id: str = ""
    response_id: str | None = None
    started: float = msgspec.field(default_factory=time.time)
    endpoint: str | None = None
    tenant: str | None = None
    conversation: str | None = None
    route: str | None = None
    """For a model that was asked for by name or alias, its name."""
    arm: str | None = None
    """The model that served it, or that would have."""
    revision: str | None = None
    placing: Placing | None = None
    own_arm: str | None = None
    """After a fallback, the arm that could not serve."""
    outcome: Outcome = "ok"
    status: int = 200
    """Of its error, also one that was sent inside a stream."""
    reason: str | None = None
    param: str | None = None
    reached_arm: bool = False
    """Whether the arm had a say. Every arm would have got the same refusal before that."""
    constraint: str | None = None
    choices: int = 0
    finish_reasons: list[str] = []
    replicas: list[str] = []
    tokens: Tokens = msgspec.field(default_factory=Tokens)
    seconds: Seconds = msgspec.field(default_factory=Seconds)
    resumes: int = 0
    pauses: int = 0
    """In the last engine of each choice: for another tenant, or for want of KV."""
    takeovers: int = 0
    calls: int = 0
    misfit_calls: int = 0
    answers: int = 0
    misfit_answers: int = 0
    moves: list[str] = []
    prefills: list[str] = []
    left_out: list[str] = []
    timeline: list[Phase] = []
    """Of the first choice, as the phases in `seconds` are."""
    cut: Cut | None = None
    """Why its stream ended early, unless its client left."""

    def fail(self, error: BaseException) -> None:
        """The first failure stands."""
        if self.status != 200:
            return
        if not isinstance(error, RequestError):
            error = RequestError("", code="internal_error", status=500)
        self.status, self.outcome = error.status, _outcome(error)
        self.reason = error.code or _REASONS.get(error.status, "invalid_request")
        self.param = error.param if _FIELD_PATH.fullmatch(error.param or "") else None

    def cancel(self) -> None:
        self.fail(RequestError("", code="client_gone", status=CLIENT_GONE))


@dataclass
class Entry:
    """A request that is under way. It is plain data, so it can move to another ingress."""

    request_id: str = ""
    route: str | None = None
    started_at: float = field(default_factory=time.monotonic)
    record: Record = field(default_factory=Record)
    owner: str | None = None
    """As for stored responses. None for a request without a valid key."""
    traceparent: str | None = None
    tracestate: str | None = None
    holds: int = 0
    """Its HTTP request, its run and a background response's writer each have one, and
    it ends with the last."""

    def take_over(self) -> None:
        """From another ingress, whose holds and clock mean nothing here."""
        self.holds, self.started_at = 0, time.monotonic() - (time.time() - self.record.started)


def conversation_id(owner: str | None, name: str) -> str:
    """Two owners who choose one name have two conversations."""
    text = f"{owner}\n{name}".encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=12).hexdigest()


def _outcome(error: RequestError) -> Outcome:
    if error.status == CLIENT_GONE:
        return "cancelled"
    if error.status >= 500:
        return "unavailable" if error.status == 503 else "error"
    is_full = error.status == 429 and error.code != OVER_QUOTA
    return "overloaded" if is_full else "refused"
