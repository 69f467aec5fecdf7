"""Has a preprocessor turn a request's prompts into token ids and a constraint."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy
import ray

from guiderail.deployments import bulk
from guiderail.deployments.calls import call_with_retry
from guiderail.deployments.catalog import Catalog
from guiderail.deployments.ingress.contract import PackedPrompt
from guiderail.deployments.ingress.routing.preprocessors import preprocessor_for
from guiderail.deployments.link import LinkLost
from guiderail.deployments.linked import links_to
from guiderail.deployments.messages import Prepared, PrepareRequest, Refusal
from guiderail.deployments.preprocessor.preparation import unpack_prompt
from guiderail.deployments.settings import FRONT_APP
from guiderail.errors import NOT_LOADED, RequestError
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.client_json import json_text

T = TypeVar("T")

# Beyond a compile and its looser second try.
_PREPARE_SLACK_S = 30
# A huge prompt may wait for others, each of which may take minutes to count.
_HUGE_PATIENCE_S = 3600


class _Ids(msgspec.Struct, array_like=True, tag=1):
    """The start of a Prepared, read without a copy."""

    prompt: memoryview


_id_replies = msgspec.msgpack.Decoder[_Ids | Refusal](_Ids | Refusal)


class Prompts:
    compile_timeout_s: float

    def __init__(
        self, preprocessor: Any, catalog: Catalog, context: Callable[[str], Awaitable[int | None]]
    ) -> None:
        """`context` gives a model's context length, or None while it has no replica."""
        self._prepare = preprocessor.options(
            method_name="prepare", request_serialization="pickle", response_serialization="pickle"
        )
        self._catalog = catalog
        self._context = context

    async def token_ids(self, request_id: str, model: str, prompt: PackedPrompt) -> Sequence[int]:
        request = self._request(request_id, model, prompt, tokens_only=True)
        return _or_raise(_id_replies.decode(await self._ask(request, prompt))).prompt.cast("I")

    async def terms_and_ids(
        self, request_id: str, model: str, prompt: PackedPrompt
    ) -> tuple[Conversation | PlainPrompt, Prepared]:
        """The terms spare each choice a walk through the history."""
        context = await self._context(model)
        if prompt.huge and context is None:
            message = f"{model!r} is being replaced or started"
            raise RequestError(message, code=NOT_LOADED, status=503)
        request = self._request(request_id, model, prompt, context=context)
        prepared = _or_raise(await bulk.decode_reply(await self._ask(request, prompt)))
        return unpack_prompt(prompt.terms, request.template_defaults), prepared

    def _request(
        self, request_id: str, model: str, prompt: PackedPrompt, **asked: Any
    ) -> PrepareRequest:
        settings = self._catalog.models.get(model)
        defaults = json_text(settings.chat_template_kwargs if settings else {})
        return PrepareRequest(
            request_id, model, bulk.GAP, huge=prompt.huge, template_defaults=defaults, **asked
        )

    async def _ask(self, request: PrepareRequest, prompt: PackedPrompt) -> Any:
        payload = await bulk.filled(request, [[prompt.whole]])
        if isinstance(payload, bytes) and not prompt.huge:
            patience_s = 2 * self.compile_timeout_s + _PREPARE_SLACK_S
            if link := preprocessor_for(prompt.opening, links_to(FRONT_APP), time.monotonic()):
                with suppress(LinkLost, TimeoutError):
                    async with asyncio.timeout(patience_s):
                        [[reply]] = [one async for one in link.call(payload)]
                    return reply
            return await call_with_retry(self._prepare, payload, patience_s)
        stored = await asyncio.to_thread(ray.put, numpy.frombuffer(payload, "B"))
        by_reference = self._prepare.options(_by_reference=True)
        return await call_with_retry(by_reference, stored, _HUGE_PATIENCE_S)


def _or_raise(reply: T | Refusal) -> T:
    if isinstance(reply, Refusal):
        raise reply.error()
    return reply
