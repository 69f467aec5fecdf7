"""The automata of one schema, within a bound on the work of making them.

They are remembered between requests. Work is counted as if they were not, so that a schema always
gets the same grammar.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from guiderail.parsers.schema.automata import MAX_STATES, Automaton, TooLargeError, of_length
from guiderail.parsers.schema.pattern_automata import not_matching, read_pattern
from guiderail.parsers.schema.shape import Counts

_MAX_WORK = 600_000
_WORK_A_STATE = 20


class Patterns:
    """A method gives None for what cannot be read, or is too large."""

    def __init__(self) -> None:
        self.work = 0
        self._read: dict[str, Automaton | None] = {}
        self._common: dict[tuple[Automaton, Automaton], Automaton | None] = {}

    def automaton(self, pattern: str) -> Automaton | None:
        if pattern not in self._read and self.work < _MAX_WORK:
            self._read[pattern], work = read_pattern(pattern)
            self.work += work + len(pattern)
        return self._read.get(pattern)

    def may_match(self, pattern: str, text: str) -> bool:
        automaton = self.automaton(pattern)
        return automaton is None or text in automaton

    def matches(self, pattern: str, text: str) -> bool | None:
        if not self.may_match(pattern, text):
            return False
        return None if self.may_match(not_matching(pattern), text) else True

    def fitting(self, patterns: Sequence[str], lengths: Counts) -> Automaton | None:
        """The strings of these lengths that fit the patterns, or those that can be read."""
        automata = list(filter(None, map(self.automaton, patterns)))
        if automata and lengths == (0, None):
            return self.common(*automata)
        if self.affords_states(lengths[1] or lengths[0]):
            with suppress(TooLargeError):
                return self.common(*automata, of_length(*lengths))
        return None

    def common(self, first: Automaton, *others: Automaton) -> Automaton | None:
        found = first
        for other in others:
            if (found, other) not in self._common and self.work < _MAX_WORK:
                both = self._common[found, other] = _both(found, other)
                self.affords_states(len(both.edges) if both else MAX_STATES)
            if (both := self._common.get((found, other))) is None:
                return None
            found = both
        return found

    def affords_states(self, count: int) -> bool:
        """Books the work of making or writing that many."""
        self.work += min(count, MAX_STATES) * _WORK_A_STATE
        return self.work < _MAX_WORK


@lru_cache(maxsize=128)
def _both(left: Automaton, right: Automaton) -> Automaton | None:
    with suppress(TooLargeError):
        return left & right
    return None
