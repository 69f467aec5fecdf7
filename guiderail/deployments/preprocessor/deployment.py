"""The deployment that turns a conversation into token ids and a constraint that compiles."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from pickle import PickleBuffer
from typing import Any, TypeVar

import numpy
from cachetools import LRUCache
from msgspec import Raw
from msgspec.structs import replace

from guiderail.deployments import bulk, messages
from guiderail.deployments.catalog import Catalog
from guiderail.deployments.grammar_service.client import GrammarClient
from guiderail.deployments.linked import Linked
from guiderail.deployments.messages import PrepareRequest, Refusal
from guiderail.deployments.metrics import counter, publish_ours
from guiderail.deployments.preprocessor.child_process import end_idle_children, in_child
from guiderail.deployments.preprocessor.lark_tools import inexpressible, lark_grammars, unbound
from guiderail.deployments.preprocessor.preparation import (
    constrain,
    read_prompt,
    with_family,
)
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.parts import label
from guiderail.parsers.family import Family, GrammarLevel

logger = logging.getLogger("ray.serve")

_KEPT_SPEC_CHARACTERS = 128 << 20
_MOST_NAMED_GRAMMARS = 8
# Below this, a prompt renders in about the time that handing it to a thread would take.
_SMALL_REQUEST_BYTES = 4096
_MOST_IN_THREADS = 512
_LOOSENED = counter("loosened_grammars", "Tool grammars that fell back to names only.", "model")

T = TypeVar("T")


class Preprocessor(Linked):
    def __init__(self, grammar_service: Any) -> None:
        super().__init__(self._replies)
        bulk.favour_the_loop()
        self._grammars = GrammarClient(grammar_service)
        self._catalog = Catalog()
        self._in_threads = 0
        self._constraints: LRUCache[tuple[Family, bytes], Constraint] = LRUCache(
            _KEPT_SPEC_CHARACTERS, getsizeof=lambda constraint: len(constraint.spec) + 500
        )

    async def reconfigure(self, config: dict[str, Any]) -> None:
        settings = FrontSettings.model_validate(config)
        self._grammars.compile_timeout_s = settings.grammars.compile_timeout_s
        await self._catalog.update(settings.models)
        self._constraints.clear()  # These two would keep a removed model's tokenizer.
        end_idle_children()
        for model in self._catalog.models:
            _LOOSENED.labels(model)
        publish_ours()

    async def prepare(self, payload: bytes) -> Any:
        request = messages.prepare_requests.decode(payload)
        try:
            reply = await self._prepare(request)
        except RequestError as error:
            reply = messages.encode(Refusal.of(error))
        return numpy.frombuffer(reply, "B") if request.huge else bytes(reply)

    async def __del__(self) -> None:
        await self._link.drain()

    async def _replies(self, payload: bytes) -> AsyncGenerator[bytes, None]:
        yield await self.prepare(payload)

    async def _prepare(self, request: PrepareRequest) -> bulk.Payload:
        family = await self._catalog.family(request.model)
        work = partial(read_prompt, PickleBuffer(request.prompt), replace(request, prompt=Raw()))
        if request.huge:
            settings = self._catalog.models[request.model].model_dump_json()
            done = await in_child(with_family, work, settings)
        elif len(request.prompt) < _SMALL_REQUEST_BYTES:
            done = work(family)
        else:
            done = await self._in_thread(work, family)
        if isinstance(done, bytes):
            return done
        (prepared, terms), rendered_at = done, time.monotonic()
        if isinstance(terms, Conversation) and lark_grammars(terms):
            (constraint, quick), unenforced = await self._with_lark(request, terms, family)
            labels = {label("grammar", name): None for name in unenforced[:_MOST_NAMED_GRAMMARS]}
            prepared = replace(prepared, left_out=(*prepared.left_out, *labels))
        else:
            constraint, quick = await self._constraint(request, terms, family)
        if constraint:
            grammar = {"constraint": constraint, "quick_grammar": quick}
            prepared = replace(prepared, **grammar, compile_s=time.monotonic() - rendered_at)
        return await bulk.encode(prepared)

    async def _with_lark(
        self, request: PrepareRequest, terms: Conversation, family: Family
    ) -> tuple[tuple[Constraint | None, bool], list[str]]:
        """As `_constraint`, and the tools whose Lark grammar is not enforced."""
        unenforced = await self._in_thread(inexpressible, terms)
        try:
            return await self._constraint(request, terms, family), unenforced
        except RequestError as error:
            if error.status != 400:
                raise
        unenforced = list(lark_grammars(terms))
        return await self._constraint(request, unbound(terms, unenforced), family), unenforced

    async def _constraint(
        self, request: PrepareRequest, prompt: Conversation | PlainPrompt, family: Family
    ) -> tuple[Constraint | None, bool]:
        """Also says whether the constraint is quick to compile."""
        has_tools = isinstance(prompt, Conversation) and bool(prompt.tools)
        if not (has_tools or prompt.answer):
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
                _LOOSENED.labels(request.model).inc()
            return constraint, quick
        assert refusal is not None
        param = prompt.answer.param if prompt.answer else "tools"
        raise RequestError(f"{param}: {refusal.message}", param=param, code=refusal.code)

    async def _build(
        self, family: Family, terms: Conversation | PlainPrompt, level: GrammarLevel
    ) -> Constraint | None:
        """An agent sends the same tools at every turn."""
        key = family, hashlib.blake2b(messages.encode((terms, level))).digest()
        constraint = self._constraints.get(key)
        if constraint is None:
            constraint = await self._in_thread(constrain, family, terms, level)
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
