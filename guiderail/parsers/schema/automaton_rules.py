"""Writes an automaton as rules, one for each state, so that it compiles and masks quickly.

xgrammar walks the vocabulary once for each state that reads a character, which is too dear for a
count of 100. So a state that is far from any limit reads through rules that all such states share.
Alone, those would leave every token to be tried while decoding. A *shortcut* beside them allows
the tokens that are sure to fit, at compile time.

A state that only counts any text also has a rule for *signs*, which stops at the first letter and
so is quick to walk. Those are the tokens that no shortcut is sure of: long runs, quotes, escapes.
"""

import math
import re
import string
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import NamedTuple

from guiderail.parsers.ebnf import Rules
from guiderail.parsers.schema.automata import Automaton, Edges
from guiderail.parsers.schema.characters import ASCII, ESCAPED_IN_JSON, NO_CHARACTER, Characters
from guiderail.parsers.schema.patterns import Spelling

REACH = 16
"""How many characters a shortcut sees ahead. One token in 600 is longer."""

# In walks of the vocabulary: what is not worth sharing, for a state and for a whole automaton.
_CHEAP_STATE = 0.03
_CHEAP_AUTOMATON = 4
_WALKS_FOR_SIGNS = 0.04
_NOTHING = r"[^\u0000-\U0010ffff]"
_NO_WORD = r"[\u0000]"
_SPACE = Characters.of(" ")
_ASCII_LETTERS = Characters.of(string.ascii_letters)
_LETTERS = _ASCII_LETTERS | Characters(((0x4DFF, 0x9FFF),))  # CJK; see `_ahead` for its start.
_GROUPS = [Characters.of(group) for group in textwrap.wrap(string.ascii_letters, 9)]
_IN_WORDS = Characters.of(string.ascii_letters + string.digits + "'") | ~ASCII
_SIGNS = ASCII - _ASCII_LETTERS
# Without the signs at both ends of what `raw_strings` guards, so that no run of these breaks it.
_PLAIN_IN_ANY_FORMAT = ~ESCAPED_IN_JSON - Characters.of("<|_")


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
    shared = partial(rules.once, shared_character, quoting)
    rare_sign = cache(lambda: rules.regex(_rare_signs()))
    names: dict[int, str] = {}
    signs: dict[int, str] = {}
    before = f" (={quoting.before})" if quoting.before else ""

    def name(state: int) -> str:
        if state not in names:
            names[state] = rules.reserve()
        return names[state]

    def spelled(characters: Characters) -> list[str | None]:
        return [(characters & quoting.plain).as_class(), *quoting.escapes(characters)]

    @cache
    def unsure(characters: Characters, sure: Characters) -> list[str | None]:
        escapes = [*map(rules.shared, quoting.escapes(characters))]
        plain = (characters & quoting.plain) - sure
        return [plain.as_class(), rules.choice(escapes) if escapes else None]

    def onward(state: int, ways: Callable[[Characters, int], list[str | None]]) -> list[str]:
        options = [quoting.close] if state in automaton.ends else []
        for target, characters in automaton.edges[state].items():
            options += [f"{way} {name(target)}" for way in ways(characters, target) if way]
        return options

    def counting(state: int, count: _Count) -> list[str]:
        sure, then = count.characters, name(count.target)
        if count.room > REACH:
            sure &= quoting.plain
            words = [f"{rules.once(_far_from_limit, sure)} {then}"]
        else:
            sure &= _PLAIN_IN_ANY_FORMAT
            one = rules.regex(sure.as_text() or "", before=_NO_WORD)
            words = [rules.once(_lender, sure, int(count.room)), f"{one} {then}"]
        options = onward(state, lambda characters, _: unsure(characters, sure))
        steps = (sure & _SIGNS).as_class(), rare_sign()
        options += [f"{step} {signs.get(count.target, then)}" for step in steps]
        signs[state] = rules.weigh(rules.add(" | ".join(options) + before), _WALKS_FOR_SIGNS)
        return [signs[state], *words]

    # From the end, so that strings with the same ending get the same rules.
    for state in reversed(range(len(automaton.edges))):
        if state not in names and automaton.is_free(state):
            names[state] = quoting.free
            continue
        walks, lookahead = 0.0, ""
        if state in plan.counts:
            options = counting(state, plan.counts[state])
        elif state in plan.in_guard:
            options = onward(state, lambda characters, _: [shared(characters, NO_CHARACTER)])
            options.append(rules.once(_lender, plan.lent, plan.room(state, REACH)))
        elif plan.shares(state):
            options = onward(state, lambda some, target: [shared(some, plan.sure_after(target))])
        else:
            options = onward(state, lambda characters, _: spelled(characters))
            walks, lookahead = plan.costs[state], before
        body = (" | ".join(options) or _NOTHING) + lookahead
        if state in names:
            rules.define(names[state], body)
        else:
            names[state] = rules.add(body)
        rules.weigh(names[state], walks)
    return names[0]


def _far_from_limit(rules: Rules, sure: Characters) -> str:
    """One of the characters. A long token that ends in signs is left to the rule for those."""
    ahead = [*[sure] * (REACH - 1), sure - _SIGNS]
    parts = (sure & ASCII, sure - ASCII)
    return rules.choice(_shortcut(rules, part, ahead) for part in parts)


def _lender(rules: Rules, sure: Characters, room: int) -> str:
    """Allows the tokens of up to so many characters. It never ends, so all formats can share it."""
    lender = rules.endless()
    for length in range(1, room + 1):
        lender = rules.weigh(rules.add(f"{sure.as_class()} {lender}"), min(length / 6, 1))
    return lender


@cache
def _rare_signs() -> str:
    runs = re.finditer(r"[^\W\d]+", "".join(map(chr, range(0x10000))))
    letters = Characters(tuple((run.start(), run.end() - 1) for run in runs))
    return (~ASCII - letters).as_text() or ""


def shared_character(
    rules: Rules, quoting: Quoting, characters: Characters, sure: Characters, reach: int = REACH
) -> str | None:
    """One of the characters, at a place where any `reach` of the `sure` ones may follow it."""
    plain, sure = characters & quoting.plain, sure & quoting.plain
    # A lookahead is not exact about part of a character, so it takes all beyond ASCII or none.
    sure = sure & ASCII if (~ASCII - sure).ranges else sure
    options = [*map(rules.shared, quoting.escapes(characters))]
    has_shortcuts = bool(sure.ranges) and plain.share() > _CHEAP_STATE
    unsure = _unsure_tokens(quoting, sure) if has_shortcuts else None
    for part in _in_common_parts(plain):
        options.append(
            rules.weigh(rules.regex(part.as_text() or "", before=unsure), part.share() / 4)
        )
        # xgrammar does not consult a rule that allows nearly all tokens, so there are several.
        firsts = (part & _SPACE, part & ASCII - _SPACE, part - ASCII) if has_shortcuts else ()
        options += [_shortcut(rules, first, [sure] * reach) for first in firsts if first.as_text()]
    return rules.add(" | ".join(options)) if options else None


def _in_common_parts(characters: Characters) -> list[Characters]:
    """Classes that each lack another letter share most of their rules this way."""
    parts = [characters]
    if characters.share() > 0.5 and any((group - characters).ranges for group in _GROUPS):
        parts = [*(characters & group for group in _GROUPS), characters - _ASCII_LETTERS]
    return [part for part in parts if part.as_text()]


def _shortcut(rules: Rules, first: Characters, ahead: list[Characters]) -> str:
    """xgrammar trusts the lookahead of a rule that stands in one place, before another."""
    rule = rules.regex(first.as_text() or "", before=" ".join(map(_ahead, ahead)))
    return rules.shared(rules.weigh(rule, 2 * first.share()))


def _unsure_tokens(quoting: Quoting, sure: Characters) -> str | None:
    """The rest of a token that the shortcuts leave. Tokenizers join no sign to a word's end."""
    if (_IN_WORDS - sure).ranges:
        return None
    return f"{_ahead(sure - _LETTERS)}* {_ahead(~sure - quoting.never)}"


@lru_cache(maxsize=256)
def _ahead(characters: Characters) -> str:
    """A class in a lookahead, where xgrammar compares ASCII with the low byte of each bound."""
    if "\U0010ffff" not in characters:
        return characters.as_class() or _NOTHING
    return "[^" + ((~characters).as_class() or "[]")[1:]


class _Count(NamedTuple):
    """Each of `characters`, which hold all words, leads to `target`. So do `room` in a row."""

    characters: Characters
    target: int
    room: float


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
        self.counts: dict[int, _Count] = {}
        for state in () if self._is_cheap else sorted(self._unguarded, reverse=True):
            self._find_count(state)
        last = next((count for count in self.counts.values() if count.room == 1), None)
        self.lent = last.characters & _PLAIN_IN_ANY_FORMAT if last else NO_CHARACTER
        self.in_guard = set(range(len(self._edges))) - self._unguarded if last else set()
        """The states of a counted string in what may be the start of a marker."""
        self.room = cache(self._room)

    def _room(self, state: int, most: int) -> int:
        """How many of any `lent` characters may follow. One more could lead to a dead end."""
        if not most or (self.lent - self._next[state]).ranges:
            return 0
        if state in self.counts and not (self.lent - self.counts[state].characters).ranges:
            return int(min(self.counts[state].room, most))
        onward = self._edges[state].items()
        return 1 + min(self.room(to, most - 1) for to, some in onward if (some & self.lent).ranges)

    def _find_count(self, state: int) -> None:
        for target, characters in self._edges[state].items():
            sure, later = characters - self._guarded, self.counts.get(target)
            if target == state or (_IN_WORDS - sure).ranges:
                continue
            if later and later.characters == sure:
                self.counts[state] = _Count(sure, target, later.room + 1)
            elif not self._edges[target]:
                self.counts[state] = _Count(sure, target, 1)
            elif not (sure - self._edges[target].get(target, NO_CHARACTER)).ranges:
                self.counts[state] = _Count(sure, target, math.inf)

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
