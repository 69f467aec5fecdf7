"""API keys, from the environment and from a file that may change while the server runs."""

import asyncio
import hashlib
import hmac
import logging
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from guiderail.deployments.settings import API_KEYS_VARIABLE, AuthSettings, FrontSettings
from guiderail.errors import RequestError

logger = logging.getLogger(__name__)

ANONYMOUS = "anonymous"
_REREAD_AFTER_S = 1.0


def read_keys(auth: AuthSettings) -> list[str]:
    """The file has one key a line, and comments that start with `#`. Raises OSError."""
    keys = _environment_keys()
    if auth.keys_file:
        text = Path(auth.keys_file).expanduser().read_text("utf-8-sig", errors="replace")
        lines = map(str.strip, text.splitlines())
        keys += [line for line in lines if line and not line.startswith("#")]
    return keys


class KeyRing:
    def __init__(self, settings: Callable[[], FrontSettings]) -> None:
        self._settings = settings
        self._digests: list[bytes] = []
        self._read_for: AuthSettings | None = None
        self._read_at = 0.0
        self._file_failed = False

    async def owner(self, presented: Iterable[bytes]) -> str:
        """A name for whoever holds one of the keys, which does not give the key away.

        A keys file that is empty or cannot be read locks the door; it never opens it.
        """
        settings = self._settings()
        await self._refresh(settings.auth)
        if not (self._digests or settings.auth.keys_file or settings.keys_required):
            return ANONYMOUS
        for digest in map(_digest, presented):
            if sum(hmac.compare_digest(digest, known) for known in self._digests):
                return digest.hex()[:32]
        raise RequestError(
            "A valid API key is required, as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
            code="invalid_api_key",
            status=401,
        )

    async def _refresh(self, auth: AuthSettings) -> None:
        now = time.monotonic()
        if auth == self._read_for and now - self._read_at < _REREAD_AFTER_S:
            return
        self._read_at = now
        try:
            keys = await asyncio.to_thread(read_keys, auth) if auth.keys_file else read_keys(auth)
            self._file_failed = False
        except OSError as error:
            if not self._file_failed:
                logger.error("The keys in auth.keys_file are refused until it reads: %s", error)
            self._file_failed = True
            keys = _environment_keys()
        self._digests = [_digest(os.fsencode(key)) for key in keys]
        self._read_for = auth


def _environment_keys() -> list[str]:
    return [key.strip() for key in os.environ.get(API_KEYS_VARIABLE, "").split(",") if key.strip()]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
