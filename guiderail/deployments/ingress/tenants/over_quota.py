"""The refusal of a request that is past a quota, with each API's headers."""

import math
from datetime import UTC, datetime, timedelta
from typing import Literal

from guiderail.errors import OVER_QUOTA, RequestError

Quota = Literal["requests_per_minute", "tokens_per_minute", "concurrent"]


class OverQuota(RequestError):
    def __init__(
        self,
        tenant: str,
        quota: Quota,
        limit: int,
        *,
        remaining: int = 0,
        retry_s: float = 1,
        reset_s: float = 1,
    ) -> None:
        """The request would pass in `retry_s`, and the whole quota is back in `reset_s`."""
        self.quota, self._limit, self._remaining = quota, limit, remaining
        self._retry_s = max(1, math.ceil(retry_s))
        self._reset_s = max(self._retry_s, math.ceil(reset_s))
        self.may_retry = True
        message = (
            f"Tenant {tenant!r} has reached its limit of {limit:,} for {quota}. "
            f"Try again in {self._retry_s} s."
        )
        super().__init__(message, code=OVER_QUOTA, status=429)

    @classmethod
    def for_good(cls, tenant: str, limit: int, turns: int) -> "OverQuota":
        error = cls(tenant, "concurrent", limit)
        error.message = f"The request has {turns} choices, and tenant {tenant!r} may run {limit}."
        error.param, error.may_retry = "n", False
        return error

    def headers(self, *, anthropic: bool) -> dict[str, str]:
        """Neither API has headers for concurrency, so that goes by those for requests."""
        unit = "tokens" if self.quota == "tokens_per_minute" else "requests"
        reset_at = datetime.now(UTC) + timedelta(seconds=self._reset_s)
        reset = f"{reset_at:%Y-%m-%dT%H:%M:%SZ}" if anthropic else f"{self._reset_s}s"
        name = "anthropic-ratelimit-{unit}-{part}" if anthropic else "x-ratelimit-{part}-{unit}"
        parts = {"limit": self._limit, "remaining": self._remaining, "reset": reset}
        headers = {name.format(unit=unit, part=part): str(value) for part, value in parts.items()}
        headers["retry-after"] = str(self._retry_s)
        return headers if self.may_retry else headers | {"x-should-retry": "false"}
