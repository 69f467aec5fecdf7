"""The deployment that turns a conversation into token ids and a constraint that compiles."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from cachetools import LRUCache
from msgspec.structs import replace
from ray.serve.metrics import Counter

from guiderail.deployments import messages
from guiderail.deployments.catalog import Catalog
from guiderail.deployments.grammar_service.client import GrammarClient
from guiderail.deployments.messages import Prepared, PrepareRequest, Refusal
from guiderail.deployments.metrics import start_at_zero
from guiderail.deployments.preprocessor.preparation import constrain, tokenized
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.family import Family, GrammarLevel

logger = logging.getLogger("ray.serve")

_KEPT_SPEC_CHARACTERS = 128 << 20
# Below this, a prompt renders in about the time that handing it to a thread would take.
_SMALL_REQUEST_BYTES = 4096
_MOST_IN_THREADS = 512

T = TypeVar("T")


class Preprocessor:
    def __init__(self, grammar_service: Any) -> None:
        self._grammars = GrammarClient(grammar_service)
        self._catalog = Catalog()
        self._in_threads = 0
        self._constraints: LRUCache[tuple[Family, bytes], Constraint] = LRUCache(
            _KEPT_SPEC_CHARACTERS, getsizeof=lambda constraint: len(constraint.spec) + 500
        )
        self._loosened = Counter(
            "guiderail_loosened_grammars",
            "Requests whose tool grammar was refused, and fell back to names only.",
            tag_keys=("model",),
        )

    async def reconfigure(self, config: dict[str, Any]) -> None:
        settings = FrontSettings.model_validate(config)
        self._grammars.compile_timeout_s = settings.grammars.compile_timeout_s
        await self._catalog.update(settings.models)
        for model in self._catalog.models:
            start_at_zero(self._loosened, model=model)

    async def prepare(self, payload: bytes) -> bytes:
        request = messages.prepare_requests.decode(payload)
        try:
            return messages.encode(await self._prepare(request, len(payload)))
        except RequestError as error:
            return messages.encode(Refusal.of(error))

    async def _prepare(self, request: PrepareRequest, size: int) -> Prepared:
        family = await self._catalog.family(request.model)
        if size < _SMALL_REQUEST_BYTES:
            prepared = tokenized(family, request.prompt, request.context)
        else:
            prepared = await self._in_thread(tokenized, family, request.prompt, request.context)
        constraint, quick = await self._constraint(request, family)
        return replace(prepared, constraint=constraint, quick_grammar=quick)

    async def _constraint(
        self, request: PrepareRequest, family: Family
    ) -> tuple[Constraint | None, bool]:
        """Also says whether the constraint is quick to compile."""
        prompt = request.prompt
        has_tools = isinstance(prompt, Conversation) and bool(prompt.offered_tools)
        if request.tokens_only or not (has_tools or prompt.answer):
            return None, False
        level = self._catalog.models[request.model].tool_grammar
        refusal = None
        for attempt in (level, "names") if has_tools and level == "full" else (level,):
            constraint = await self._build(family, prompt, attempt)
            if constraint is None:
                return None, False
            try:
                digest = family.vocabulary.table.digest
                quick = await self._grammars.ensure(
                    request.request_id, request.model, digest, constraint
                )
            except RequestError as error:
                if error.status != 400:
                    raise
                refusal = error
                continue
            if refusal:
                logger.warning("Request %s: only tool names are constrained", request.request_id)
                self._loosened.inc(tags={"model": request.model})
            return constraint, quick
        assert refusal is not None
        param = prompt.answer.param if prompt.answer else "tools"
        raise RequestError(f"{param}: {refusal.message}", param=param, code=refusal.code)

    async def _build(
        self, family: Family, prompt: Conversation | PlainPrompt, level: GrammarLevel
    ) -> Constraint | None:
        """An agent sends the same tools at every turn, so the history is left out of the key."""
        terms = prompt.terms() if isinstance(prompt, Conversation) else prompt.answer
        key = family, hashlib.blake2b(messages.encode((terms, level))).digest()
        constraint = self._constraints.get(key)
        if constraint is None:
            constraint = await self._in_thread(constrain, family, prompt, level)
            if constraint and len(constraint.spec) < _KEPT_SPEC_CHARACTERS // 8:
                self._constraints[key] = constraint
        return constraint

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._in_threads >= _MOST_IN_THREADS:
            raise RequestError("The preprocessor's queue is full", code="overloaded", status=429)
        self._in_threads += 1
        try:
            return await asyncio.to_thread(work, *arguments)
        finally:
            self._in_threads -= 1
