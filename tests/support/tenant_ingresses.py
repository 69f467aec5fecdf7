"""Whole ingresses in this process, from the gate to the turn, before one scripted replica."""

import asyncio
import json
import time
from collections import Counter
from contextlib import asynccontextmanager
from unittest.mock import patch

import httpx

from guiderail.deployments import catalog
from guiderail.deployments.ingress import pipeline
from guiderail.deployments.ingress.http.app import create_app
from guiderail.deployments.ingress.routing.homes import Homes
from guiderail.deployments.ingress.routing.view import PoolView
from guiderail.deployments.messages import Admitted, Declined, Delta, EngineLoad, count_ids
from guiderail.deployments.preprocessor.preparation import prepare, unpack_prompt
from guiderail.deployments.settings import FrontSettings
from tests.support.model_files import family_of, glm_files

CACHED_TOKENS = 2


class Copies(dict):
    """Takes the place of Ray's store."""

    put, read, delete = dict.__setitem__, dict.copy, dict.__delitem__


class Engines:
    """Each turn stops at `holds_at` tokens until `go_on` is set, and is lost once at `lost_at`."""

    def __init__(self):
        self.requests, self.held = [], Counter()
        self.holds_at = self.lost_at = None
        self.is_full = False
        self.fails = lambda model, request: False
        self.go_on = asyncio.Event()

    def load(self, name="replica"):
        digest, claims = family_of(glm_files()).vocabulary.table.digest, +self.held
        counts = name, claims.total(), 0, 8192, 0, 0, 0, 1.0, 1000, 0, digest
        return EngineLoad(*counts, claims=tuple(claims.items()))

    async def generate(self, model, replica, request):
        if self.is_full:
            yield Declined(replica, "full")
            return
        self.requests.append((model, request))
        self.held[request.claim] += 1
        try:
            last = request.sampling.max_tokens
            yield Admitted(replica, count_ids(request.prepared.prompt), last)
            if self.fails(model, request):
                yield Delta([], "error")
            for written in range(len(request.generated), last):
                if written == self.holds_at:
                    await self.go_on.wait()
                if written == self.lost_at and not request.resumed:
                    return
                yield Delta([500], "length" if written + 1 == last else None, CACHED_TOKENS)
        finally:
            self.held[request.claim] -= 1


class _Pools:
    def __init__(self, engines):
        self.homes, self.generate, self._engines, self._views = (
            Homes(),
            engines.generate,
            engines,
            {},
        )

    def view(self, model):
        return self._views[model]

    def wake(self, model, most_s):
        pass

    async def watch(self, model):
        reports = {name: (time.time(), self._engines.load(name)) for name in ("one", "two")}
        self._views.setdefault(model, PoolView()).update(reports, time.monotonic())

    async def loads(self, model):
        return [self._engines.load()]


class _Prompts:
    def __init__(self, *_):
        self._family = family_of(glm_files())

    async def terms_and_ids(self, request_id, model, prompt):
        return unpack_prompt(prompt.terms), prepare(self._family, unpack_prompt(prompt.whole))

    async def token_ids(self, request_id, model, prompt):
        return [1]


class Ingress:
    def __init__(self, front):
        with (
            patch.object(pipeline, "Pools", lambda: _Pools(front.engines)),
            patch.object(pipeline, "Prompts", _Prompts),
            patch.object(pipeline, "RayCopies", lambda: front.copies),
        ):
            self.pipeline = pipeline.ClusterPipeline(None, None)
        app = create_app(self.pipeline, lambda: self.pipeline.settings, behind_serve=False)
        self._http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://api")

    async def get(self, tenant, path):
        return await self._http.get(path, headers={"x-api-key": f"sk-{tenant}"})

    async def ask(self, tenant, path="/v1/chat/completions", *, headers=None, **fields):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
        headers = {"x-api-key": f"sk-{tenant}"} | (headers or {})
        return await self._http.post(path, content=json.dumps(body | fields), headers=headers)

    async def usage(self, tenant="ops"):
        return (await self.get(tenant, "/usage")).json()["tenants"]


class Front:
    """The key of tenant NAME is sk-NAME, `sk-plain` has no tenant, and `ops` is an admin."""

    def __init__(self, folder, redis_url, tenants):
        self.engines, self.copies, self.ingresses = Engines(), Copies(), []
        tenants = {"ops": {"admin": True}} | tenants
        lines = [f"sk-{name} {name}" for name in (*tenants, "unlisted")]
        (folder / "keys").write_text("\n".join(["sk-plain", *lines]))
        model = {"source": str(glm_files())}
        self.settings = FrontSettings(
            models={"m": model | {"aliases": ["m-*"]}, "next": model, "dark": model},
            routes={"route": {"m": 1, "next": 1, "dark": 0}},
            auth={"keys_file": str(folder / "keys")},
            redis_url=redis_url,
            tenants=tenants,
        )

    async def start(self, count=1):
        started = [Ingress(self) for _ in range(count)]
        self.ingresses += started
        for ingress in started:
            await ingress.pipeline.configure(self.settings)
        return started

    async def stop(self, ingress):
        self.ingresses.remove(ingress)
        await ingress.pipeline.close()

    async def broadcast(self, handle, method):
        return [{} for _ in self.ingresses]


@asynccontextmanager
async def two_ingresses(folder, redis_url, **tenants):
    front = Front(folder, redis_url, tenants)
    with (
        patch.object(catalog, "read_family", lambda _: family_of(glm_files())),
        patch.object(pipeline, "broadcast", front.broadcast),
        patch.object(pipeline.Census, "ingresses", lambda _: len(front.ingresses)),
        patch.object(pipeline.serve, "get_deployment_handle"),
    ):
        await front.start(2)
        try:
            yield front
        finally:
            for ingress in list(front.ingresses):
                await front.stop(ingress)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
