"""What an ingress knows of an engine pool: the reports that Serve pushes, and its own turns."""

import asyncio
import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from guiderail.deployments.claims import PLAIN, Claim, places_owed
from guiderail.deployments.marks import tokens_up_to, unpack_marks
from guiderail.deployments.messages import EngineLoad, Holdings

FRESH_S = 5.0
# A replica that failed a call is left alone until its next report, or this long if none come.
SHUNNED_S = 10.0
# Time for a replica's reports to show a conversation that was sent there.
EXPECTED_S = 10
_MOST_DEPARTED = 64

Report = tuple[float, EngineLoad]
"""A load, after the replica's own time of taking it, which tells a new report from a repeat."""


class Outline(NamedTuple):
    """A prompt, as far as placement needs it."""

    conversation: int = -1
    """The conversation's mark."""
    tokens: int = 0
    marks: frozenset[int] = frozenset()


@dataclass
class Count:
    """Of work at a replica: this ingress's as it is now, and the others' as last reported."""

    own: int = 0
    others: int = 0
    _most_own: int = 0

    def add(self, amount: int) -> None:
        self.own += amount
        self._most_own = max(self._most_own, self.own)

    def hear(self, reported: int) -> None:
        """Work of ours that ended while the report was on its way must not pass for others'."""
        self.others = max(0, reported - self._most_own)
        self._most_own = self.own


@dataclass
class ReplicaView:
    name: str
    report: EngineLoad | None = None
    taken_at: float | None = None
    heard_at: float = -math.inf
    shunned_until: float = -math.inf
    turns: Count = field(default_factory=Count)
    backlog: Count = field(default_factory=Count)
    """The new tokens of the turns that have no first token yet."""
    holdings: Holdings = field(default_factory=Holdings)
    marks: frozenset[int] = frozenset()
    _claims: dict[Claim, Count] = field(default_factory=lambda: defaultdict(Count))
    """The turns by their claim."""
    _refused: set[Claim] = field(default_factory=set)
    """The claims that it has declined since its last report."""
    _unreported: list[int] = field(default_factory=lambda: [0, 0])
    """New tokens sent since the last report but one, as the last may have been taken earlier."""
    _expected: dict[int, tuple[int, float]] = field(default_factory=dict)
    """Conversations that were just sent there, with their tokens and until when that counts."""

    @property
    def load(self) -> int:
        return self.turns.own + self.turns.others

    @property
    def serving_since(self) -> float | None:
        return self.report.serving_since if self.report else math.inf

    def is_up(self, now: float) -> bool:
        return self.serving_since is not None and now >= self.shunned_until

    def is_stalled(self, now: float) -> bool:
        """Its step has lasted so long that it gets no new turn."""
        return self.report is not None and self.report.is_stalled and self.is_fresh(now)

    def is_silent(self, now: float) -> bool:
        """Its reports have stopped, by its fault or the controller's."""
        return self.report is not None and not self.is_fresh(now)

    def is_fresh(self, now: float) -> bool:
        return now - self.heard_at < FRESH_S

    def has_files(self, table_digest: str) -> bool:
        return self.report is None or self.report.table_digest == table_digest

    def room(self, now: float) -> float:
        """Free places. No request is refused on a figure that is missing or old."""
        places = self.report.max_running + self.report.max_queued if self.report else math.inf
        return max(0, places - (self.load if self.is_fresh(now) else self.turns.own))

    def owed(self, claim: Claim) -> int:
        """The places that it gives a claim although it is full of others' turns."""
        report = self.report
        return self._owed_of(claim, report.max_running + report.max_queued) if report else 0

    def would_queue(self, claim: Claim) -> bool:
        """Else it has a place in the batch, or pauses another claim's turn for one."""
        report = self.report
        if report is None or self.load < report.max_running:
            return False
        return not self._owed_of(claim, report.max_running)

    @property
    def fill(self) -> float:
        """The share of its KV cache that active conversations take. Unknown counts as full."""
        size = self.holdings.kv_tokens
        return (self.holdings.resident_tokens + sum(self._unreported)) / size if size else 1

    def backlog_s(self, token_s: float, now: float) -> float:
        """Until it has prefilled what came before. It has worked on since its report."""
        worked_s = now - self.heard_at if self.is_fresh(now) else 0
        return self.backlog.own * token_s + max(0, self.backlog.others * token_s - worked_s)

    def is_home_of(self, prompt: Outline, now: float) -> bool:
        return prompt.conversation in self.marks or bool(self._expected_tokens(prompt, now))

    def new_tokens(self, prompt: Outline, now: float) -> int:
        """What it would have to prefill."""
        cached = tokens_up_to(max(prompt.marks & self.marks, default=0))
        if prompt.conversation not in self.marks:
            cached = max(cached, self._expected_tokens(prompt, now))
        return max(0, prompt.tokens - cached)

    def expect(self, conversation: int, tokens: int, now: float) -> None:
        self._expected[conversation] = tokens, now + EXPECTED_S

    def begin_turn(self, new_tokens: int, claim: Claim = PLAIN) -> None:
        self.turns.add(1)
        self._claims[claim].add(1)
        self.backlog.add(new_tokens)
        self._unreported[-1] += new_tokens

    def end_turn(self, claim: Claim = PLAIN) -> None:
        self.turns.own -= 1
        self._claims[claim].own -= 1

    def shun(self, now: float) -> None:
        self.shunned_until = now + SHUNNED_S

    def found_full(self, claim: Claim = PLAIN) -> None:
        self._refused.add(claim)
        if report := self.report:
            self.turns.others = max(0, report.max_running + report.max_queued - self.turns.own)

    def hear(self, taken_at: float, report: EngineLoad, now: float) -> None:
        if taken_at != self.taken_at:
            self.taken_at, self.report, self.heard_at = taken_at, report, now
            self.shunned_until = -math.inf
            self._hear_turns(report)
            self._hear_holdings(report.holdings or Holdings(), now)

    def _hear_turns(self, report: EngineLoad) -> None:
        """A replica of an earlier release tells no claims apart."""
        self.turns.hear(turns := report.running + report.queued)
        reported = dict(report.claims) or {PLAIN: turns}
        for claim in {*self._claims, *reported}:
            count = self._claims[claim]
            count.hear(reported.get(claim, 0))
            if not (count.own or count.others):
                del self._claims[claim]
        self._refused.clear()

    def _hear_holdings(self, holdings: Holdings, now: float) -> None:
        if holdings.marks != self.holdings.marks:
            self.marks = unpack_marks(holdings.marks)
        self.holdings = holdings
        self.backlog.hear(holdings.backlog_tokens)
        self._unreported = [self._unreported[-1], 0]
        self._expected = {mark: one for mark, one in self._expected.items() if now < one[1]}

    def _owed_of(self, claim: Claim, places: int) -> int:
        """How many more of `places` are the claim's."""
        if claim in self._refused:
            return 0
        held = {one: count.own + count.others for one, count in self._claims.items()}
        return max(0, math.ceil(places_owed(claim, held, places)) - held.get(claim, 0))

    def _expected_tokens(self, prompt: Outline, now: float) -> int:
        tokens, until = self._expected.get(prompt.conversation, (0, now))
        return tokens if now < until else 0


class PoolView:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaView] = {}
        """Those that take new turns, so none that starts or drains."""
        self._preparing: Counter[Claim] = Counter()
        """Requests that are being tokenized or prefilled, each of which holds a place."""
        self.departed: deque[ReplicaView] = deque(maxlen=_MOST_DEPARTED)
        """Kept only to tell why a conversation has moved."""
        self.is_known = False
        self._changes = asyncio.Event(), asyncio.Event()

    def update(self, reports: Mapping[str, Report | None], now: float) -> None:
        self.departed.extend(one for name, one in self.replicas.items() if name not in reports)
        self.replicas = {name: self.replicas.get(name) or ReplicaView(name) for name in reports}
        for name, report in reports.items():
            if report:
                self.replicas[name].hear(*report, now)
        self.is_known = True
        self.notify()

    def up(self, now: float) -> list[ReplicaView]:
        return [replica for replica in self.replicas.values() if replica.is_up(now)]

    def homes_of(self, prompt: Outline, now: float) -> list[ReplicaView]:
        return [replica for replica in self.replicas.values() if replica.is_home_of(prompt, now)]

    @property
    def preparing(self) -> int:
        return self._preparing.total()

    def prepare(self, claim: Claim, change: int) -> None:
        self._preparing[claim] += change

    def is_full(self, now: float, claim: Claim = PLAIN) -> bool:
        up = self.up(now)
        if not up or sum(replica.room(now) for replica in up) > self.preparing:
            return False
        return sum(replica.owed(claim) for replica in up) <= self._preparing[claim]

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
