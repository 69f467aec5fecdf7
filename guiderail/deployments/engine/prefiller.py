"""A replica of a prefill pool. It computes a prompt's KV, and lends it to a decoder."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec.structs import replace

from guiderail.deployments.engine.core.lease_terms import WORKED_S
from guiderail.deployments.engine.leases import tokens_crc
from guiderail.deployments.engine.replica import EngineReplica
from guiderail.deployments.engine.thinking_budget import BudgetKeeper
from guiderail.deployments.messages import (
    Declined,
    Delta,
    EngineLoad,
    EngineReply,
    EngineRequest,
    Lease,
    Refusal,
)
from guiderail.deployments.settings import Device, EngineSettings
from guiderail.errors import RequestError
from guiderail.parsers.sampling import Sampling

# Two machines' clocks run at slightly different rates.
_SAFE_SHARE = 0.99


class Prefiller(EngineReplica):
    stalled_after_s = 10.0
    """Its steps are long. While one lasts longer still, decoders do its work."""

    def __init__(self, model: str, settings: EngineSettings, device: Device, **rest: Any) -> None:
        super().__init__(model, settings, device, **rest)
        assert settings.handoff is not None
        self._lease_s = settings.handoff.lease_s
        self._lent_until = time.monotonic()

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineReply, None]:
        """Takes a decoder's request. The last Delta has the lease, and a token of no use."""
        try:
            self._rules.check(request)
            if request.sampling.prompt_logprobs is not None and not request.generated:
                raise RequestError("The decoder must compute the prompt to report its logprobs.")
        except RequestError as error:
            yield Refusal.of(error)
            return
        if request.thinking_budget:
            keeper = BudgetKeeper(self._family, request.thinking_budget, request.generated)
            if keeper.spent:  # The decoder will start from the close of the reasoning.
                keeper.close_reasoning(self._max_model_len)
                request = replace(request, generated=tuple(keeper.generated))
        one_more = Sampling(
            max_tokens=len(request.generated) + 1,
            temperature=0,
            ignore_eos=True,
            cache_salt=request.sampling.cache_salt,
        )
        plain = replace(request.prepared, constraint=None)
        bare = replace(request, prepared=plain, sampling=one_more, thinking_budget=None)
        async with aclosing(super().generate(bare)) as replies:
            async for reply in replies:
                yield reply

    def load(self) -> EngineLoad:
        """Conversations live at their decoders, so this pool need not grow to hold them."""
        load = super().load()
        return replace(load, holdings=load.holdings and replace(load.holdings, returning_tokens=0))

    async def drain(self) -> None:
        """A decoder may yet read what was lent last."""
        if not self._is_dead():
            await asyncio.sleep(self._lent_until - time.monotonic())

    def _transfer_params(self, request: EngineRequest) -> dict[str, Any]:
        return {"do_remote_decode": True}

    def _reason_to_decline(self, request: EngineRequest) -> str | None:
        return super()._reason_to_decline(request) or ("busy" if self._is_stalled() else None)

    def _reply(self, output: Any, request: EngineRequest, cacheable: int) -> Delta | Declined:
        reply = super()._reply(output, request, cacheable)
        if isinstance(reply, Declined):
            return reply
        if output is None:
            return Declined(self._id, "busy") if self._is_stalled() else reply
        if WORKED_S not in (params := output.kv_transfer_params or {}):
            return reply
        self._lent_until = time.monotonic() + self._lease_s
        lasts_s = (params.pop(WORKED_S) + self._lease_s) * _SAFE_SHARE
        packed = msgspec.msgpack.encode(params)
        lease = Lease(self._pairing, tokens_crc(request), packed, lasts_s)
        return replace(reply, lease=lease)


def replica_class(settings: EngineSettings) -> type[EngineReplica]:
    return Prefiller if settings.handoff and settings.handoff.role == "prefill" else EngineReplica
