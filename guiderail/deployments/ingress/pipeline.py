"""The one way from a decoded request to engines: choose an arm, prepare the prompt, start turns."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from ray import serve

from guiderail import limits
from guiderail.deployments.calls import RETRY_PAUSE_S
from guiderail.deployments.catalog import Catalog
from guiderail.deployments.ingress.accounts import Accounts, Entry, arm_report
from guiderail.deployments.ingress.contract import Caller, PackedPrompt, Tokenized
from guiderail.deployments.ingress.prompts import Prompts
from guiderail.deployments.ingress.routing.arms import order_arms
from guiderail.deployments.ingress.routing.pools import Pools, broadcast
from guiderail.deployments.ingress.streams.attempt import AttemptFinder, PoolDown, StalePrompt
from guiderail.deployments.ingress.streams.choice import Choice
from guiderail.deployments.ingress.streams.run import EngineRun
from guiderail.deployments.ingress.streams.turn import Turn
from guiderail.deployments.messages import (
    EngineRequest,
    ThinkingBudget,
)
from guiderail.deployments.preprocessor.preparation import check_token_ids
from guiderail.deployments.settings import FRONT_APP, FrontSettings
from guiderail.errors import NOT_LOADED, RequestError
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.generation import Generation
from guiderail.parsers.family import Family
from guiderail.parsers.sampling import Sampling

# More than this is not copied into calls to engines in one go.
_BYTES_AT_ONCE = 4 * limits.MIB


class ClusterPipeline:
    settings: FrontSettings

    def __init__(self, preprocessor: Any, grammar_service: Any) -> None:
        self._grammar_service = grammar_service
        self._catalog = Catalog()
        self._pools = Pools()
        self._prompts = Prompts(preprocessor, self._catalog, self._context)
        self.accounts = Accounts()

    async def configure(self, settings: FrontSettings) -> None:
        await self._catalog.update(settings.models)
        self.settings = settings
        self._prompts.compile_timeout_s = settings.grammars.compile_timeout_s
        for route, arms in (
            {name: {name: 1.0} for name in settings.models} | settings.routes
        ).items():
            for model in arms:
                self.accounts.expect(route, model)

    def model_names(self) -> list[str]:
        return [*self.settings.models, *self.settings.routes]

    async def open(self, generation: Generation[PackedPrompt], caller: Caller) -> EngineRun:
        conversation = caller.session or generation.prompts[0].opening
        arms = self._arms(generation.model, caller, generation.user or conversation)
        entry = Entry(caller.request_id, route=generation.model, model=arms[0])
        try:
            run = await self._open_on_any(arms, generation, entry, conversation)
        except BaseException as error:
            self.accounts.not_admitted(entry, error)
            if isinstance(error, RequestError) and error.param == "prompt":
                error.param = generation.prompt_param
            raise
        run.on_close = partial(self.accounts.closed, entry, run)
        return run

    async def tokenize(self, model: str, prompt: PackedPrompt, caller: Caller) -> Tokenized:
        arm = self._arms(model, caller, prompt.opening)[0]
        token_ids = await self._prompts.token_ids(caller.request_id, arm, prompt)
        return Tokenized(token_ids, await self._pools.context(arm))

    async def token_bytes(
        self, model: str, token_ids: Sequence[int], caller: Caller
    ) -> list[bytes]:
        family = await self._catalog.family(self._arms(model, caller, "")[0])
        check_token_ids(family, tuple(token_ids), param="tokens")
        return [family.vocabulary.table.tokens[token_id] for token_id in token_ids]

    async def missing_models(self) -> list[str]:
        return [
            name
            for name, model in self.settings.models.items()
            if await self._pools.running(name) < model.replicas.min
        ]

    async def status(self) -> dict[str, Any]:
        settings = self.settings
        ingress = serve.get_deployment_handle("Ingress", FRONT_APP, _check_exists=False)
        totals, caches, *loads = await asyncio.gather(
            broadcast(ingress, "arm_totals"),
            broadcast(self._grammar_service, "stats"),
            *map(self._pools.loads, settings.models),
        )
        return {
            "models": {
                name: {"replicas": [msgspec.structs.asdict(load) for load in pool]}
                for name, pool in zip(settings.models, loads, strict=True)
            },
            "arms": arm_report(settings.routes, totals),
            "cache": caches[0] if caches else {},
        }

    def _arms(self, name: str, caller: Caller, identity: str) -> list[str]:
        if name in self.settings.models:
            return [name]
        weights = self.settings.routes.get(name)
        if weights is None:
            message = f"No model is named {name!r}. Served: {', '.join(self.model_names())}"
            raise RequestError(message, param="model", code="model_not_found", status=404)
        if caller.pinned_arm is None:
            return order_arms(name, weights, caller.session or identity)
        if caller.pinned_arm not in weights:
            message = f"{name!r} has no arm {caller.pinned_arm!r}. Its arms: {', '.join(weights)}"
            raise RequestError(message, param="x-guiderail-arm")
        return [caller.pinned_arm]

    async def _open_on_any(
        self, arms: list[str], generation: Generation[PackedPrompt], entry: Entry, conversation: str
    ) -> EngineRun:
        """The first arm that is up serves. When none is, the request waits for its own."""
        own = Entry(entry.request_id, entry.route, arms[0])
        for entry.model in arms if len(arms) > 1 else ():
            try:
                if await self._pools.is_down(entry.model):
                    raise PoolDown
                run = await self._admit(generation, entry, conversation, has_other_arm=True)
            except (PoolDown, StalePrompt):
                continue
            if entry.model != own.model:
                self.accounts.fell_back(own)
                self._pools.wake(own.model, self._patience_s(own.model))
            return run
        entry.model = own.model
        deadline = time.monotonic() + self._patience_s(own.model)
        while time.monotonic() < deadline:
            try:
                return await self._admit(generation, entry, conversation, has_other_arm=False)
            except StalePrompt:
                await asyncio.sleep(4 * RETRY_PAUSE_S)
        message = f"{own.model!r} is being replaced or started"
        raise RequestError(message, code="unavailable", status=503)

    async def _admit(
        self,
        generation: Generation[PackedPrompt],
        entry: Entry,
        conversation: str,
        *,
        has_other_arm: bool,
    ) -> EngineRun:
        model = entry.model
        family = await self._catalog.family(model)
        settings = self._catalog.models[model]
        waits = settings.wake_timeout_s, self.settings.silent_engine_timeout_s
        new_finder = partial(AttemptFinder, self._pools, model, conversation, *waits, has_other_arm)
        turns: list[Turn] = []
        copied = 0
        for whole in generation.prompts:
            try:
                prompt, prepared = await self._prompts.terms_and_ids(entry.request_id, model, whole)
            except RequestError as error:
                raise StalePrompt if error.code == NOT_LOADED else error from None
            if prepared.table_digest != family.vocabulary.table.digest:
                raise StalePrompt
            if prepared.constraint:
                entry.constraint = prepared.constraint.type.value
            copied += generation.n * (len(prepared.prompt) + sum(map(len, prepared.images)))
            limits.enforce(copied, limits.BYTES_OF_ALL_CHOICES, "bytes of ids and images", "n")
            budget = _budget(
                family, prompt, generation.thinking_budget, settings.max_thinking_tokens
            )
            for sample in range(generation.n):
                sampling = _for_sample(generation.sampling, sample)
                turn_id = f"{entry.request_id}-{len(turns)}"
                request = EngineRequest(turn_id, prepared, sampling, thinking_budget=budget)
                choice = Choice(family, prompt, generation.stop, sampling, off_loop=True)
                turns.append(Turn(request, choice, new_finder(spares_one=settings.spare_replica)))
        run = EngineRun(entry.request_id, model, turns, generation.n, copied > _BYTES_AT_ONCE)
        await run.admission()
        return run

    async def _context(self, model: str) -> int | None:
        context = await self._pools.context(model)
        if context is None:
            self._pools.wake(model, self._patience_s(model))
        return context

    def _patience_s(self, model: str) -> float:
        settings = self.settings.models.get(model)
        return settings.wake_timeout_s if settings else 0


def _budget(
    family: Family, prompt: Conversation | PlainPrompt, *ceilings: int | None
) -> ThinkingBudget | None:
    tokens = min((most for most in ceilings if most is not None), default=None)
    if tokens is None or not isinstance(prompt, Conversation) or not family.thinks(prompt):
        return None
    return ThinkingBudget(tokens, prompt.terms())


def _for_sample(sampling: Sampling, sample: int) -> Sampling:
    """With one seed, every sample of a prompt would be the same."""
    if sampling.seed is None or sample == 0:
        return sampling
    return msgspec.structs.replace(sampling, seed=(sampling.seed + sample) % (1 << 63))
