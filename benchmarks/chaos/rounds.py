"""A round: the load, one fault in the middle of it, and the wait until the server is whole."""

import asyncio
import itertools
import time
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import psutil

from benchmarks.chaos.cases import CASES, Case
from benchmarks.chaos.client import BROKEN, Client, Failed
from benchmarks.chaos.faults import KINDS, Fault, Server, is_gone
from benchmarks.load import session

RECOVERY_S = 400
_LOOK_S = 0.5
_EVENTS_BEFORE_A_FAULT = 4
# For Serve to notice, since until then a cluster may look whole.
_LEAST_ROUND_S = 8


@dataclass
class Answer:
    case: Case
    client: Client
    content: object = None
    failure: Exception | None = None


@dataclass
class Round:
    fault: Fault
    answers: list[Answer] = field(default_factory=list)
    shown: set[str] = field(default_factory=set)
    """What `/health` said at any time."""
    whole_after_s: float | None = None
    survivors_logs: str = ""
    engines_restarted: int = 0

    @property
    def lost(self) -> list[Answer]:
        return [one for one in self.answers if one.failure]

    @property
    def asked_again(self) -> int:
        return sum(one.client.asked_again for one in self.answers)

    @property
    def longest_pause_s(self) -> float:
        whole = (one for one in self.answers if not one.failure)
        return max((one.client.longest_pause_s for one in whole), default=0.0)

    def changed(self, expected: dict[str, object]) -> list[Answer]:
        whole = (one for one in self.answers if not one.failure)
        return [one for one in whole if one.content != expected[one.case.name]]

    def breaches(self, expected: dict[str, object]) -> list[str]:
        """Of what Guiderail promises."""
        fault = self.fault
        found = [f"{one.case.name} changed to {one.content!r}" for one in self.changed(expected)]
        found += [
            f"{one.case.name} ({one.client.request_id}) was lost: {one.failure!r}"
            for one in self.lost
            if not self._went_with_its_connection(one)
        ]
        if self.asked_again and not fault.may_refuse:
            found.append(f"{self.asked_again} had to ask again")
        if fault.most_pause_s and self.longest_pause_s > fault.most_pause_s:
            found.append(f"a pause of {self.longest_pause_s:.1f} s")
        if self.engines_restarted > ("engine" in fault.name or fault.name == "drain"):
            found.append(f"{self.engines_restarted} engines were restarted")
        if self.whole_after_s is None:
            found.append("the cluster did not become whole")
        return [f"{fault.name}: {one}" for one in found]

    def _went_with_its_connection(self, lost: Answer) -> bool:
        """An ingress that lives logs each request's end, so one with no line had the dead one."""
        if lost.case.outlives_its_ingress or not isinstance(lost.failure, aiohttp.ClientError):
            return False
        is_logged = f'{{"request_id":"{lost.client.request_id}"' in self.survivors_logs
        return self.fault.cuts == "proxy" or (self.fault.cuts == "ingress" and not is_logged)


def cases_for(server: Server) -> list[Case]:
    return [case for case in CASES if server.cluster or not case.needs_a_store]


async def answer(case: Case, client: Client) -> Answer:
    try:
        return Answer(case, client, await case.ask(client))
    except (Failed, *BROKEN) as failure:
        return Answer(case, client, failure=failure)


async def undisturbed(server: Server) -> dict[str, object]:
    """Each case's answer."""
    async with session() as http:
        cases = cases_for(server)
        contents = await asyncio.gather(*(case.ask(Client(http, server.to)) for case in cases))
    return {case.name: content for case, content in zip(cases, contents, strict=True)}


async def play(server: Server, fault: Fault) -> Round:
    result, root, before = Round(fault), psutil.Process(server.to.pid), server.processes()
    cases, is_over = cases_for(server), asyncio.Event()

    async def ask(case: Case, client: Client) -> None:
        result.answers.append(await answer(case, client))

    async def keep_asking(some: list[Case], rest_s: float) -> None:
        """A new request at each beat, so that one which hangs keeps back no other."""
        for case in itertools.cycle(some):
            await asyncio.sleep(rest_s)
            if is_over.is_set():
                return
            load.create_task(ask(case, Client(http, server.to)))

    async def watch_health() -> None:
        while not is_over.is_set():
            result.shown |= await _health(server)
            await asyncio.sleep(_LOOK_S)

    async with session() as http, asyncio.TaskGroup() as load:
        long = {case: Client(http, server.to) for case in cases if case.is_long}
        streams = [load.create_task(ask(case, client)) for case, client in long.items()]
        for client, stream in zip(long.values(), streams, strict=True):
            while client.events < _EVENTS_BEFORE_A_FAULT and not stream.done():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        for client in long.values():
            client.longest_pause_s = 0.0
        load.create_task(keep_asking([case for case in cases if not case.is_long], 1))
        load.create_task(keep_asking(list(long), 6))
        load.create_task(watch_health())
        struck_at = time.monotonic()
        await fault.strike(server)
        await asyncio.sleep(struck_at + _LEAST_ROUND_S - time.monotonic())
        if await _becomes_whole(server, root, before):
            result.whole_after_s = time.monotonic() - struck_at
        is_over.set()
    result.engines_restarted = sum(map(is_gone, before["engine"]))
    if server.cluster and result.lost:
        await asyncio.sleep(1)  # An ingress logs in batches.
        result.survivors_logs = server.cluster.logs()
    return result


async def _becomes_whole(
    server: Server, root: psutil.Process, before: dict[str, list[psutil.Process]]
) -> bool:
    def counts(processes: dict[str, list[psutil.Process]]) -> list[int]:
        """Compilers come and go with the work, and an HAProxy lingers after a reload."""
        return [
            len(processes.get(kind, ())) for kind in KINDS if kind not in ("compiler", "HAProxy")
        ]

    until = time.monotonic() + RECOVERY_S
    while time.monotonic() < until and not is_gone(root):
        if not await _health(server) and counts(server.processes()) == counts(before):
            return True
        await asyncio.sleep(_LOOK_S)
    return False


async def _health(server: Server) -> set[str]:
    """Empty while all is well."""
    with suppress(*BROKEN):
        url = f"http://127.0.0.1:{server.to.port}/health"
        async with asyncio.timeout(3), session() as http, http.get(url) as response:
            said = await response.json() if response.content_type == "application/json" else None
            named = {name for name, value in (said or {}).items() if value and name != "status"}
            return {f"`{name}`" for name in named} | ({str(response.status)} - {"200"})
    return {"no answer"}
