"""The one way from a decoded request to engines: it names the arms, and starts the first turn."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import msgspec
from ray import serve

from guiderail.deployments.catalog import Catalog
from guiderail.deployments.ingress.accounts import Accounts, arm_report, moves_report
from guiderail.deployments.ingress.assignments import assign
from guiderail.deployments.ingress.census import Census
from guiderail.deployments.ingress.contract import (
    Addressee,
    Caller,
    PackedPrompt,
    Tokenized,
    Troubles,
)
from guiderail.deployments.ingress.journal import Arm, Journal
from guiderail.deployments.ingress.prompts import Prompts
from guiderail.deployments.ingress.record import Entry, conversation_id
from guiderail.deployments.ingress.redis_watch import RedisWatch
from guiderail.deployments.ingress.routing.arms import conversation_name, order_arms, served_name
from guiderail.deployments.ingress.routing.pools import Pools, broadcast
from guiderail.deployments.ingress.routing.turn_state import Course, TurnState
from guiderail.deployments.ingress.routing.view import ReplicaView
from guiderail.deployments.ingress.streams.run import EngineRun
from guiderail.deployments.ingress.streams.turn import Turn
from guiderail.deployments.ingress.tenants.ray_copies import RayCopies
from guiderail.deployments.ingress.tenants.rights import check_pin, claim_of, salted
from guiderail.deployments.ingress.tenants.tenancy import Tenancy, Ticket
from guiderail.deployments.ingress.troubles import pools_with, publish_troubles
from guiderail.deployments.messages import EngineLoad, Holdings
from guiderail.deployments.preprocessor.preparation import check_token_ids
from guiderail.deployments.settings import (
    FRONT_APP,
    NO_TENANT,
    FrontSettings,
    prefill_pool,
    redis_url_on_node,
)
from guiderail.errors import RequestError
from guiderail.parsers.dialects.generation import Generation


class ClusterPipeline:
    settings: FrontSettings

    def __init__(self, preprocessor: Any, grammar_service: Any) -> None:
        self._grammar_service = grammar_service
        self._catalog = Catalog()
        self._pools = Pools()
        self._prompts = Prompts(preprocessor, self._catalog, self.context)
        self.accounts = Accounts()
        self.records = self.accounts.inquiries
        self._census = Census()
        self.tenancy = Tenancy(RayCopies(), self._census.ingresses)
        self.accounts.listeners.append(self.tenancy.count)
        self._redis = RedisWatch()
        self._publisher: asyncio.Task[None] | None = None

    async def configure(self, settings: FrontSettings) -> None:
        models, redis_url = settings.models, redis_url_on_node(settings.redis_url)
        responses_url = settings.responses_redis_url_on_node()
        await self._redis.use({"redis_url": redis_url, "responses_redis_url": responses_url})
        await asyncio.gather(*map(self._pools.watch, _pool_names(settings)))
        await self._catalog.update(models)
        await self.accounts.configure(settings)
        self.settings = settings
        self._pools.homes.use(redis_url)
        self._prompts.compile_timeout_s = settings.grammars.compile_timeout_s
        self.tenancy.configure(settings)

    async def close(self) -> None:
        """Writes what has been counted and not yet written."""
        await self.tenancy.close()
        await self.accounts.close()

    def model_names(self) -> list[str]:
        return [*self.settings.models, *self.settings.routes]

    async def open(
        self, generation: Generation[PackedPrompt], caller: Caller, journal: Journal | None = None
    ) -> EngineRun:
        conversation = conversation_name(caller, generation.prompts[0], generation.cache_key)
        if journal and journal.arm:
            route, arms = journal.arm.route, [journal.arm.model]
            if arms[0] not in self.settings.models:
                message = f"{arms[0]!r} is no longer served"
                raise RequestError(message, code="model_not_found", status=404)
        else:
            route, arms = self._place(generation, conversation, caller)
        views = {arm: self._pools.view(arm) for arm in arms}
        prefillers = {
            arm: self._pools.view(prefill_pool(arm))
            for arm in arms
            if self.settings.models[arm].prefill
        }
        claim = claim_of(self.settings, caller.tenant, is_flex=generation.is_flex)
        course = Course(
            conversation, views, self.settings, arms[0], prefillers=prefillers, claim=claim
        )
        state = TurnState(course, resumed=bool(journal and journal.taken_over))
        request_id, generation = caller.request_id, salted(generation, caller.tenant)
        turns = len(generation.prompts) * generation.n
        ticket = await self.tenancy.admit(caller.tenant, turns, taken_over=state.resumed)
        assignments = partial(
            assign, self._prompts, self._catalog, generation, request_id, conversation, claim
        )
        prepare = self.tenancy.metered(ticket, assignments, generation.n)
        run = EngineRun(
            request_id, Turn(state, self._pools, prepare, journal=journal), generation.n
        )
        caller.entry.holds += 1
        run.on_close = partial(self._closed, caller.entry, ticket, run)
        try:
            await run.admission()
        except RequestError as error:
            if error.param == "prompt":
                error.param = generation.prompt_param
            raise
        if journal and state.table_digest:
            journal.arm = Arm(route, course.model, state.table_digest)
        return run

    def release(self, entry: Entry) -> None:
        self.accounts.release(entry)

    def address(self, addressee: Addressee, caller: Caller) -> None:
        with suppress(RequestError):
            self._place(
                addressee, conversation_name(caller, addressee, addressee.cache_key), caller
            )

    async def tokenize(self, model: str, prompt: PackedPrompt, caller: Caller) -> Tokenized:
        arm = self._arms(model, caller, conversation_name(caller, prompt))[0]
        token_ids = await self._prompts.token_ids(caller.request_id, arm, prompt)
        return Tokenized(token_ids, self._pools.view(arm).context)

    async def token_bytes(
        self, model: str, token_ids: Sequence[int], caller: Caller
    ) -> list[bytes]:
        family = await self._catalog.family(self._arms(model, caller, "")[0])
        check_token_ids(family, tuple(token_ids), param="tokens")
        return [family.vocabulary.table.tokens[token_id] for token_id in token_ids]

    async def context(self, name: str) -> int | None:
        """For a route, the least among the arms that take traffic and have a replica."""
        arms = self._arms(name, Caller(""), "")
        return min(filter(None, (self._pools.view(arm).context for arm in arms)), default=None)

    async def missing_models(self) -> list[str]:
        models = self.settings.models.items()
        return [name for name, model in models if await self._serving(name) < model.replicas.min]

    def troubles(self) -> Troubles:
        now, models = time.monotonic(), self.settings.models
        pools = {name: self._pools.view(name) for name in _pool_names(self.settings)}
        decoders = {name: pools[name] for name in models}
        found = Troubles(
            missing_prefill_pools=[
                name
                for name, model in models.items()
                if model.prefill
                and len(pools[prefill_pool(name)].replicas) < model.prefill.replicas.min
            ],
            missing_deployments=self._census.missing(),
            # A prefiller's steps are long, and decoders do the work of one that stalls.
            stalled_models=pools_with(ReplicaView.is_stalled, decoders, now),
            silent_models=pools_with(ReplicaView.is_silent, pools, now),
            redis_is_down=self._redis.is_down,
        )
        return cast(Troubles, {kind: value for kind, value in found.items() if value})

    def watch_troubles(self) -> None:
        """In a replica, once it is configured."""
        if self._publisher is None:
            self._census.follow()
            self._publisher = asyncio.create_task(publish_troubles(self._all_troubles))

    async def status(self) -> dict[str, Any]:
        settings, guards = self.settings, self.accounts.guards
        ingresses = serve.get_deployment_handle("Ingress", FRONT_APP, _check_exists=False)
        guarded, totals, caches, *loads = await asyncio.gather(
            guards.report(),
            broadcast(ingresses, "arm_totals"),
            broadcast(self._grammar_service, "stats"),
            *map(self._pools.loads, _pool_names(settings)),
        )
        routes = {route: guards.weights(route, arms) for route, arms in settings.routes.items()}
        return {
            "models": {
                name: {"replicas": list(map(_shown, pool)), "moves": moves_report(name, totals)}
                for name, pool in zip(_pool_names(settings), loads, strict=True)
            },
            "arms": arm_report(routes, totals),
            "guards": guarded,
            "cache": caches[0] if caches else {},
            "redis_is_down": self._redis.is_down,
            "troubles": await self._all_troubles(),
        }

    async def usage(self) -> dict[str, Any]:
        return await self.tenancy.usage()

    def _closed(self, entry: Entry, ticket: Ticket, run: EngineRun) -> None:
        self.tenancy.settle(ticket, run)
        self.accounts.closed(entry, run)

    def _arms(self, name: str, caller: Caller, identity: str) -> list[str]:
        name = served_name(self.settings, name, caller.tenant)
        weights: Mapping[str, float] | None = self.settings.routes.get(name)
        if weights is None:
            return [name]
        if caller.pinned_arm is None:
            weights = self.accounts.guards.weights(name, weights)
            return order_arms(name, weights, caller.session or identity)
        check_pin(self.settings, caller.tenant, caller.pinned_arm)
        if caller.pinned_arm not in weights:
            message = f"{name!r} has no arm {caller.pinned_arm!r}. Its arms: {', '.join(weights)}"
            raise RequestError(message, param="x-guiderail-arm")
        return [caller.pinned_arm]

    def _place(
        self, asked: Generation[PackedPrompt] | Addressee, conversation: str, caller: Caller
    ) -> tuple[str, list[str]]:
        """The route and its arms in order, which also go into the request's record."""
        route = served_name(self.settings, asked.model, caller.tenant)
        arms = self._arms(route, caller, asked.user or conversation)
        entry, record = caller.entry, caller.entry.record
        entry.request_id, entry.route = caller.request_id, route
        record.arm, record.revision = arms[0], self.accounts.revisions[arms[0]]
        is_pinned = caller.pinned_arm and route in self.settings.routes
        record.placing = "pinned" if is_pinned else "weighted"
        record.conversation = conversation_id(entry.owner, conversation)
        return route, arms

    async def _all_troubles(self) -> dict[str, object]:
        missing = await self.missing_models()
        return ({"missing_models": missing} if missing else {}) | dict(self.troubles())

    async def _serving(self, model: str) -> int:
        """Replicas that run with the same files as this ingress."""
        try:
            digest = (await self._catalog.family(model)).vocabulary.table.digest
        except RequestError:
            return 0
        replicas = self._pools.view(model).replicas.values()
        return sum(one.has_files(digest) and one.serving_since is not None for one in replicas)


def _pool_names(settings: FrontSettings) -> list[str]:
    models = settings.models
    return [*models, *(prefill_pool(name) for name in models if models[name].prefill)]


def _shown(load: EngineLoad) -> dict[str, Any]:
    """Without the marks, by which a caller could test guesses at other callers' prompts."""
    figures = msgspec.structs.asdict(load) | msgspec.structs.asdict(load.holdings or Holdings())
    figures["tenants"] = turns = Counter[str]()
    for claim, count in load.claims:
        turns[claim.tenant or NO_TENANT] += count
    hidden = ("holdings", "marks", "clock", "claims")
    return {name: value for name, value in figures.items() if name not in hidden}
