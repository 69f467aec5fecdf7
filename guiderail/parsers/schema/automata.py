"""Sets of strings as automata, which unlike regular expressions can be intersected."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import or_
from typing import TypeVar

from guiderail.parsers.schema.characters import ANY_CHARACTER, NO_CHARACTER, Characters

MAX_STATES = 1100

_State = TypeVar("_State", bound=Hashable)
Edges = dict[int, Characters]
"""For each next state, the characters that lead to it."""


class TooLargeError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Automaton:
    """State 0 is the start, and every state leads to an end. With no states, no string fits."""

    edges: tuple[Edges, ...]
    ends: frozenset[int]

    def __contains__(self, text: str) -> bool:
        states = [0] if self.edges else []
        for character in text:
            edges = self.edges[states[0]] if states else {}
            states = [target for target, characters in edges.items() if character in characters]
        return not self.ends.isdisjoint(states)

    def __and__(self, other: "Automaton") -> "Automaton":
        """Raises TooLargeError."""
        if not (self.edges and other.edges):
            return NO_STRING

        def moves(pair: tuple[int, int]) -> Iterator[tuple[Characters, tuple[int, int]]]:
            for mine, these in self.edges[pair[0]].items():
                for theirs, those in other.edges[pair[1]].items():
                    yield these & those, (mine, theirs)

        return explore((0, 0), moves, lambda pair: pair[0] in self.ends and pair[1] in other.ends)

    def characters(self, state: int) -> Characters:
        """All that may come next."""
        return reduce(or_, self.edges[state].values(), NO_CHARACTER)

    def is_free(self, state: int) -> bool:
        """Whether any text may follow, without leaving the state."""
        return state in self.ends and self.edges[state] == {state: ANY_CHARACTER}

    def takes_anything(self) -> bool:
        states = range(len(self.edges))
        return 0 < len(self.ends) == len(states) and all(
            self.characters(state) == ANY_CHARACTER for state in states
        )


NO_STRING = Automaton((), frozenset())


def explore(
    start: _State,
    moves: Callable[[_State], Iterable[tuple[Characters, _State]]],
    is_end: Callable[[_State], bool],
) -> Automaton:
    """The states that `moves` reaches, numbered breadth first. Raises TooLargeError."""
    states, numbers = [start], {start: 0}
    edges: list[Edges] = []
    for state in states:
        edges.append({})
        for characters, target in moves(state):
            if characters.ranges:
                number = numbers.setdefault(target, len(states))
                if number == len(states):
                    states.append(target)
                edges[-1][number] = edges[-1].get(number, NO_CHARACTER) | characters
        if len(states) > MAX_STATES:
            raise TooLargeError
    return _without_dead_ends(edges, [n for n, state in enumerate(states) if is_end(state)])


def _without_dead_ends(edges: list[Edges], ends: list[int]) -> Automaton:
    sources: list[list[int]] = [[] for _ in edges]
    for source, targets in enumerate(edges):
        for target in targets:
            sources[target].append(source)
    live, pending = set(ends), list(ends)
    while pending:
        found = set(sources[pending.pop()]) - live
        live |= found
        pending += found
    numbers = {old: new for new, old in enumerate(sorted(live))}
    kept = ({numbers[t]: one for t, one in edges[old].items() if t in live} for old in numbers)
    return Automaton(tuple(kept), frozenset(numbers[end] for end in ends))


@lru_cache(maxsize=64)
def of_length(least: int, most: int | None, characters: Characters = ANY_CHARACTER) -> Automaton:
    """Raises TooLargeError."""

    def moves(count: int) -> Iterator[tuple[Characters, int]]:
        if most is None or count < most:
            yield characters, min(count + 1, least if most is None else most)

    return explore(0, moves, lambda count: count >= least)


def other_than(texts: Iterable[str]) -> Automaton:
    """Every string but these. Raises TooLargeError."""

    def moves(rests: frozenset[str]) -> Iterator[tuple[Characters, frozenset[str]]]:
        firsts = "".join(sorted({rest[:1] for rest in rests}))
        yield ~Characters.of(firsts), frozenset()
        for first in firsts:
            yield Characters.of(first), frozenset(rest[1:] for rest in rests if rest[:1] == first)

    return explore(frozenset(texts), moves, lambda rests: "" not in rests)
