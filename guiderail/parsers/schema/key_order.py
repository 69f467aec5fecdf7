"""Rules for a whole object from those of its members, in any order or in the schema's."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial
from math import prod
from typing import NamedTuple

from guiderail.parsers.ebnf import Rules
from guiderail.parsers.schema.object_syntax import ObjectSyntax
from guiderail.parsers.schema.shape import Counts

# Remembering which of n members were written takes 2**n rules. No context-free grammar for all
# their orders is less than exponential.
MAX_TRACKED_REQUIRED = 6
_MAX_TRACKED_IF_STRICT = 10
_MAX_LARGE_SUBSETS_A_TURN = 1280
_MAX_TRACKED_WITH_OPTIONAL = 3
_MAX_COUNTING_RULES = 600
_FEW_STATES = 16
_MAX_INTERLEAVED_MOVES = 2000

Listed = list[tuple[str, bool]]
"""Members, and whether each is required."""
Others = str | Sequence[str] | None
"""The members that may come any number of times."""


class _Extras(NamedTuple):
    """Counts the members that are not required."""

    least: int
    most: int | None

    @classmethod
    def within(cls, counts: Counts, required: int, rules_a_count: int) -> "_Extras":
        highest = max(_MAX_COUNTING_RULES // rules_a_count - 1, 1)
        least, most = counts
        most = None if most is None or most - required > highest else most - required
        return cls(min(max(least - required, 0), highest), most)

    def descending(self) -> range:
        return range(self.least if self.most is None else self.most, -1, -1)

    def after(self, count: int) -> int | None:
        """With one more; None if there is no room."""
        if self.most is None:
            return min(count + 1, self.least)
        return count + 1 if count < self.most else None


class _Subsets:
    """A state is the set of members that were written. The required ones come first."""

    def __init__(self, members: list[str], required: int) -> None:
        self._members = members
        self._required = required
        self.states = 1 << len(members)

    def moves(self, state: int) -> Iterator[tuple[str, int, bool]]:
        """A member, the next state, and whether the member is required."""
        for index, member in enumerate(self._members):
            if not state >> index & 1:
                yield member, state | 1 << index, index < self._required

    def unwritten(self, state: int) -> list[str]:
        return [member for index, member in enumerate(self._members) if not state >> index & 1]

    def is_complete(self, state: int) -> bool:
        return not ~state & (1 << self._required) - 1


class _Tally:
    """For more required members: a state is twice their count, plus one if they left their order.

    In order, each comes once. Out of order, only a repeated key can stand in for a missing one.
    """

    def __init__(self, rules: Rules, members: list[str]) -> None:
        self._members = members
        self.states = 2 * len(members) + 2
        self._from = [members[-1]]
        for member in reversed(members[:-1]):
            self._from.insert(0, rules.choice([member, self._from[0]]))

    def moves(self, state: int) -> Iterator[tuple[str, int, bool]]:
        count, is_mixed = divmod(state, 2)
        if is_mixed:
            yield self._from[0], min(state + 2, self.states - 1), True
            return
        if count < len(self._members):
            yield self._members[count], state + 2, True
        if count + 1 < len(self._members):
            yield self._from[count + 1], state + 3, True

    def unwritten(self, state: int) -> list[str]:
        return self._members

    def is_complete(self, state: int) -> bool:
        return state // 2 == len(self._members)


class _Interleaving:
    """Several lists, each in its own order. A state's digits say how far each has come."""

    def __init__(self, lists: list[Listed]) -> None:
        self._lists = lists
        self.states = prod(len(members) + 1 for members in lists)

    def _rests(self, state: int) -> Iterator[tuple[Listed, int]]:
        """What is left of each list, and the worth of its digit."""
        worth = 1
        for members in self._lists:
            yield members[state // worth % (len(members) + 1) :], worth
            worth *= len(members) + 1

    def moves(self, state: int) -> Iterator[tuple[str, int, bool]]:
        for rest, worth in self._rests(state):
            for passed, (member, needed) in enumerate(rest, start=1):
                yield member, state + passed * worth, needed
                if needed:
                    break

    def unwritten(self, state: int) -> list[str]:
        return [member for member, *_ in self.moves(state)]

    def is_complete(self, state: int) -> bool:
        return not any(needed for rest, _ in self._rests(state) for _, needed in rest)


def interleaved(
    rules: Rules, syntax: ObjectSyntax, lists: list[Listed], other: Others
) -> str | None:
    """The members of each list come in its order. None if that takes too many rules."""
    progress = _Interleaving(lists)
    if progress.states * sum(map(len, lists)) > _MAX_INTERLEAVED_MOVES:
        return None
    return _by_states(rules, syntax, progress, _listed(other), _Extras(0, None))


def any_order(
    rules: Rules,
    syntax: ObjectSyntax,
    required: list[str],
    optional: list[str],
    other: Others,
    counts: Counts = (0, None),
    tracked: int = MAX_TRACKED_REQUIRED,
) -> str:
    """From an expression for each member. There must be members enough for `counts`."""
    few = len(required) + len(optional) <= _MAX_TRACKED_WITH_OPTIONAL
    free = [*([] if few else optional), *_listed(other)]
    progress = (
        _Subsets(required + optional if few else required, len(required))
        if len(required) <= tracked
        else _Tally(rules, required)
    )
    extras = _Extras.within(counts, len(required), progress.states)
    return _by_states(rules, syntax, progress, free, extras)


class LargeObjects:
    """Tracks more required members than `any_order` does by itself, within one grammar's budget."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._subsets_left = _MAX_LARGE_SUBSETS_A_TURN
        self._written: dict[Hashable, str] = {}

    def any_order(
        self, syntax: ObjectSyntax, required: list[str], optional: list[str], others: list[str]
    ) -> str | None:
        """None if there are too few to need it, or too many."""
        key, count = (syntax, *map(tuple, (required, optional, others))), len(required)
        is_large = MAX_TRACKED_REQUIRED < count <= _MAX_TRACKED_IF_STRICT
        if key not in self._written and is_large and 1 << count <= self._subsets_left:
            self._subsets_left -= 1 << count
            rules, size = self._rules, self._rules.size
            self._written[key] = any_order(rules, syntax, required, optional, others, tracked=count)
            rules.size = size  # They take no room from other values.
        return self._written.get(key)


def _by_states(
    rules: Rules,
    syntax: ObjectSyntax,
    progress: _Subsets | _Tally | _Interleaving,
    free: list[str],
    extras: _Extras,
) -> str:
    """A rule for each state and count. A move never leads to a lower state."""
    any_free = [rules.choice(free)] if free else []
    left_open = cache(syntax.left_open)
    free_exits = [rules.choice(found)] if (found := [*filter(None, map(left_open, free))]) else []
    # The compiler's work grows with the names in all rules, so many states share each start.
    start = cache(rules.add) if progress.states > _FEW_STATES else str
    after: dict[tuple[int, int], str] = {}

    def rule(state: int, count: int, lead: str, end: str, *, is_first: bool = False) -> str:
        choices, loops = [], []
        for member, then, is_required in [
            *progress.moves(state),
            *((m, state, False) for m in any_free),
        ]:
            counted = count if is_required else extras.after(count)
            if (then, counted) == (state, count) and not is_first:
                loops.append(start(f"{lead} {member}"))
            elif counted is not None:
                choices.append(f"{start(f'{lead} {member}')} {after[then, counted]}")
        exits = [*filter(None, map(left_open, progress.unwritten(state))), *free_exits]
        choices += [start(f"{lead} {one}") for one in exits]
        # Where no member is left to write, the count is one that this state never has.
        if not (choices or loops) or (count >= extras.least and progress.is_complete(state)):
            choices.append(end)
        return rules.recursive(
            lambda itself: " | ".join([f"{one} {itself}" for one in loops] + choices)
        )

    for state in reversed(range(progress.states)):
        for count in extras.descending():
            after[state, count] = rule(state, count, syntax.later, syntax.close)
    if (syntax.first, syntax.empty) == (syntax.later, syntax.close):
        return after[0, 0]
    return rule(0, 0, syntax.first, syntax.empty, is_first=True)


def in_order(
    rules: Rules,
    syntax: ObjectSyntax,
    members: Listed,
    other: Others,
    counts: Counts = (0, None),
) -> str:
    """From each member and whether it is required. The others may come anywhere."""
    others = [rules.choice(_listed(other))] if other else []
    extras = _Extras.within(counts, sum(needed for _, needed in members), len(members) + 1)
    # From the last member back, by the count so far: what may follow a key's opening quote, and
    # what may follow a value. Both are missing where the count can no longer be met.
    from_key: dict[int, list[str]] = {count: [] for count in extras.descending()}
    may_end = True

    def starts(count: int, after_value: dict[int | None, str]) -> list[str]:
        then = after_value.get(extras.after(count))
        return from_key[count] + [f"{member} {then}" for member in others if then]

    def after_values() -> dict[int | None, str]:
        found: dict[int | None, str] = {}

        def body(count: int, itself: str) -> str:
            options = [f"{syntax.later} {one}" for one in starts(count, found | {count: itself})]
            return " | ".join([*options, syntax.close] if ends(count) else options)

        for count in extras.descending():
            if ends(count) or starts(count, found):
                found[count] = rules.recursive(partial(body, count))
        return found

    def ends(count: int) -> bool:
        return may_end and count >= extras.least

    after_value = after_values()
    for member, needed in reversed(members):
        for count, later in from_key.items():
            then = after_value.get(count if needed else extras.after(count))
            options = ([f"{member} {then}"] if then else []) + ([] if needed else later)
            from_key[count] = [rules.choice(options)] if options else []
        may_end = may_end and not needed
        after_value = after_values()
    options = [f"{syntax.first} {start}" for start in starts(0, after_value)]
    return rules.add(" | ".join([*options, syntax.empty] if ends(0) else options))


def _listed(other: Others) -> list[str]:
    return [other] if isinstance(other, str) else list(other or ())
