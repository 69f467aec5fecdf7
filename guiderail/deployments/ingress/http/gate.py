"""What every request passes through: its id, its key, and the one place where errors are sent."""

import asyncio
import logging
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guiderail.deployments.ingress.contract import Caller
from guiderail.deployments.ingress.http.keys import ANONYMOUS, Holder, KeyRing
from guiderail.deployments.ingress.record import CLIENT_GONE, Entry
from guiderail.deployments.ingress.tenants.over_quota import OverQuota
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import ENGINES_LOST, RequestError
from guiderail.parsers.dialects.encoding import to_json
from guiderail.parsers.dialects.error_shapes import anthropic_error, openai_error

logger = logging.getLogger(__name__)

OPEN_PATHS = ("/health", "/live")
ARM_HEADER = b"x-guiderail-arm"

_REQUEST_ID = b"x-request-id"
# Claude Code's, Codex's in its two spellings, and opencode's.
_AGENT_SESSIONS = (b"x-claude-code-session-id", b"session-id", b"session_id", b"x-session-affinity")
_SANE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


@dataclass(frozen=True)
class Visitor:
    caller: Caller
    owner: str
    """Stands for the tenant, or for an API key that has none."""


def visitor(scope: Scope) -> Visitor:
    found: Visitor = scope["guiderail.visitor"]
    return found


def json_response(document: object, status: int = 200) -> Response:
    return Response(to_json(document), status, _ERROR_HEADERS.get(status), "application/json")


def as_request_error(error: Exception, request_id: str) -> RequestError:
    """What a client may be told. A fault of ours is logged, and its text is not passed on."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPException):
        return RequestError(f"{error.detail}. See /openapi.json.", status=error.status_code)
    if isinstance(error, ClientDisconnect):
        return RequestError("The client went away.", status=CLIENT_GONE)
    logger.error("Request %s failed", request_id, exc_info=error)
    message = f"The server failed. Its log has the cause, under request {request_id}."
    return RequestError(message, code="internal_error", status=500)


class Cors:
    """Stands before the gate, as a preflight has no key. It follows the config as that changes."""

    def __init__(self, app: ASGIApp, settings: Callable[[], FrontSettings]) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (origins := self._settings().cors_origins):
            app = CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=["*"])
        await app(scope, receive, send)


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        keys: KeyRing,
        behind_serve: bool,
        release: Callable[[Entry], None] = lambda _: None,
    ) -> None:
        self._release = release
        self._app = app
        self._keys = keys
        self._behind_serve = behind_serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers: dict[bytes, bytes] = dict(scope["headers"])
        given_id = headers.get(_REQUEST_ID, b"")
        sane = _SANE_ID.fullmatch(given_id) is not None
        request_id = given_id.decode() if sane else str(uuid.uuid4())
        # Serve appends the id that came in to every response, and two copies read as a list.
        names = [b"request-id"] if sane and self._behind_serve else [b"request-id", _REQUEST_ID]
        id_headers = [(name, request_id.encode()) for name in names]
        started, guarded = False, scope["path"] not in OPEN_PATHS
        entry = Entry(request_id, holds=1)
        entry.traceparent = _text(headers, b"traceparent")
        entry.tracestate = _text(headers, b"tracestate")

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], *id_headers]
            await send(message)

        try:
            holder = await self._keys.holder(_presented(headers)) if guarded else Holder(ANONYMOUS)
            named = _text(headers, b"x-session-id"), _text(headers, ARM_HEADER)
            agent_session = _text(headers, *_AGENT_SESSIONS)
            entry.owner, entry.record.tenant = holder.owner, holder.tenant
            caller = Caller(request_id, *named, agent_session, holder.tenant, holder.admin, entry)
            scope["guiderail.visitor"] = Visitor(caller, holder.owner)
            await self._app(scope, receive, send_with_id)
        except Exception as failure:
            if started:
                entry.record.fail(failure)
                raise
            entry.record.fail(error := as_request_error(failure, request_id))
            response = _error_response(failure, error, scope["path"], headers)
            await response(scope, receive, send_with_id)
        except asyncio.CancelledError:
            if entry.record.arm is None:  # Else its run knows how far it got.
                entry.record.cancel()
            raise
        finally:
            if route := scope.get("route"):
                entry.record.endpoint = route.path
            if guarded:
                self._release(entry)


def _error_response(
    failure: Exception, error: RequestError, path: str, headers: dict[bytes, bytes]
) -> Response:
    anthropic = path.startswith("/v1/messages") or b"anthropic-version" in headers
    document = anthropic_error(error) if anthropic else openai_error(error)
    response = json_response(document, error.status)
    if error.code == ENGINES_LOST:
        response.headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's SDKs obey it
    if isinstance(error, OverQuota):
        response.headers.update(error.headers(anthropic=anthropic))
    if isinstance(failure, HTTPException):
        response.headers.update(failure.headers or {})
    return response


def _presented(headers: dict[bytes, bytes]) -> list[bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    bearer = token if scheme.lower() == b"bearer" else b""
    return [key.strip() for key in (bearer, headers.get(b"x-api-key")) if key]


def _text(headers: dict[bytes, bytes], *names: bytes) -> str | None:
    """Of the first that has any."""
    texts = (headers[name].decode(errors="replace").strip() for name in names if name in headers)
    return next(filter(None, texts), None)
