"""Writes an automaton as rules, one for each state, so that it compiles and masks quickly.

xgrammar walks the vocabulary once for each state that reads a character, which is too dear for a
count of 100. So a state that is far from any limit reads through rules that all such states share.
Alone, those would leave every token to be tried while decoding. A *shortcut* beside them allows
the tokens that are sure to fit, at compile time.
"""

import string
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial

from guiderail.parsers.ebnf import EMPTY, Rules
from guiderail.parsers.schema.automata import Automaton, Edges
from guiderail.parsers.schema.characters import ASCII, NO_CHARACTER, Characters
from guiderail.parsers.schema.patterns import Spelling

REACH = 16
"""How many characters a shortcut sees ahead. One token in 600 is longer."""

# In walks of the vocabulary: what is not worth sharing, for a state and for a whole automaton.
_CHEAP_STATE = 0.03
_CHEAP_AUTOMATON = 4
_NOTHING = r"[^\u0000-\U0010ffff]"
_SPACE = Characters.of(" ")
_ASCII_LETTERS = Characters.of(string.ascii_letters)
_LETTERS = _ASCII_LETTERS | Characters(((0x4DFF, 0x9FFF),))  # CJK; see `_ahead` for its start.
_GROUPS = [Characters.of(group) for group in textwrap.wrap(string.ascii_letters, 9)]
_IN_WORDS = Characters.of(string.ascii_letters + string.digits + "'") | ~ASCII


@dataclass(frozen=True)
class Quoting:
    """How a format writes the characters of a string or a key, and its end."""

    plain: Characters
    """Those that stand for themselves."""
    close: str
    free: str
    """Any characters, and the end."""
    escapes: Callable[[Characters], list[str]] = lambda characters: []
    """Expressions for the other ways to write one of some characters."""
    never: Characters = NO_CHARACTER
    """Those that cannot stand in its text in any role."""
    before: str | None = None
    """What may follow the end."""
    only: tuple[Automaton, ...] = ()
    """Limits on the strings that can be written at all."""
    guarded: Characters = NO_CHARACTER
    """Those that can start to break these limits."""
    spell: Spelling = lambda characters: None
    """One of some characters in a regular expression, if that cannot break those limits."""
    closed: Callable[[str], str] = str
    """From such a regular expression to a rule for it and the end."""


def automaton_rules(rules: Rules, automaton: Automaton, quoting: Quoting) -> str:
    """A string of the automaton, which must have one, and its end."""
    plan = _plan_of(automaton, quoting.guarded)
    shared = cache(partial(shared_character, rules, quoting))
    names: dict[int, str] = {}

    def name(state: int) -> str:
        if state not in names:
            names[state] = rules.reserve()
        return names[state]

    # From the end, so that strings with the same ending get the same rules.
    for state in reversed(range(len(automaton.edges))):
        if state not in names and automaton.is_free(state):
            names[state] = quoting.free
            continue
        options = [quoting.close] if state in automaton.ends else []
        shares = plan.shares(state)
        for target, characters in automaton.edges[state].items():
            if shares:
                ways = [shared(characters, plan.sure_after(target))]
            else:
                ways = [(characters & quoting.plain).as_class(), *quoting.escapes(characters)]
            options += [f"{way} {name(target)}" for way in ways if way]
        body = " | ".join(options) or _NOTHING
        body += f" (={quoting.before})" if quoting.before and not shares else ""
        if state in names:
            rules.define(names[state], body)
        else:
            names[state] = rules.add(body)
        rules.weigh(names[state], 0 if shares else plan.costs[state])
    return names[0]


def shared_character(
    rules: Rules, quoting: Quoting, characters: Characters, sure: Characters, reach: int = REACH
) -> str | None:
    """One of the characters, at a place where any `reach` of the `sure` ones may follow it."""
    plain, sure = characters & quoting.plain, sure & quoting.plain
    # A lookahead is not exact about part of a character, so it takes all beyond ASCII or none.
    sure = sure & ASCII if (~ASCII - sure).ranges else sure
    options = [rules.add(f"{escape} {rules.add(EMPTY)}") for escape in quoting.escapes(characters)]
    has_shortcuts = bool(sure.ranges) and plain.share() > _CHEAP_STATE
    unsure = _unsure_tokens(quoting, sure) if has_shortcuts else None
    for part in _in_common_parts(plain):
        options.append(
            rules.weigh(rules.regex(part.as_text() or "", before=unsure), part.share() / 4)
        )
        # xgrammar does not consult a rule that allows nearly all tokens, so there are several.
        firsts = (part & _SPACE, part & ASCII - _SPACE, part - ASCII) if has_shortcuts else ()
        options += [_shortcut(rules, first, sure, reach) for first in firsts if first.as_text()]
    return rules.add(" | ".join(options)) if options else None


def _in_common_parts(characters: Characters) -> list[Characters]:
    """Classes that each lack another letter share most of their rules this way."""
    parts = [characters]
    if characters.share() > 0.5 and any((group - characters).ranges for group in _GROUPS):
        parts = [*(characters & group for group in _GROUPS), characters - _ASCII_LETTERS]
    return [part for part in parts if part.as_text()]


def _shortcut(rules: Rules, first: Characters, sure: Characters, reach: int) -> str:
    """xgrammar trusts the lookahead of a rule that stands in one place, before another."""
    rule = rules.regex(first.as_text() or "", before=" ".join([_ahead(sure)] * reach))
    return rules.add(f"{rules.weigh(rule, 2 * first.share())} {rules.add(EMPTY)}")


def _unsure_tokens(quoting: Quoting, sure: Characters) -> str | None:
    """The rest of a token that the shortcuts leave. Tokenizers join no sign to a word's end."""
    if (_IN_WORDS - sure).ranges:
        return None
    return f"{_ahead(sure - _LETTERS)}* {_ahead(~sure - quoting.never)}"


def _ahead(characters: Characters) -> str:
    """A class in a lookahead, where xgrammar compares ASCII with the low byte of each bound."""
    if "\U0010ffff" not in characters:
        return characters.as_class() or _NOTHING
    return "[^" + ((~characters).as_class() or "[]")[1:]


class _Plan:
    """Which states read through shared rules."""

    def __init__(self, automaton: Automaton, guarded: Characters) -> None:
        self._guarded = guarded
        self._edges = automaton.edges
        self._next = [automaton.characters(state) for state in range(len(self._edges))]
        self.costs = [
            sum(
                characters.share() * min(0.05 + 4 * self._next[target].share(), 1)
                for target, characters in edges.items()
            )
            for edges in self._edges
        ]
        self._cost = sum(self.costs)
        self._usual = {0, *(target for edges in self._edges for target in _main_targets(edges))}
        self._unguarded = _reached_without(self._edges, guarded)
        self._loops = {n for n, edges in enumerate(self._edges) if n in _main_targets(edges)}
        self._is_cheap = sum(self.costs[state] for state in self._usual) <= _CHEAP_AUTOMATON
        self._lasting = cache(self._states_that_last)
        self.sure_after = cache(self._sure_after)
        self.shares = cache(self._shares)

    def _shares(self, state: int) -> bool:
        is_usual = state in self._usual
        if self.costs[state] <= _CHEAP_STATE or self._cost <= _CHEAP_AUTOMATON:
            return False
        if not (is_usual or state in self._unguarded):
            return True  # Even without shortcuts: its masks are slow, but seldom asked for.
        if is_usual and self._is_cheap:
            return False
        if state in self._loops and len(self._loops) <= _CHEAP_AUTOMATON:  # Text stays in these.
            return False
        return all(map(self._is_far, _main_targets(self._edges[state])))

    def _is_far(self, state: int) -> bool:
        sure = self.sure_after(state)
        return bool(sure.ranges) and (self._next[state] - sure).share() <= _CHEAP_STATE

    def _sure_after(self, state: int) -> Characters:
        """Characters of which any `REACH` may follow."""
        widest = max(self._edges[state].values(), key=Characters.share, default=NO_CHARACTER)
        candidates = (self._next[state], self._next[state] - self._guarded, widest)
        return next((one for one in candidates if state in self._lasting(one)), NO_CHARACTER)

    def _states_that_last(self, characters: Characters) -> set[int]:
        following = {
            state: [target for target, some in edges.items() if (some & characters).ranges]
            for state, edges in enumerate(self._edges)
            if not (characters - self._next[state]).ranges
        }
        lasting = set(following)
        for _ in range(REACH - 1):
            lasting = {state for state in lasting if lasting.issuperset(following[state])}
        return lasting


_plan_of = lru_cache(maxsize=64)(_Plan)


def _reached_without(edges: tuple[Edges, ...], characters: Characters) -> set[int]:
    reached, pending = {0}, [0]
    while pending:
        onward = edges[pending.pop()].items()
        found = {target for target, some in onward if (some - characters).ranges} - reached
        reached |= found
        pending += found
    return reached


def _main_targets(edges: Edges) -> list[int]:
    """Where more than the odd token leads."""
    widest = max(map(Characters.share, edges.values()), default=0)
    return [target for target, characters in edges.items() if characters.share() * 20 >= widest]
