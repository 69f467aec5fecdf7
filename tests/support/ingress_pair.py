"""Real ingress apps that share a real Redis, in one process, before engines that follow a script.

The routes, the pipeline, the turns and the parsers are the product's own.
"""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from unittest.mock import patch

import httpx

from guiderail.deployments.engine.thinking_budget import BudgetKeeper
from guiderail.deployments.ingress import pipeline
from guiderail.deployments.ingress.background.ledger import LEASES
from guiderail.deployments.ingress.http.app import create_app
from guiderail.deployments.ingress.http.background_responses import BackgroundResponses
from guiderail.deployments.ingress.routing.homes import Homes
from guiderail.deployments.ingress.routing.view import PoolView
from guiderail.deployments.messages import (
    Admitted,
    Declined,
    Delta,
    EngineLoad,
    Refusal,
    TokenLogprobs,
    count_ids,
)
from guiderail.deployments.preprocessor.preparation import tokenized, unpack_prompt
from guiderail.deployments.settings import FrontSettings
from tests.support import model_files
from tests.support.replayed_api import FOLDERS, HELLO
from tests.support.sse import documents
from tests.support.tenant_ingresses import Copies

CONTEXT = 8192
_TICK_S = 0.002
_QUIET_S = 0.5


def family_of(model):
    return model_files.family_of(FOLDERS[model]())


async def until(condition, most_s=20):
    async with asyncio.timeout(most_s):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(_TICK_S)
    return result


class Engines:
    """One ingress's calls to the engines, to a preprocessor, and for the models' files."""

    def __init__(self, site):
        self.site, self.homes, self.views = site, Homes(), {}
        self.open = 0
        self.writes_junk = False

    def view(self, model):
        view = self.views.setdefault(model, PoolView())
        running, digest = 4 * self.site.is_full, family_of(model).vocabulary.table.digest
        load = EngineLoad(
            model, running, 0, CONTEXT, serving_since=0, max_running=4, table_digest=digest
        )
        view.update(
            {} if model in self.site.down else {model: (time.time(), load)}, time.monotonic()
        )
        return view

    async def watch(self, model):
        self.view(model)

    async def update(self, models):
        self.models = models

    async def family(self, model):
        return family_of(model)

    def wake(self, model, most_s):
        self.view(model)

    async def wait_in_line(self, model, most_s):
        await self.view(model).changed(_TICK_S)

    async def terms_and_ids(self, request_id, model, prompt):
        if self.site.preprocessor_fault:
            raise self.site.preprocessor_fault
        prepared = tokenized(family_of(model), unpack_prompt(prompt.whole), CONTEXT)
        return unpack_prompt(prompt.terms), prepared

    async def generate(self, model, replica, request):
        self.site.requests.append((model, request))
        self.open += 1
        try:
            await until(lambda: self.site.admits)
            if self.site.is_full and not request.resumed:
                yield Declined(replica, "full")
            elif self.site.refusal:
                yield Refusal(self.site.refusal, "min_tokens")
            else:
                yield Admitted(replica, count_ids(request.prepared.prompt), CONTEXT)
                async for delta in self._write(family_of(model), request):
                    yield delta
        finally:
            self.open -= 1

    async def _write(self, family, request):
        site, written, vocabulary = self.site, list(request.generated), family.vocabulary
        script = [*vocabulary.encode_markup(site.output), vocabulary.table.stop_ids[0]]
        if budget := request.thinking_budget:
            script = _within(BudgetKeeper(family, budget, ()), script)
        script = script[: request.sampling.max_tokens]
        assert written == script[: len(written)]
        while True:
            try:
                await until(lambda: self.writes_junk or len(written) < site.allowed, _QUIET_S)
            except TimeoutError:
                yield Delta([])  # As a replica does. Events that awaited a check go out with it.
                continue
            if self.writes_junk:
                yield Delta(list(vocabulary.encode_markup(" junk")))
                await asyncio.sleep(_TICK_S)
                continue
            first, group = not written, script[len(written) : len(written) + site.chunk]
            written.extend(group)
            reason = "stop" if group[-1] in vocabulary.table.stop_ids else "length"
            odds = [TokenLogprobs(-1 / (1 + token)) for token in group]
            site.written = len(written)
            yield Delta(
                group,
                reason if len(written) == len(script) else None,
                cached_tokens=2 if first else 5 * request.resumed,
                logprobs=None if request.sampling.logprobs is None else odds,
            )


def _within(keeper, script):
    """The script with its reasoning cut at the budget. Its close must be one token."""
    kept = keeper.within_budget(Delta(script)).token_ids
    (close,) = keeper.close_reasoning(len(script)).token_ids
    return [*kept, *script[script.index(close) :]]


class Ingress:
    def __init__(self, site):
        self.site, self.engines = site, Engines(site)
        parts = dict.fromkeys(("Pools", "Prompts", "Catalog"), lambda *_: self.engines)
        with (
            patch.multiple(pipeline, **parts, RayCopies=Copies),
            patch.object(pipeline.Census, "ingresses", lambda _: len(site.all)),
        ):
            self.pipeline = pipeline.ClusterPipeline(None, None)
        self.pipeline.accounts.listeners.append(lambda entry: site.ended.append(entry.record))
        background = BackgroundResponses(self.pipeline, lambda: site.settings)
        self.writers = background.writers
        self._awake, self._connect = asyncio.Event(), background.store.redis
        self._awake.set()
        self._calls = 0
        self.writers._ledger._connect = self._connect_when_awake
        self.app = create_app(
            self.pipeline, lambda: site.settings, behind_serve=False, background=background
        )
        self.http = httpx.AsyncClient(
            transport=httpx.ASGITransport(self.app), base_url="http://api/v1/responses"
        )

    async def create(self, headers=None, **body):
        body = {"model": "glm47", "input": HELLO, "background": True, **body}
        return await self.http.post("http://api/v1/responses", json=body, headers=headers)

    async def begun(self, headers=None, **body):
        return (await self.create(headers, **body)).raise_for_status().json()["id"]

    async def status(self, response_id):
        return (await self.http.get(response_id)).json()["status"]

    async def events(self, response_id, headers=None, **query):
        """All of them, once the response has ended."""
        reply = await self.http.get(response_id, params={"stream": True, **query}, headers=headers)
        return documents(reply.content) if reply.raise_for_status().content else []

    def follow(self, response_id, seen):
        """Adds to `seen` what follows its last event, until the task is cancelled."""

        async def send(message):
            seen.extend(documents(message["body"]) if message.get("body") else ())

        after = seen[-1]["sequence_number"] if seen else -1
        scope = {
            "type": "http",
            "method": "GET",
            "path": f"/v1/responses/{response_id}",
            "query_string": f"stream=true&starting_after={after}".encode(),
            "headers": [],
        }
        return asyncio.create_task(self.app(scope, asyncio.Event().wait, send))

    def freeze(self):
        """It cannot reach Redis, and its engines write what nobody must see."""
        self._awake.clear()
        self.engines.writes_junk = True

    async def lose_leases_to(self, heir):
        """Once it is frozen. A call of its own that is under way would renew them, or claim."""
        await until(lambda: not self._calls)
        self.site.end_leases()
        await until(lambda: heir.writers)

    async def wake(self):
        self._awake.set()
        await until(lambda: not self.writers)
        self.engines.writes_junk = False

    async def kill(self):
        self.freeze()
        tasks = [self.writers._lookout, *self.writers._tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self.pipeline.tenancy.close()

    @asynccontextmanager
    async def _connect_when_awake(self):
        await self._awake.wait()
        self._calls += 1
        try:
            async with self._connect() as redis:
                yield redis
        finally:
            self._calls -= 1


class Site:
    """`output` is what the model writes, `chunk` tokens at a time, as far as `allowed` tokens."""

    def __init__(self, redis):
        self.redis, self.all, self.requests, self.ended = redis, [], [], []
        self.output, self.chunk, self.allowed, self.written = "Hm.</think>Hi.", 1, CONTEXT, 0
        self.admits, self.is_full, self.down = True, False, set()
        self.refusal = self.preprocessor_fault = None

    async def configure(self, **settings):
        usual = {
            "models": {name: {"source": name} for name in FOLDERS},
            "routes": {"either": {"glm47": 1, "chatml": 1}},
            "responses_redis_url": self.redis.url,
        }
        self.settings = FrontSettings(**usual | settings)
        for ingress in self.all:
            await ingress.pipeline.configure(self.settings)

    async def ingress(self):
        self.all.append(ingress := Ingress(self))
        await ingress.pipeline.configure(self.settings)
        ingress.writers.look_out()
        return ingress

    def runs(self):
        """The records of the requests that were given a model."""
        return [record for record in self.ended if record.arm]

    def end_leases(self):
        for key in self.redis.client.zrange(LEASES, 0, -1):
            self.redis.client.zadd(LEASES, {key: 0}, xx=True)

    def record(self, response_id):
        (key,) = self.redis.keys(f"guiderail:response:*{response_id}")
        return self.redis.client.hgetall(key)

    def counted(self, what):
        totals = [arm for one in self.all for arm in one.pipeline.accounts.totals().values()]
        return sum(arm.get(what, 0) for arm in totals)

    async def close(self):
        await asyncio.gather(*(ingress.kill() for ingress in self.all))


def anonymous(events):
    """Without what tells one response to a request from another."""
    token = events[0]["response"]["id"].removeprefix("resp_")
    text = json.dumps(events).replace(token, "ID").replace(token[:18], "ID")
    return json.loads(
        text, object_hook=lambda one: {k: v for k, v in one.items() if not k.endswith("ed_at")}
    )
