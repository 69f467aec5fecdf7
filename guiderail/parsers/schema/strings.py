"""Rules for a string with a `pattern`, a `format` or a length, as exact as its cost allows."""

from guiderail.parsers.ebnf import Rules
from guiderail.parsers.schema.automata import Automaton
from guiderail.parsers.schema.automaton_rules import Quoting, automaton_rules
from guiderail.parsers.schema.characters import ANY_CHARACTER
from guiderail.parsers.schema.counted_strings import counted_rest
from guiderail.parsers.schema.formats import FORMATS
from guiderail.parsers.schema.pattern_budget import Patterns
from guiderail.parsers.schema.patterns import repeated_class, string_expression
from guiderail.parsers.schema.shape import Counts, Shape

# In walks of the vocabulary. A schema is to compile within 2 s.
_MAX_WALKS_A_SCHEMA = 32
MAX_WALKS_A_TURN = 130
_CHEAP_REGEX = 8
# In characters of rules.
_MAX_SIZE_A_SCHEMA = 80_000
_MAX_SIZE_A_TURN = 300_000
_STATES_A_COUNT = 32

_ANY_LENGTH: Counts = 0, None


def patterns_of(shape: Shape) -> list[str]:
    formats = (f"^({FORMATS[name]})$" for name in shape.each("format", str) if name in FORMATS)
    return list(dict.fromkeys([*shape.each("pattern", str), *formats]))


class StringRules:
    """The strings of one schema, which share a budget of compile time."""

    def __init__(self, rules: Rules, patterns: Patterns, longest_count: int) -> None:
        self._rules = rules
        self._patterns = patterns
        self._longest_count = longest_count
        self._max_walks = min(rules.walks + _MAX_WALKS_A_SCHEMA, MAX_WALKS_A_TURN)
        self._max_size = min(rules.size_aside + _MAX_SIZE_A_SCHEMA, _MAX_SIZE_A_TURN)
        self._rests: dict[tuple[object, ...], str | None] = {}
        self._written: dict[tuple[Automaton, str], str] = {}

    def lengths(self, shape: Shape) -> Counts:
        """As far as they are counted."""
        least, most = shape.count_range("minLength", "maxLength")
        if most is not None and most <= self._longest_count:
            return least, most
        return min(least, self._longest_count), None

    def rest(self, shape: Shape, quoting: Quoting) -> str | None:
        """The characters of a string and its end; None if none fits.

        What is too costly is given up: first the lengths, then a pattern's long counts.
        """
        patterns, lengths = patterns_of(shape), self.lengths(shape)
        if not patterns and lengths == _ANY_LENGTH:
            return quoting.free
        key = *patterns, lengths, quoting.close
        if key not in self._rests:
            self._rests[key] = self._new_rest(patterns, lengths, quoting)
        return self._rests[key]

    def _new_rest(self, patterns: list[str], lengths: Counts, quoting: Quoting) -> str | None:
        if counted := self._counted(patterns, lengths, quoting):
            return counted
        for tried in dict.fromkeys([lengths, (min(lengths[0], 1), None), _ANY_LENGTH]):
            is_plain = len(patterns) == 1 and tried == _ANY_LENGTH
            if is_plain and (regex := self._as_regex(patterns[0], quoting, exact=True)):
                return regex
            fitting = self._patterns.fitting(patterns, tried)
            if fitting and not fitting.edges:
                return None
            if fitting and fitting.takes_anything():
                patterns = [one for one in patterns if self._patterns.automaton(one) is None]
                break
            if fitting and (rule := self.written(fitting, quoting)):
                return rule
        opened = (self._as_regex(pattern, quoting, exact=False) for pattern in patterns)
        return next(filter(None, opened), quoting.free)

    def written(self, automaton: Automaton, quoting: Quoting) -> str | None:
        """None if it is too costly, or if the format can write none of its strings."""
        key = automaton, quoting.close
        if key not in self._written:
            writable = self._patterns.common(automaton, *quoting.only)
            if not (writable and writable.edges and self._has_room_for(len(writable.edges))):
                return None
            with self._rules.aside():
                self._written[key] = automaton_rules(self._rules, writable, quoting)
        return self._booked(self._written[key])

    def _counted(self, patterns: list[str], lengths: Counts, quoting: Quoting) -> str | None:
        """A run of one class of characters needs no automaton, and so may have any length."""
        least, most = lengths
        run = None if patterns else (ANY_CHARACTER, least, most)
        if len(patterns) == 1:
            limits = {"pattern": patterns[0], "minLength": least, "maxLength": most}
            run = repeated_class(Shape((limits,)))
        if run is None or quoting.only or (run[1] <= 1 and run[2] is None and patterns):
            return None
        if not self._has_room_for(_STATES_A_COUNT):
            return None
        with self._rules.aside():
            return self._booked(counted_rest(self._rules, quoting, *run))

    def _as_regex(self, pattern: str, quoting: Quoting, *, exact: bool) -> str | None:
        """One rule compiles faster than one for each state."""
        whole = string_expression(Shape(({"pattern": pattern},)), quoting.spell)
        if whole is None or not whole.text:
            return None
        if exact and not (whole.is_exact and whole.cost <= _CHEAP_REGEX):
            return None
        return self._booked(self._rules.weigh(quoting.closed(whole.text), whole.cost))

    def _has_room_for(self, states: int) -> bool:
        is_full = self._rules.size_aside >= self._max_size and states >= _STATES_A_COUNT
        return not is_full and self._patterns.affords_states(states)

    def _booked(self, rule: str | None) -> str | None:
        return rule if rule and self._rules.book(rule, self._max_walks) else None
