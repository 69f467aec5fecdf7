"""A model of a pool under agents' traffic, in simulated time, with the product's own routing.

A replica is GLM-4.7-FP8 on eight H200 by arithmetic. It prefills one turn at a time, in chunks
between decode steps, and evicts the least recently used blocks that no turn holds.
"""

import heapq
import itertools
import random
from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from guiderail.deployments.replica_order import order_replicas

from guiderail.deployments.engine.residents import Residents, Visit
from guiderail.deployments.ingress.routing.replica_order import Need, pick
from guiderail.deployments.ingress.routing.view import Outline, PoolView, ReplicaView
from guiderail.deployments.marks import BLOCK_TOKENS, CHECKSUM_BITS
from guiderail.deployments.messages import EngineLoad

Session = Sequence[dict[str, Any]]

OURS, RELEASED, ROUND_ROBIN, INFINITE = RULES = (
    "Guiderail",
    "Hash, spilling by count",
    "Round robin",
    "Infinite cache",
)
_TOKEN_S, _PAIR_S, _CHUNK_TOKENS = 40e-6, 1.4e-9, 8192
_STEP_S, _STEP_TOKEN_S = 0.012, 14e-9
_MAX_RUNNING, _MAX_QUEUED = 128, 64
_REPORT_PERIOD_S, _REPORT_DELAY_S, _INGRESSES = 0.5, 0.3, 2
_LONGEST_THOUGHT_S, _BETWEEN_SESSIONS_S = 300, 10


@dataclass(frozen=True)
class Load:
    replicas: int
    users_each: int
    seed: int = 0
    kv_tokens: int = 1_700_000
    ramp_s: float = 600
    measured_from_s: float = 900
    until_s: float = 2400


@dataclass(frozen=True)
class Outcome:
    cached_percent: float
    first_token_s: list[float]


@dataclass(eq=False)
class _Turn:
    user: Iterator["_Turn"]
    conversation: int
    blocks: list[int]
    tokens: int
    output_tokens: int
    pause_s: float
    """Before it is sent."""
    is_warm: bool
    """The simulation joins a session midway, and so takes its history for cached."""
    marks: list[int]
    """Its blocks again, or none for a rule that reads no reports."""
    sent_at: float = 0
    cached: int | None = None
    first_token_at: float | None = None
    seen_as: ReplicaView = field(init=False)
    guessed_new: int = 0
    visit: Visit = field(init=False)


class _Cache:
    def __init__(self, tokens: float) -> None:
        self.room = tokens / BLOCK_TOKENS
        self.held: Counter[int] = Counter()
        self._free: OrderedDict[int, None] = OrderedDict()

    def cached(self, blocks: list[int]) -> int:
        held, free = self.held, self._free
        return BLOCK_TOKENS * bisect_left(blocks, True, key=lambda b: not (b in held or b in free))

    def hold(self, blocks: list[int]) -> int:
        """Returns the tokens that were there."""
        cached = self.cached(blocks)
        self.held.update(blocks)
        for block in blocks:
            self._free.pop(block, None)
        while self._free and len(self._free) + len(self.held) > self.room:
            self._free.popitem(last=False)
        return cached

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            if holders := self.held.pop(block) - 1:
                self.held[block] = holders
            else:
                self._free[block] = None


class _Replica:
    def __init__(self, name: str, pool: "_Pool") -> None:
        self.name, self._pool = name, pool
        self.residents = Residents(pool.load.kv_tokens)
        self.cache = _Cache(pool.load.kv_tokens)
        self.waiting: deque[_Turn] = deque()
        self.decoding: list[tuple[float, int, _Turn]] = []
        self.prefill_tokens = 0
        self._is_prefilling = False
        self._steps = self._counted_at = 0.0
        self._plan = 0

    @property
    def turns(self) -> int:
        return len(self.waiting) + len(self.decoding) + self._is_prefilling

    def report(self) -> EngineLoad:
        queued, holdings = len(self.waiting), self.residents.holdings(self._pool.now)
        counts = self.turns - queued, queued, 0, 0, 0, 0, 0.0, _MAX_RUNNING, _MAX_QUEUED
        return EngineLoad(self.name, *counts, "", holdings)

    def admit(self, turn: _Turn) -> None:
        turn.visit = self.residents.arrive(turn.conversation, turn.marks, self._pool.now)
        self.waiting.append(turn)
        self.prefill_tokens += turn.guessed_new
        self._go_on(self._plan)

    def _go_on(self, plan: int) -> None:
        pool = self._pool
        if plan != self._plan or self._is_prefilling:
            return
        self._plan += 1
        self._steps += (pool.now - self._counted_at) / self._step_s()
        self._counted_at = pool.now
        while self.decoding and self.decoding[0][0] <= self._steps + 1e-6:
            turn = heapq.heappop(self.decoding)[-1]
            self.cache.release(turn.blocks)
            self.residents.leave(turn.visit, turn.marks, pool.now)
            turn.seen_as.end_turn()
            pool.next_turn_of(turn.user)
        wanted = len(self.cache.held) + len(self.waiting[0].blocks) if self.waiting else 0
        if self.waiting and (not self.decoding or wanted <= self.cache.room):
            self._prefill(self.waiting.popleft())
        elif self.decoding:
            pool.after(
                (self.decoding[0][0] - self._steps) * self._step_s(), self._go_on, self._plan
            )

    def _prefill(self, turn: _Turn) -> None:
        cached = self.cache.hold(turn.blocks)
        if endless := self._pool.endless_cache:
            cached = endless.cached(turn.blocks)
            endless.held.update(turn.blocks[cached // BLOCK_TOKENS :])
        turn.cached = cached = turn.tokens - 1 if turn.is_warm else min(cached, turn.tokens - 1)
        new = turn.tokens - cached
        chunks = -(-new // _CHUNK_TOKENS)
        seconds = new * (_TOKEN_S + _PAIR_S * (turn.tokens + cached) / 2)
        self._is_prefilling = True
        self._steps += chunks
        self._pool.after(seconds + chunks * self._step_s(), self._first_token, turn)

    def _first_token(self, turn: _Turn) -> None:
        now = turn.first_token_at = self._counted_at = self._pool.now
        self._is_prefilling = False
        self.residents.first_token(turn.visit, turn.tokens - (turn.cached or 0), now)
        turn.seen_as.backlog.own -= turn.guessed_new
        self.prefill_tokens -= turn.guessed_new
        last_step = self._steps + turn.output_tokens - 1
        heapq.heappush(self.decoding, (last_step, next(self._pool.serials), turn))
        self._go_on(self._plan)

    def _step_s(self) -> float:
        return _STEP_S + _STEP_TOKEN_S * len(self.cache.held) * BLOCK_TOKENS


class _Pool:
    def __init__(self, sessions: Sequence[Session], rule: str, load: Load) -> None:
        self.load, self.now, self.serials = load, 0.0, itertools.count()
        self.endless_cache = _Cache(float("inf")) if rule == INFINITE else None
        self._sessions, self._rule = sessions, rule
        self._random = random.Random(load.seed)
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._replicas = {str(n): _Replica(str(n), self) for n in range(load.replicas)}
        self._in_turn = itertools.cycle(self._replicas)
        self._views = [PoolView() for _ in range(_INGRESSES)]
        self._openings: dict[str, int] = {}
        self._measured: list[_Turn] = []

    def run(self) -> Outcome:
        load = self.load
        self._push(self._reports())
        if self._rule == OURS:
            self._take_reports()
        for user in range(load.replicas * load.users_each):
            self.next_turn_of(self._user(random.Random(f"{load.seed} {user}")))
        while self._events[0][0] < load.until_s:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        served = [turn for turn in self._measured if turn.cached is not None]
        share = sum(turn.cached or 0 for turn in served) / sum(turn.tokens for turn in served)
        waits = [(turn.first_token_at or load.until_s) - turn.sent_at for turn in self._measured]
        return Outcome(100 * share, waits)

    def after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self.serials), action, arguments))

    def next_turn_of(self, user: Iterator[_Turn]) -> None:
        turn = next(user)
        self.after(turn.pause_s, self._send, turn)

    def _reports(self) -> dict[str, tuple[float, EngineLoad]]:
        return {name: (self.now, replica.report()) for name, replica in self._replicas.items()}

    def _take_reports(self) -> None:
        self.after(_REPORT_DELAY_S, self._push, self._reports())
        self.after(_REPORT_PERIOD_S, self._take_reports)

    def _push(self, reports: dict[str, tuple[float, EngineLoad]]) -> None:
        for view in self._views:
            view.update(reports, self.now)

    def _send(self, turn: _Turn) -> None:
        view = self._random.choice(self._views)
        prompt = Outline(turn.conversation, turn.tokens, frozenset(turn.marks))
        replica = self._replicas[self._choose(view, prompt)]
        turn.sent_at, turn.seen_as = self.now, view.replicas[replica.name]
        turn.guessed_new = turn.seen_as.new_tokens(prompt, self.now)
        if self.endless_cache:
            turn.guessed_new = turn.tokens - self.endless_cache.cached(turn.blocks)
        turn.seen_as.begin_turn(turn.guessed_new)
        turn.seen_as.expect(turn.conversation, turn.tokens, self.now)
        if self.now >= self.load.measured_from_s:
            self._measured.append(turn)
        replica.admit(turn)

    def _choose(self, view: PoolView, prompt: Outline) -> str:
        """All rules but ours see the loads with no delay."""
        replicas, name = self._replicas, f"{self.load.seed} {prompt.conversation}"
        if self._rule == ROUND_ROBIN:
            return next(self._in_turn)
        if self._rule == RELEASED:
            return order_replicas({one.name: one.turns for one in replicas.values()}, name, ())[0]
        if self._rule == INFINITE:
            return min(replicas.values(), key=lambda one: (one.prefill_tokens, one.turns)).name
        picked = pick(view.replicas.values(), Need(self.now, name, "", prompt=prompt))
        assert isinstance(picked, ReplicaView), f"no replica can take a turn: {picked}"
        return picked.name

    def _user(self, chance: random.Random) -> Iterator[_Turn]:
        """Starts in the middle of a session, as users are found at a random moment."""

        def turns() -> Iterator[_Turn]:
            (session,) = chance.choices(self._sessions, list(map(len, self._sessions)))
            session = session[chance.randrange(len(session)) :]
            pause_s, is_warm = chance.uniform(0, self.load.ramp_s), True
            while True:
                conversation, blocks = next(self.serials), list[int]()
                for place, line in enumerate(session):
                    pause_s = min(line["think_s"], _LONGEST_THOUGHT_S) if place else pause_s
                    blocks = self._blocks(line, blocks)
                    sizes = line["input_length"], line["output_length"]
                    marks = blocks if self._rule == OURS else []
                    yield _Turn(user, conversation, blocks, *sizes, pause_s, is_warm, marks)
                    is_warm = False
                session, pause_s = chance.choice(self._sessions), _BETWEEN_SESSIONS_S

        user = turns()
        return user

    def _blocks(self, line: dict[str, Any], before: list[int]) -> list[int]:
        """In the form of marks: the group's opening, what the turn before had, then new ones."""
        count = line["input_length"] // BLOCK_TOKENS
        group = self._openings.setdefault(line["group"], next(self.serials))
        shared = min(line["shared"] // BLOCK_TOKENS, count)
        blocks = [place + 1 << CHECKSUM_BITS | group for place in range(shared)]
        blocks += before[shared : min(line["keep"] // BLOCK_TOKENS, count)]
        new = next(self.serials)
        return blocks + [place + 1 << CHECKSUM_BITS | new for place in range(len(blocks), count)]


def simulate(sessions: Sequence[Session], rule: str, load: Load) -> Outcome:
    return _Pool(sessions, rule, load).run()
