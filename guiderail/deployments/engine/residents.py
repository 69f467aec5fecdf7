"""The conversations that a replica's prefix cache holds, and what its turns cost.

It follows the cache from outside: least recently used blocks go first, and a prompt's end before
its start. vLLM's exact events would add under a point to the hit rate.
"""

import time
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass

from guiderail.deployments.marks import BLOCK_TOKENS, marks_of, pack_marks
from guiderail.deployments.messages import Delta, EngineRequest, Holdings, count_ids, pack_ids

ACTIVE_S = 300.0
"""A conversation that has been silent for this long no longer counts as taking room."""
MOST_MARKS = 1024
_MOST_CONVERSATIONS = 4096
_COUNTED_AT_ONCE = 256
_RECOUNT_S = 5.0
_FORGETTING = 0.95


@dataclass
class _Resident:
    marks: list[int]
    seen_at: float
    has_returned: bool


@dataclass
class _Rate:
    """Seconds for each unit of work, mostly of the latest work."""

    seconds: float
    units: float

    def add(self, seconds: float, units: float) -> None:
        self.seconds = self.seconds * _FORGETTING + seconds
        self.units = self.units * _FORGETTING + units

    @property
    def value(self) -> float:
        return self.seconds / self.units


@dataclass(eq=False)
class Visit:
    """One turn at this replica."""

    conversation: int
    new_tokens: int
    arrived_at: float
    had_no_wait: bool
    first_token_at: float | None = None


class Residents:
    def __init__(self, kv_tokens: int) -> None:
        self._kv_tokens = kv_tokens
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._residents: OrderedDict[int, _Resident] = OrderedDict()
        self._visits: set[Visit] = set()
        self._prefill = _Rate(0.1, 1000)
        self._turns = _Rate(1, 1)
        self._census: tuple[int, int, bytes] = (0, 0, b"")
        self._counted_at = self._census_until = 0.0

    def arrive(self, conversation: int, marks: list[int], now: float) -> Visit:
        new_tokens = (len(marks) - self._cached_blocks(marks)) * BLOCK_TOKENS
        visit = Visit(conversation, new_tokens, now, had_no_wait=not self._backlog())
        self._visits.add(visit)
        self._keep(conversation, _Resident(marks, now, conversation in self._residents))
        return visit

    def first_token(self, visit: Visit, computed_tokens: int, now: float) -> None:
        visit.first_token_at = now
        # A short prefill is mostly the wait for a step.
        if visit.had_no_wait and computed_tokens >= 4 * BLOCK_TOKENS:
            self._prefill.add(now - visit.arrived_at, computed_tokens)

    def leave(self, visit: Visit, marks: list[int], now: float) -> None:
        """`marks` now take in what the turn wrote."""
        self._visits.remove(visit)
        if visit.first_token_at is not None:
            self._turns.add(now - visit.first_token_at, 1)
            known = self._residents.get(visit.conversation)
            has_returned = known is not None and known.has_returned
            self._keep(visit.conversation, _Resident(marks, now, has_returned))

    def holdings(self, now: float) -> Holdings:
        if now >= self._census_until:
            self._census = self._count(now)
            self._counted_at, self._census_until = now, now + _RECOUNT_S
        rates = self._prefill.value, self._turns.value
        return Holdings(self._kv_tokens, *self._census, self._backlog(), *rates)

    def _backlog(self) -> int:
        return sum(visit.new_tokens for visit in self._visits if visit.first_token_at is None)

    def _keep(self, conversation: int, resident: _Resident) -> None:
        self._residents[conversation] = resident
        self._residents.move_to_end(conversation)
        self._blocks.update(dict.fromkeys(resident.marks[self._cached_blocks(resident.marks) :]))
        for mark in reversed(resident.marks):
            self._blocks.move_to_end(mark)
        while len(self._blocks) * BLOCK_TOKENS > self._kv_tokens:
            self._blocks.popitem(last=False)
        if len(self._residents) > _MOST_CONVERSATIONS:
            self._residents.popitem(last=False)
        # A count walks them all, so a crowd is counted less often.
        crowd = len(self._residents) - _COUNTED_AT_ONCE
        self._census_until = self._counted_at + _RECOUNT_S * crowd / _MOST_CONVERSATIONS

    def _cached_blocks(self, marks: list[int]) -> int:
        return bisect_left(marks, True, key=lambda mark: mark not in self._blocks)

    def _count(self, now: float) -> tuple[int, int, bytes]:
        """Tokens of active conversations, those of the ones that came back, and marks to show."""
        here = {visit.conversation for visit in self._visits}
        active: list[list[int]] = []
        returning: list[list[int]] = []
        shown: set[int] = set()
        for conversation, resident in list(reversed(self._residents.items())):
            cached = resident.marks[: self._cached_blocks(resident.marks)]
            if conversation in here or now - resident.seen_at < ACTIVE_S:
                active.append(cached)
                returning.append(resident.marks if resident.has_returned else [])
            elif not cached:
                del self._residents[conversation]
            is_evicted = 2 * len(cached) < len(resident.marks)
            if len(shown) < MOST_MARKS:
                shown.update(_landmarks(cached), () if is_evicted else (conversation,))
        return _tokens_in(active), _tokens_in(returning), pack_marks(shown)


class Stay:
    """Tells `Residents` of one request, from its admission on."""

    def __init__(self, residents: Residents, request: EngineRequest) -> None:
        self._residents, self._request = residents, request
        self._written = list(request.generated)
        self._marks = self._mark()
        self._visit = residents.arrive(request.conversation_mark, self._marks, time.monotonic())

    def wrote(self, delta: Delta) -> None:
        if delta.token_ids and self._visit.first_token_at is None:
            computed = count_ids(self._request.prepared.prompt) - delta.cached_tokens
            if self._request.lease:  # The time of a read says nothing of a prefill's.
                computed = 0
            self._residents.first_token(self._visit, computed, time.monotonic())
        self._written += delta.token_ids

    def end(self) -> None:
        tokens = count_ids(self._request.prepared.prompt) + len(self._written)
        marks = self._mark() if tokens // BLOCK_TOKENS > len(self._marks) else self._marks
        self._residents.leave(self._visit, marks, time.monotonic())

    def _mark(self) -> list[int]:
        ids = self._request.prepared.prompt + pack_ids(self._written)
        return marks_of(ids, self._request.sampling.cache_salt)


def _tokens_in(prompts: list[list[int]]) -> int:
    """What several share counts once. Sorted, each shares the most with the one before it."""
    ordered = sorted(prompts)
    return BLOCK_TOKENS * (sum(map(len, ordered)) - sum(map(_shared_blocks, ordered, ordered[1:])))


def _shared_blocks(one: list[int], other: list[int]) -> int:
    places = range(min(len(one), len(other)))
    return bisect_left(places, True, key=lambda place: one[place] != other[place])


def _landmarks(marks: list[int]) -> list[int]:
    """Dense where prompts part: near the start for a shared opening, near the end for a turn."""
    steps = [1 << power for power in range(len(marks).bit_length())]
    return [marks[place] for step in steps for place in (step - 1, -step)]
