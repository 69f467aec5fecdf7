"""Scripted replicas and a scripted Serve round the real routing core, on a clock that jumps."""

import asyncio
import functools
import inspect
import itertools
import random
import selectors
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

from guiderail.deployments.claims import PLAIN, has_place
from guiderail.deployments.engine.trial import Trial
from guiderail.deployments.ingress.routing.homes import Homes
from guiderail.deployments.ingress.routing.turn_state import Course, TurnState
from guiderail.deployments.ingress.routing.view import Outline, PoolView
from guiderail.deployments.ingress.streams import turn
from guiderail.deployments.ingress.streams.run import EngineRun
from guiderail.deployments.messages import (
    Admitted,
    Declined,
    Delta,
    EngineLoad,
    EngineRequest,
    Lease,
    Prepared,
    Refusal,
)
from guiderail.deployments.settings import FrontSettings, prefill_pool
from guiderail.errors import RequestError
from guiderail.parsers.sampling import Sampling

STEP_S, PREFILL_S, TOKENIZE_S, LOAD_S, LEASE_S = 0.05, 0.6, 0.3, 30, 30
_NEVER_ENDS_S = 5000


class JumpingClock(selectors.DefaultSelector):
    now, standstill = 0.0, 0

    def select(self, timeout=None):
        self.standstill = 0 if timeout else self.standstill + 1
        if self.standstill == 10_000:
            raise RuntimeError("something spins without ever waiting")
        self.now += timeout + 1e-9
        return []


def simulate(scenario):
    """Runs a coroutine function. A scenario that would wait for ever fails at once."""
    clock = JumpingClock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    with (
        patch.object(turn, "time", SimpleNamespace(monotonic=loop.time)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(asyncio.wait_for(scenario(), _NEVER_ENDS_S))


def simulated(test):
    def run(**arguments):
        simulate(functools.partial(test, **arguments))

    run.__name__, run.__signature__ = test.__name__, inspect.signature(test)
    return run


def now():
    return asyncio.get_running_loop().time()


class Replica:
    """Writes the tokens 0, 1, 2 and so on. `fault` is None, crash, kill, vanish or silence."""

    def __init__(self, pool, name):
        self.pool, self.name, self.digest, self.since = pool, name, pool.digest, now()
        self.fault, self.faulty_at, self.is_stalled = None, None, False
        self.held, self.admitted = [], []
        self.trial = Trial(name)
        self.skew = 1000 * len(pool.all) - 500

    def fail(self, fault):
        if not self.fault:
            self.fault, self.faulty_at = fault, now()

    @property
    def claims(self):
        return Counter(request.claim for request in self.held)

    def load(self):
        pool, since = self.pool, None if self.fault else self.since
        running = min(len(self.held), pool.max_running)
        counts = running, len(self.held) - running, 1000, 0, 0, 0, since
        places = pool.max_running, pool.max_queued
        own = {"pairing": pool.pairing, "clock": now() + self.skew, "is_stalled": self.is_stalled}
        own["claims"] = tuple(self.claims.items())
        return EngineLoad(self.name, *counts, *places, self.digest, **own)

    async def generate(self, request):
        places = self.pool.max_running + self.pool.max_queued
        is_full = not has_place(request.claim, self.claims, places)
        if self.fault and now() > self.faulty_at + STEP_S:
            yield Declined(self.name, "dead")
        elif request.prepared.table_digest != self.digest:
            yield Declined(self.name, "stale")
        elif is_full and not request.resumed:
            yield Declined(self.name, "full")
        else:
            self.held.append(request)
            self.admitted.append(request)
            try:
                yield Admitted(self.name, 1, request.sampling.max_tokens)
                async for reply in self._write(request):
                    yield reply
            finally:
                self.held.remove(request)

    async def _write(self, request):
        written, last = len(request.generated), request.sampling.max_tokens
        harm = request.sampling.custom_params or {}
        first, prefill = written, PREFILL_S / STEP_S
        for step in itertools.count(1):
            await asyncio.sleep(STEP_S)
            prefill -= request in self.held[: self.pool.max_running]
            if prefill <= 0 and (harm.get("at") == written or harm.get("after") == written - first):
                self.fail(harm["fault"])
            if self.fault:
                yield Declined(self.name, "dead", crashed=self.fault == "crash")
                return
            if prefill <= 0:
                written += 1
                yield Delta([written - 1], "length" if written == last else None)
            elif step % 100 == 0:
                yield Delta([])


class Prefiller(Replica):
    """Its lease names the request, and the time at which it really ends."""

    async def _write(self, request):
        if request.sampling.custom_params.get("is_unfit"):
            yield Refusal("No.")
            return
        for step in range(1, round(self.pool.prefill_s / STEP_S) + 1):
            await asyncio.sleep(STEP_S)
            if self.fault:
                yield Declined(self.name, "dead", crashed=self.fault == "crash")
                return
            if step % 100 == 0:
                yield Delta([])
        terms = f"{request.request_id} {len(request.generated)} {now() + LEASE_S}".encode()
        yield Delta([-1], "length", lease=Lease("", 0, terms, self.pool.prefill_s + LEASE_S))


class Pool:
    """As Serve does: reports come late, and a faulty replica is dropped and replaced slowly."""

    def __init__(self, name, size, max_running, max_queued, kind=Replica):
        self.name, self.size, self.digest, self.kind = name, size, "files", kind
        self.pairing, self.prefill_s = "weights", 2
        self.max_running, self.max_queued = max_running, max_queued
        self.all, self.listed, self.views, self.reports = {}, [], [], {}
        self.pushes, self._starting = True, []
        for _ in range(size):
            self.add()

    def add(self):
        replica = self.kind(self, f"{self.name}{len(self.all)}")
        self.all[replica.name] = replica
        self.listed.append(replica)
        return replica

    def drain(self, replica):
        self.listed.remove(replica)

    @property
    def working(self):
        return [replica for replica in self.listed if not replica.fault]

    async def control(self):
        while True:
            for replica in list(self.listed):
                noticed_s = 90 if replica.fault == "silence" else 3
                if replica.fault and now() > replica.faulty_at + noticed_s:
                    self.drain(replica)
                elif replica.fault not in ("vanish", "silence"):
                    self.reports[replica.name] = now(), replica.load()
            missing = self.size - len(self.listed) - len(self._starting)
            self._starting += [now() + LOAD_S] * missing
            while self._starting and self._starting[0] <= now():
                del self._starting[0]
                self.add()
            await asyncio.sleep(0.2)
            for view in self.views if self.pushes else ():
                view.update({one.name: self.reports.get(one.name) for one in self.listed}, now())
            await asyncio.sleep(0.3)


@dataclass
class Tokens:
    """Takes the place of a Choice."""

    generated: list = field(default_factory=list)
    finished: bool = False

    @property
    def completion_tokens(self):
        return len(self.generated)

    def feed(self, delta):
        self.generated += delta.token_ids
        self.finished = delta.finish_reason is not None
        return delta.token_ids

    async def late_events(self):
        return []


class Ingress:
    """Takes the place of Pools and of the pipeline."""

    def __init__(self, world):
        self.world, self.tokenized, self.woken, self.sent = world, 0, set(), []
        self.views = {name: PoolView() for name in world.pools}
        self.homes = Homes()
        self.digests = dict.fromkeys(world.pools, "files")
        for name, view in self.views.items():
            world.pools[name].views.append(view)

    async def generate(self, model, name, request):
        replica = self.world.pools[model].all[name]
        self.sent.append((now(), request.request_id, name))
        await asyncio.sleep(self.world.latency())
        if replica.fault == "vanish":  # as the router does when it cannot connect
            if seen := self.views[model].replicas.get(name):
                seen.shun(now())
            await asyncio.Event().wait()
        replies = replica.generate(request)
        replies = replica.trial.of(replies) if request.on_trial else replies
        try:
            async for reply in replies:
                if replica.fault == "silence":
                    await asyncio.Event().wait()
                if replica.fault == "vanish":
                    return
                yield reply
        finally:
            await replies.aclose()

    def wake(self, model, most_s):
        self.woken.add(model)

    async def wait_in_line(self, model, most_s):
        self.woken.add(model)
        await self.views[model].changed(most_s)

    async def ask(self, arms="a", *, tokens=40, choices=1, size=4, talk=None, prompt=None, **harm):
        """Gives the request's `error`, `model`, `texts` by choice, `turns` and `seconds`."""
        claim = harm.pop("claim", PLAIN)
        request_id, started = f"r{next(self.world.serials)}", now()

        async def prepare(model):
            self.tokenized += 1
            await asyncio.sleep(TOKENIZE_S)
            prepared = Prepared(bytes(size), self.digests[model])
            sampling = Sampling(max_tokens=tokens, custom_params=harm)
            requests = [
                EngineRequest(f"{request_id}-{index}", prepared, sampling, claim=claim)
                for index in range(choices)
            ]
            return [turn.Assignment(request, Tokens(), prompt or Outline()) for request in requests]

        views = {arm: self.views[arm] for arm in arms}
        course = Course(talk or request_id, views, self.world.settings, arms[0], claim=claim)
        if self.world.prefillers:
            course.prefillers = {"a": self.views[prefill_pool("a")]}
        state = TurnState(course)
        run = EngineRun(request_id, turn.Turn(state, self, prepare), 1)
        seen = SimpleNamespace(error=None, texts=[[] for _ in range(choices)], turns=run.turns)
        try:
            await run.admission()
            while (steps := await run.read()) is not None:
                for index, events in steps:
                    seen.texts[index] += events
        except RequestError as error:
            seen.error = error.code
        finally:
            run.close()
        seen.model, seen.seconds = run.model, now() - started
        seen.is_whole = not seen.error and seen.texts == [list(range(tokens))] * choices
        return seen

    def start(self, *args, **kwargs):
        return asyncio.create_task(self.ask(*args, **kwargs))


class World:
    """Pools are named by one letter, so `"ab"` is a route's arms in order."""

    @classmethod
    async def of(cls, sizes, *, ingresses=1, seed=0, max_running=4, max_queued=2, **model):
        self = cls()
        self.random, self.serials = random.Random(seed), itertools.count()
        self.pools = {name: Pool(name, n, max_running, max_queued) for name, n in sizes.items()}
        models = {
            name: {"source": name, "replicas": {"min": n, "max": max(n, 1)}} | model
            for name, n in sizes.items()
        }
        self.settings = FrontSettings(models=models, silent_engine_timeout_s=10)
        self.prefillers = None
        if prefill := self.settings.models["a"].prefill:
            name, size = prefill_pool("a"), prefill.replicas.min
            self.pools[name] = self.prefillers = Pool(name, size, 2, prefill.max_queued, Prefiller)
        self.ingresses = [Ingress(self) for _ in range(ingresses)]
        self.ingress, self.pool = self.ingresses[0], self.pools["a"]
        self._controllers = [asyncio.create_task(pool.control()) for pool in self.pools.values()]
        await asyncio.sleep(1)
        return self

    def latency(self):
        return self.random.uniform(0.001, 0.02)

    async def holder(self):
        """Waits for a working replica of the first pool to hold a turn."""
        while True:
            for replica in self.pool.working:
                if replica.held:
                    return replica
            await asyncio.sleep(0.01)
