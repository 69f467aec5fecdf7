"""API keys, from the environment and from a file that may change while the server runs."""

import asyncio
import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from guiderail.deployments.settings import (
    API_KEYS_VARIABLE,
    OPERATOR_KEY_VARIABLE,
    TENANT_NAME,
    AuthSettings,
    FrontSettings,
)
from guiderail.errors import RequestError

logger = logging.getLogger(__name__)

ANONYMOUS = "anonymous"
_REREAD_AFTER_S = 1.0
_COMMENT = re.compile(r"\s#")


class KeyLine(NamedTuple):
    number: int
    key: str
    tenant: str | None
    whole: str
    """With its comment. Before there were tenants, this was the key."""


class Holder(NamedTuple):
    """Whoever holds a key."""

    owner: str
    """Whose stored responses it has. This does not give the key away."""
    tenant: str | None = None
    admin: bool = False


def read_key_lines(auth: AuthSettings) -> list[KeyLine]:
    """A line is `KEY` or `KEY TENANT`, and any other is one key with spaces. Raises OSError."""
    if not auth.keys_file:
        return []
    text = Path(auth.keys_file).expanduser().read_text("utf-8-sig", errors="replace")
    lines = []
    for number, whole in enumerate(map(str.strip, text.splitlines()), 1):
        if whole and not whole.startswith("#"):
            said = _COMMENT.split(whole, maxsplit=1)[0].rstrip()
            first, *rest = said.split()
            has_tenant = len(rest) == 1 and TENANT_NAME.fullmatch(rest[0])
            key, tenant = (first, rest[0]) if has_tenant else (said, None)
            lines.append(KeyLine(number, key, tenant, whole))
    return lines


def read_keys(auth: AuthSettings) -> list[str]:
    """Those of the environment come first. Raises OSError."""
    return [*_environment_keys(), *(line.key for line in read_key_lines(auth))]


def count_tenants(auth: AuthSettings) -> int:
    """The keys that have none count as one. Raises OSError."""
    return len({line.tenant for line in read_key_lines(auth)})


class KeyRing:
    def __init__(self, settings: Callable[[], FrontSettings]) -> None:
        self._settings = settings
        self._holders: dict[bytes, Holder] = {}
        """By a key's digest, so the time that a search takes says nothing about a key."""
        self._read_for: FrontSettings | None = None
        self._read_at = 0.0
        self._file_failed = False

    async def holder(self, presented: Iterable[bytes]) -> Holder:
        """A keys file that is empty or cannot be read locks the door; it never opens it."""
        settings = self._settings()
        await self._refresh(settings)
        if not (self._holders or settings.auth.keys_file or settings.keys_required):
            return Holder(ANONYMOUS, admin=True)
        for digest in map(_digest, presented):
            if holder := self._holders.get(digest):
                return holder
        raise RequestError(
            "A valid API key is required, as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
            code="invalid_api_key",
            status=401,
        )

    async def owner(self, presented: Iterable[bytes]) -> str:
        return (await self.holder(presented)).owner

    async def _refresh(self, settings: FrontSettings) -> None:
        now, auth = time.monotonic(), settings.auth
        if settings is self._read_for and now - self._read_at < _REREAD_AFTER_S:
            return
        self._read_at = now
        try:
            lines = await asyncio.to_thread(read_key_lines, auth) if auth.keys_file else []
            self._file_failed = False
        except OSError as error:
            if not self._file_failed:
                logger.error("The keys in auth.keys_file are refused until it reads: %s", error)
            self._file_failed = True
            lines = []
        self._holders, self._read_for = _holders(lines, settings), settings


def _holders(lines: list[KeyLine], settings: FrontSettings) -> dict[bytes, Holder]:
    """A key that is given twice belongs to the first tenant that is named for it."""
    holders: dict[bytes, Holder] = {}

    def add(key: str, tenant: str | None = None, *, admin: bool = False) -> None:
        digest = _digest(os.fsencode(key))
        owner = f"tenant-{tenant}" if tenant else digest.hex()[:32]
        holders.setdefault(digest, Holder(owner, tenant, admin))

    for line in lines:
        if line.tenant:
            add(line.key, line.tenant, admin=settings.tenant(line.tenant).admin)
    for key in _environment_keys():
        add(key, admin=True)
    if settings.auth.keys_file and (key := os.environ.get(OPERATOR_KEY_VARIABLE, "")):
        add(key, admin=True)
    for line in lines:
        add(line.key)
        # Else a tenant could shed its limits by sending its whole line.
        if line.tenant not in settings.tenants:
            add(line.whole)
    return holders


def _environment_keys() -> list[str]:
    return [key.strip() for key in os.environ.get(API_KEYS_VARIABLE, "").split(",") if key.strip()]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
