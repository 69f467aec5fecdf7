"""What an ingress knows of an engine pool: the reports that Serve pushes, and its own turns."""

import asyncio
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from guiderail.deployments.messages import EngineLoad

FRESH_S = 5.0
# A replica that failed a call is left alone until its next report, or this long if none come.
SHUNNED_S = 10.0

Report = tuple[float, EngineLoad]
"""A load, after the replica's own time of taking it, which tells a new report from a repeat."""


@dataclass
class ReplicaView:
    name: str
    report: EngineLoad | None = None
    taken_at: float | None = None
    heard_at: float = -math.inf
    shunned_until: float = -math.inf
    own: int = 0
    """The turns that this ingress has there now."""
    most_own: int = 0
    others: int = 0
    """The turns of other ingresses, as last reported."""

    @property
    def load(self) -> int:
        return self.own + self.others

    @property
    def serving_since(self) -> float | None:
        return self.report.serving_since if self.report else math.inf

    def is_up(self, now: float) -> bool:
        return self.serving_since is not None and now >= self.shunned_until

    def is_fresh(self, now: float) -> bool:
        return now - self.heard_at < FRESH_S

    def has_files(self, table_digest: str) -> bool:
        return self.report is None or self.report.table_digest == table_digest

    def room(self, now: float) -> float:
        """Free places. No request is refused on a figure that is missing or old."""
        places = self.report.max_running + self.report.max_queued if self.report else math.inf
        return max(0, places - (self.load if self.is_fresh(now) else self.own))

    def shun(self, now: float) -> None:
        self.shunned_until = now + SHUNNED_S

    def found_full(self) -> None:
        if self.report:
            self.others = max(0, self.report.max_running + self.report.max_queued - self.own)

    def hear(self, taken_at: float, report: EngineLoad, now: float) -> None:
        if taken_at != self.taken_at:
            self.taken_at, self.report, self.heard_at = taken_at, report, now
            self.shunned_until = -math.inf
            # Turns of ours that ended while the report was on its way must not pass for others'.
            self.others = max(0, report.running + report.queued - self.most_own)
            self.most_own = self.own


class PoolView:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaView] = {}
        """Those that take new turns, so none that starts or drains."""
        self.preparing = 0
        """Requests that are being tokenized, each of which holds a place."""
        self.is_known = False
        self._changes = asyncio.Event(), asyncio.Event()

    def update(self, reports: Mapping[str, Report | None], now: float) -> None:
        self.replicas = {name: self.replicas.get(name) or ReplicaView(name) for name in reports}
        for name, report in reports.items():
            if report:
                self.replicas[name].hear(*report, now)
        self.is_known = True
        self.notify()

    def up(self, now: float) -> list[ReplicaView]:
        return [replica for replica in self.replicas.values() if replica.is_up(now)]

    def is_full(self, now: float) -> bool:
        rooms = [replica.room(now) for replica in self.up(now)]
        return bool(rooms) and sum(rooms) <= self.preparing

    @property
    def context(self) -> int | None:
        reports = filter(None, (replica.report for replica in self.replicas.values()))
        return max((report.max_model_len for report in reports), default=None)

    def notify(self) -> None:
        for change in self._changes:
            change.set()
            change.clear()

    async def changed(self, most_s: float, *, ahead: bool = False) -> None:
        """Those that wait `ahead` wake first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(most_s):
                await self._changes[0 if ahead else 1].wait()


@cache
def view_of(app: str) -> PoolView:
    """One in a process, since Serve makes the router that fills it, and passes it nothing."""
    return PoolView()
