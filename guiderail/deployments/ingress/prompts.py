"""Has a request's prompts turned into token ids and a constraint."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from guiderail import limits
from guiderail.deployments import messages
from guiderail.deployments.calls import call_with_retry
from guiderail.deployments.catalog import Catalog
from guiderail.deployments.ingress.child import in_child
from guiderail.deployments.ingress.sealed_prompt import ModelFiles, SealedPrompt
from guiderail.deployments.messages import Prepared, PrepareRequest, Refusal
from guiderail.errors import NOT_LOADED, RequestError
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.generation import AnyPrompt

# Beyond a compile and its looser second try.
_PREPARE_SLACK_S = 30
# From here on, asking an engine for its context costs little beside tokenizing the prompt.
_LONG_PROMPT_BYTES = limits.MIB


class Prompts:
    compile_timeout_s: float

    def __init__(
        self, preprocessor: Any, catalog: Catalog, context: Callable[[str], Awaitable[int | None]]
    ) -> None:
        """`context` gives a model's context length, or None while it has no replica."""
        self._prepare_method = preprocessor.options(
            method_name="prepare", request_serialization="pickle", response_serialization="pickle"
        )
        self._catalog = catalog
        self._context = context

    async def token_ids(self, request_id: str, model: str, prompt: AnyPrompt) -> Sequence[int]:
        if isinstance(prompt, Conversation | PlainPrompt):
            prepared = await self._prepare(PrepareRequest(request_id, model, prompt, True))
        else:
            assert isinstance(prompt, SealedPrompt)
            prepared = await in_child(prompt.tokenized, await self._files(model), None)
        return memoryview(prepared.prompt).cast("I")

    async def terms_and_ids(
        self, request_id: str, model: str, prompt: AnyPrompt
    ) -> tuple[Conversation | PlainPrompt, Prepared]:
        """The terms spare each choice a walk through the history."""
        ask = partial(PrepareRequest, request_id, model)
        if isinstance(prompt, Conversation | PlainPrompt):
            terms = prompt.terms() if isinstance(prompt, Conversation) else prompt
            return terms, await self._prepare(ask(prompt))
        assert isinstance(prompt, SealedPrompt)
        context = await self._context(model)
        if context is None:
            raise RequestError(
                f"{model!r} is being replaced or started", code=NOT_LOADED, status=503
            )
        ids = await in_child(prompt.tokenized, await self._files(model), context)
        stand_in = await in_child(prompt.stand_in)
        prepared = await self._prepare(ask(stand_in))
        if prepared.table_digest != ids.table_digest:
            raise RequestError(
                f"{model!r} is being replaced or started", code=NOT_LOADED, status=503
            )
        return stand_in, msgspec.structs.replace(prepared, prompt=ids.prompt, images=ids.images)

    async def _files(self, model: str) -> ModelFiles:
        family = await self._catalog.family(model)
        settings = self._catalog.models[model]
        return ModelFiles(settings.source, settings.family, family.vocabulary.table.digest)

    async def _prepare(self, request: PrepareRequest) -> Prepared:
        payload = messages.encode(request)
        if len(payload) > _LONG_PROMPT_BYTES and not request.tokens_only:
            context = await self._context(request.model)
            payload = messages.encode(msgspec.structs.replace(request, context=context))
        patience_s = 2 * self.compile_timeout_s + _PREPARE_SLACK_S
        payload = await call_with_retry(self._prepare_method, payload, patience_s)
        reply = messages.prepare_replies.decode(payload)
        if isinstance(reply, Refusal):
            raise reply.error()
        return reply
