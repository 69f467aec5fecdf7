"""In which order an engine's turns run, and which is paused for one that waits. It does no I/O.

A turn's *standing* is what its claim holds ahead of it, over the claim's share. The lowest runs
first. So every claim's first turn goes before any second one, and an idle engine is anybody's.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from guiderail.deployments.claims import Claim

BATCH_PATIENCE_S = 30.0
"""Batch work that has had no place for this long gets one, for a slice."""
SLICE_TOKENS = 32
# A long turn may have to be read again after a pause, so its slice is longer.
_READ_FOR_EACH_WRITTEN = 64
_LONGEST_SLICES = 16
# Turns grow at uneven rates, and near equals must not pause each other by turns.
_CLEARLY_LESS = 0.9
_AN_INSTANT_S = 1e-3


@dataclass(eq=False)
class Contender:
    """A turn in an engine."""

    claim: Claim
    order: tuple[int, float]
    """Among its claim's turns: the request's `priority`, then its arrival."""
    tokens: int = 0
    written: int = 0
    """Since its last pause."""
    is_running: bool = False
    is_ready: bool = True
    """It waits for nothing but a place."""
    is_rescued: bool = False
    """It was given its place so that its batch claim would not starve."""

    @property
    def slices(self) -> float:
        return self.written / (SLICE_TOKENS + self.tokens // _READ_FOR_EACH_WRITTEN)


class Place(NamedTuple):
    """In the line, which is sorted by all but `turn`."""

    is_spare: bool
    """It runs only on what the others leave."""
    standing: float
    served_at: float
    is_waiting: bool
    order: tuple[int, float]
    turn: Contender


class FairOrder:
    def __init__(self, least_tokens: int) -> None:
        """A turn counts by its KV, and at least as `least_tokens`, which is one place's part."""
        self._least_tokens = max(1, least_tokens)
        self._turns: dict[Claim, set[Contender]] = defaultdict(set)
        self._served_at: dict[Claim, float] = {}

    @property
    def is_contested(self) -> bool:
        return len(self._turns) > 1

    def add(self, turn: Contender) -> None:
        self._turns[turn.claim].add(turn)

    def remove(self, turn: Contender, now: float) -> None:
        self._turns[turn.claim].remove(turn)
        if turn.written:
            self._served_at[turn.claim] = now
        if not self._turns[turn.claim]:
            del self._turns[turn.claim]
            self._served_at.pop(turn.claim, None)

    def line(self, now: float) -> list[Place]:
        places = [place for claim in self._turns for place in self._places(claim, now)]
        return sorted(places, key=lambda place: place[:-1])

    def _places(self, claim: Claim, now: float) -> list[Place]:
        turns = sorted(
            self._turns[claim],
            key=lambda turn: (not turn.is_running, not turn.is_ready, turn.order),
        )
        first, served_at = turns[0], self._served_at.setdefault(claim, now - _AN_INSTANT_S)
        is_starved = claim.is_batch and now - served_at >= BATCH_PATIENCE_S
        if first.is_running:
            first.is_rescued = (first.is_rescued or is_starved) and first.slices < 1
            self._served_at[claim] = served_at = now
        is_due = first.is_rescued if first.is_running else is_starved
        places, held = [], 0
        for turn in turns:
            is_spare = claim.is_batch and not (is_due and turn is first)
            standing = held / claim.share
            places.append(
                Place(is_spare, standing, served_at, not turn.is_running, turn.order, turn)
            )
            held += max(turn.tokens, self._least_tokens)
        return places


def next_to_run(line: list[Place]) -> Place | None:
    return next((place for place in line if place.is_waiting and place.turn.is_ready), None)


def to_pause(line: list[Place], waiting: Place) -> Contender | None:
    """The turn that is furthest over its share, if it must make room for one that has none."""
    running = [place for place in line if not place.is_waiting]
    if not running or (last := running[-1]).is_spare < waiting.is_spare:
        return None
    if last.is_spare > waiting.is_spare or waiting.standing < _CLEARLY_LESS * last.standing:
        return last.turn
    if waiting.standing:
        return None

    # There are more claims than places, so they take turns.
    def spent(turn: Contender) -> float:
        weight = 1 if turn.is_rescued else turn.claim.share / waiting.turn.claim.share
        return turn.slices / min(max(1, weight), _LONGEST_SLICES)

    longest = max((one.turn for one in running if one.is_spare == waiting.is_spare), key=spent)
    return longest if spent(longest) >= 1 else None
