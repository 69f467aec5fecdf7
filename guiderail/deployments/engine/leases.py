"""A decoder's side of `prefill`: which leases it reads."""

import time
import zlib
from typing import Any

import msgspec

from guiderail.deployments.engine.core.lease_terms import LAPSED, READ_BY
from guiderail.deployments.messages import EngineRequest, pack_ids


class LeaseReader:
    def __init__(self, pairing: str) -> None:
        self._pairing = pairing
        self._used: dict[str, float] = {}

    def transfer_params(self, request: EngineRequest) -> dict[str, Any] | None:
        """Gives a lease's parameters once, since the first read frees the prefiller's blocks."""
        lease, now = request.lease, time.monotonic()
        if lease is None or lease.pairing != self._pairing or now >= request.read_by:
            return None
        if lease.tokens_crc != tokens_crc(request):
            return None
        params: dict[str, Any] = msgspec.msgpack.decode(lease.params)
        self._used = {name: until for name, until in self._used.items() if now < until}
        if (name := params["remote_request_id"]) in self._used:
            return None
        self._used[name] = now + lease.lasts_s
        # Or the read would wait until the tiers had fetched what they have of the same prompt.
        return params | {READ_BY: request.read_by, "max_load_tokens": 0}


def tokens_crc(request: EngineRequest) -> int:
    return zlib.crc32(pack_ids(request.generated), zlib.crc32(request.prepared.prompt))


def has_lapsed(output: Any) -> bool:
    """Whether the scheduler dropped a request, before any token, since its lease ran out."""
    return output is not None and output.outputs[0].stop_reason == LAPSED
