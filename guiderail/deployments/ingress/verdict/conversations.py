"""A conversation's requests and scores, and what it adds to its arm's tally.

A conversation gives one value for each figure, which changes with each turn. The tally then loses
the old value and gains the new, so it needs no list of conversations and outlives them.
"""

import math
import zlib
from collections import defaultdict
from typing import NamedTuple

import msgspec

from guiderail import limits
from guiderail.deployments.ingress.record import FAULTS, Record
from guiderail.deployments.ingress.verdict.intervals import on_levels

BINS_AN_OCTAVE = 16
ROUNDING = 1e-7
"""What may be left of a value that was added and taken away again."""
SUMS = (
    *("requests", "errors", "refusals", "cancelled", "checked", "misfits"),
    *("prompt_tokens", "cached_tokens", "completion_tokens"),
)

Changes = dict[str, dict[str, float]]
"""By tally, and by its field."""

_MOST_PARTS = 16


class Place(NamedTuple):
    """Names an arm's tally."""

    route: str
    arm: str
    revision: str
    placing: str
    """As in a record, or `fell_back` for the requests that this arm could not take."""

    @classmethod
    def of(cls, record: Record) -> "Place":
        names = record.route, record.arm, record.revision, record.placing
        return cls(*(name or "" for name in names))

    @property
    def tally(self) -> str:
        return " ".join(self)


class Part(msgspec.Struct, array_like=True):
    """What one conversation has in one tally."""

    requests: int = 0
    errors: int = 0
    refusals: int = 0
    cancelled: int = 0
    checked: int = 0
    """Calls and JSON answers."""
    misfits: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_tokens: int = 0
    first_token_s: float = 0.0
    later_tokens: int = 0
    generation_s: float = 0.0
    request_scores: dict[str, float] = {}
    score: float | None = None
    """Of the whole conversation, which outranks those of its requests."""

    def add(self, record: Record) -> None:
        outcome, tokens, seconds = record.outcome, record.tokens, record.seconds
        self.requests += 1
        self.errors += outcome in FAULTS
        self.refusals += outcome in ("refused", "overloaded")
        self.cancelled += outcome == "cancelled"
        self.checked += record.calls + record.answers
        self.misfits += record.misfit_calls + record.misfit_answers
        self.prompt_tokens += tokens.prompt
        self.cached_tokens += tokens.cached
        self.completion_tokens += tokens.completion
        if seconds.first_token is not None:
            self.first_tokens += 1
            self.first_token_s += seconds.first_token
            if tokens.completion > record.choices:
                self.later_tokens += tokens.completion - record.choices
                self.generation_s += seconds.generation

    def score_request(self, request: str, score: float) -> None:
        self.request_scores[f"{zlib.crc32(request.encode()):x}"] = score
        if len(self.request_scores) > limits.SCORED_REQUESTS:
            del self.request_scores[next(iter(self.request_scores))]

    def count(self, sign: int, tally: dict[str, float]) -> None:
        """A field is a sum's name, or a figure's with a level or a bin."""
        tally["conversations"] += sign
        for name in SUMS:
            if amount := getattr(self, name):
                tally[name] += sign * amount
        scores = self.request_scores.values() if self.score is None else (self.score,)
        for name, amount, per in (
            ("error_rate", self.errors, self.requests),
            ("refusal_rate", self.refusals, self.requests),
            ("misfit_rate", self.misfits, self.checked),
            ("cached_share", self.cached_tokens, self.prompt_tokens),
            ("score", sum(scores), len(scores)),
        ):
            if per:
                for level, share in on_levels(min(1, amount / per)):
                    tally[f"{name} {level}"] += sign * share
        for name, amount, over in (
            ("first_token_s", self.first_token_s, self.first_tokens),
            ("tokens_per_s", self.later_tokens, self.generation_s),
            ("conversation_tokens", self.completion_tokens, 1),
        ):
            if amount > 0 and over > 0:
                tally[f"{name} {round(math.log2(amount / over) * BINS_AN_OCTAVE)}"] += sign


class Watch(msgspec.Struct, array_like=True):
    """What one conversation has in a guard's tally. Its fields start with the side and tenant."""

    tally: str
    prefix: str
    requests: int = 0
    errors: int = 0
    refusals: int = 0
    checked: int = 0
    misfits: int = 0

    def count(self, sign: int, tally: dict[str, float]) -> None:
        tally[f"{self.prefix} conversations"] += sign
        tally[f"{self.prefix} errors"] += sign * self.errors / self.requests
        tally[f"{self.prefix} failures"] += sign * (self.errors + self.refusals) / self.requests
        if self.checked:
            tally[f"{self.prefix} checked"] += sign
            tally[f"{self.prefix} misfits"] += sign * self.misfits / self.checked


class Conversation(msgspec.Struct, array_like=True):
    parts: dict[str, Part] = {}
    """By tally, with the latest last."""
    watches: list[Watch] = []

    def part(self, place: Place) -> Part:
        """For a new request."""
        tally = place.tally
        self.parts[tally] = part = self.parts.pop(tally, None) or Part()
        return part

    def watch(self, new: Watch) -> None:
        for old in self.watches:
            if (old.tally, old.prefix) == (new.tally, new.prefix):
                old.requests += new.requests
                old.errors += new.errors
                old.refusals += new.refusals
                old.checked += new.checked
                old.misfits += new.misfits
                return
        self.watches.append(msgspec.structs.replace(new))

    def to_score(self) -> list[Place]:
        """On each route its latest arm, and one that it was drawn for before any other."""
        places = [Place(*tally.split(" ")) for tally in self.parts]
        served = [place for place in places if place.placing != "fell_back"]
        served.sort(key=lambda place: place.placing == "weighted")
        return list({place.route: place for place in served}.values())

    def count(self, sign: int, changes: Changes) -> None:
        for tally, part in self.parts.items():
            part.count(sign, changes[tally])
        for watch in self.watches:
            watch.count(sign, changes[watch.tally])

    def forget_the_oldest(self) -> None:
        """After they are counted, so they stay in their tallies."""
        del self.watches[:-_MOST_PARTS]
        while len(self.parts) > _MOST_PARTS:
            del self.parts[next(iter(self.parts))]


def add_request(
    record: Record, own_revision: str | None, watches: list[Watch], conversation: Conversation
) -> None:
    """`own_revision` is that of the arm from which the request fell back."""
    place = Place.of(record)
    if record.own_arm and own_revision:
        lost = Place(place.route, record.own_arm, own_revision, "fell_back")
        conversation.part(lost).requests += 1
    conversation.part(place).add(record)
    for watch in watches:
        conversation.watch(watch)


def no_changes() -> Changes:
    return defaultdict(lambda: defaultdict(int))
