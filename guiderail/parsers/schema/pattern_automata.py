"""Reads a schema's `pattern` as an automaton, lookahead included.

The pattern becomes a graph of nodes. A thread is a place in that graph with the lookaheads that it
has yet to settle, each of which is a set of threads itself. A state is a set of threads too.
What no automaton can hold, such as a backreference, is read so that more strings fit, never fewer.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from guiderail.parsers.schema.automata import Automaton, TooLargeError, explore
from guiderail.parsers.schema.characters import ANY_CHARACTER, ASCII, SURROGATES, Characters
from guiderail.parsers.schema.pattern_dialect import WIDE_SPACES
from guiderail.parsers.schema.patterns import REPEATS, SINGLE, WORD, characters_of, parse

# In nodes made and threads moved, each of a microsecond or two.
_MAX_WORK = 100_000


class _Read(NamedTuple):
    characters: Characters
    then: int


class _Fork(NamedTuple):
    targets: list[int]


class _Ahead(NamedTuple):
    wanted: bool
    start: int
    then: int


class _Behind(NamedTuple):
    wanted: bool
    characters: Characters
    then: int


_Node = _Read | _Fork | _Ahead | _Behind
_Unsettled = frozenset[tuple[bool, "_Threads"]]
_Threads = frozenset[tuple[int, _Unsettled]]
_Before = frozenset[Characters]
"""Which of the classes that the pattern looks behind for hold the last character."""

_FOUND = 0
_MATCHED: _Threads = frozenset({(_FOUND, frozenset())})


@lru_cache(maxsize=256)
def read_pattern(pattern: str) -> tuple[Automaton | None, int]:
    """The strings in which it is found, if it can be read and is small enough; and the work."""
    tree, graph = parse(pattern), _Graph()
    try:
        found = None if tree is None else _Subsets(graph, graph.search(tree)).automaton()
    except (TooLargeError, RecursionError):
        found = None
    return found, graph.work


def not_matching(pattern: str) -> str:
    return rf"^(?![\s\S]*(?:{pattern}))"


class _Graph:
    """Built from the end: each method takes the node that follows, and gives its own first."""

    def __init__(self) -> None:
        self.nodes: list[_Node] = [_Read(ANY_CHARACTER, _FOUND)]
        self.work = 0

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > _MAX_WORK:
            raise TooLargeError

    def search(self, tree: Any) -> int:
        return self._anything(self._sequence(tree, _FOUND, tree.state.flags, True))

    def _add(self, node: _Node) -> int:
        self.spend(5)
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _anything(self, then: int) -> int:
        targets = [then]
        loop = self._add(_Fork(targets))
        targets.append(self._add(_Read(ANY_CHARACTER, loop)))
        return loop

    def _sequence(self, items: Any, then: int, flags: int, wanted: bool) -> int:
        """`wanted` is false inside a negative lookahead, where matching less lets more fit."""
        self.spend(1)
        for operator, argument in reversed(list(items)):
            then = self._item(operator, argument, then, flags, wanted)
        return then

    def _item(self, operator: Any, argument: Any, then: int, flags: int, wanted: bool) -> int:
        match operator.name:
            case name if name in SINGLE:
                characters = _class_of(operator, argument, flags)
                if not wanted and characters - ASCII == WIDE_SPACES:
                    characters &= ASCII  # To refuse those too would make every mask slow.
                return self._add(_Read(characters, then))
            case name if name in REPEATS:
                return self._repeat(argument, then, flags, wanted)
            case "BRANCH":
                options = [self._sequence(option, then, flags, wanted) for option in argument[1]]
                return self._add(_Fork(options))
            case "SUBPATTERN":
                _, added, removed, inner = argument
                return self._sequence(inner, then, (flags | added) & ~removed, wanted)
            case "AT" if not flags & re.MULTILINE:
                return self._anchor(argument.name, then)
            case "ASSERT" | "ASSERT_NOT":
                positive, (direction, inner) = operator.name == "ASSERT", argument
                if direction > 0:
                    start = self._sequence(inner, _FOUND, flags, wanted == positive)
                    return self._add(_Ahead(positive, start, then))
                if len(inner) == 1 and inner[0][0].name in SINGLE:
                    return self._add(
                        _Behind(positive, _class_of(inner[0][0], inner[0][1], flags), then)
                    )
        if not wanted:
            return self._add(_Fork([]))
        return then if operator.name.startswith(("AT", "ASSERT")) else self._anything(then)

    def _repeat(self, argument: Any, then: int, flags: int, wanted: bool) -> int:
        least, most, body = argument
        rest = then
        if str(most) == "MAXREPEAT":
            targets = [then]
            rest = self._add(_Fork(targets))
            targets.append(self._sequence(body, rest, flags, wanted))
        else:
            for _ in range(most - least):
                rest = self._add(_Fork([then, self._sequence(body, rest, flags, wanted)]))
        for _ in range(least):
            rest = self._sequence(body, rest, flags, wanted)
        return rest

    def _anchor(self, name: str, then: int) -> int:
        def ahead(wanted: bool, characters: Characters) -> int:
            return self._add(_Ahead(wanted, self._add(_Read(characters, _FOUND)), then))

        if name.startswith("AT_BEGINNING"):
            return self._add(_Behind(False, ANY_CHARACTER, then))
        if name.startswith("AT_END"):
            return ahead(False, ANY_CHARACTER)
        differs = name == "AT_BOUNDARY"
        sides = (_Behind(word, WORD, ahead(word != differs, WORD)) for word in (True, False))
        return self._add(_Fork([self._add(side) for side in sides]))


class _Subsets:
    def __init__(self, graph: _Graph, start: int) -> None:
        self._graph = graph
        self._start = start
        self._reached: dict[tuple[int, _Before], _Threads] = {}

    def automaton(self) -> Automaton:
        nodes = self._graph.nodes
        behind = {node.characters for node in nodes if isinstance(node, _Behind)}
        classes = {node.characters for node in nodes if isinstance(node, _Read)} | behind
        kinds = []
        for kind in self._partition(classes):
            holding = frozenset(one for one in classes if chr(kind.ranges[0][0]) in one)
            places = (n for n, node in enumerate(nodes) if isinstance(node, _Read))
            reading = {n: nodes[n][-1] for n in places if nodes[n][0] in holding}
            self._graph.spend(len(nodes) // 4)
            kinds.append((kind, reading, holding & behind))

        def moves(threads: _Threads) -> Iterator[tuple[Characters, _Threads]]:
            for kind, reading, before in kinds:
                yield kind, self._step(threads, reading, before)

        return explore(self._reach(self._start, frozenset()), moves, _may_end)

    def _partition(self, classes: Iterable[Characters]) -> list[Characters]:
        """The kinds of character that the pattern tells apart."""
        kinds = [ANY_CHARACTER]
        for one in classes:
            self._graph.spend(len(kinds) * 4)
            kinds = [part for kind in kinds for part in (kind & one, kind - one) if part.ranges]
        return sorted(kinds, key=lambda kind: kind.ranges)

    def _step(self, threads: _Threads, reading: dict[int, Any], before: _Before) -> _Threads:
        """`reading` has the nodes that take the character, each with the one that follows."""
        moved: set[tuple[int, _Unsettled]] = set()
        for node, unsettled in threads:
            if node in reading:
                left = _settled((w, self._step(inner, reading, before)) for w, inner in unsettled)
                if left is not None:
                    moved.update((n, left | more) for n, more in self._reach(reading[node], before))
        self._graph.spend(1 + len(threads) // 4 + len(moved))
        return _MATCHED if moved >= _MATCHED else frozenset(moved)

    def _reach(self, start: int, before: _Before) -> _Threads:
        """The threads that can read next from a node."""
        if (start, before) in self._reached:
            return self._reached[start, before]
        pending: list[tuple[int, _Unsettled]] = [(start, frozenset())]
        seen, threads = set(), set()
        while pending:
            thread = node, unsettled = pending.pop()
            if thread in seen:
                continue
            seen.add(thread)
            self._graph.spend(1)
            match self._graph.nodes[node]:
                case _Read():
                    threads.add(thread)
                case _Fork(targets):
                    pending += [(target, unsettled) for target in targets]
                case _Behind(wanted, characters, then) if (characters in before) == wanted:
                    pending.append((then, unsettled))
                case _Ahead(wanted, inner, then):
                    if (left := _settled([(wanted, self._reach(inner, before))])) is not None:
                        pending.append((then, unsettled | left))
        self._reached[start, before] = _MATCHED if threads >= _MATCHED else frozenset(threads)
        return self._reached[start, before]


def _class_of(operator: Any, argument: Any, flags: int) -> Characters:
    """No text holds a surrogate. They go with their neighbour, so that no path needs one."""
    characters = characters_of(operator, argument, flags)
    return characters | SURROGATES if "\ue000" in characters else characters - SURROGATES


def _settled(lookaheads: Iterable[tuple[bool, _Threads]]) -> _Unsettled | None:
    """Those that are still open; None if one has failed."""
    left = []
    for wanted, threads in lookaheads:
        if threads and threads != _MATCHED:
            left.append((wanted, threads))
        elif bool(threads) != wanted:
            return None
    return frozenset(left)


def _may_end(threads: _Threads) -> bool:
    return any(
        node == _FOUND and all(_may_end(inner) == wanted for wanted, inner in unsettled)
        for node, unsettled in threads
    )
