"""How a wire format writes an object, and the keys that a schema does not list."""

import string
import textwrap
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from guiderail.parsers.ebnf import EMPTY, Rules, literal
from guiderail.parsers.schema.automata import of_length
from guiderail.parsers.schema.automaton_rules import Quoting
from guiderail.parsers.schema.characters import Characters

_KEY_GROUPS = (*textwrap.wrap(string.ascii_letters, 9), string.digits, "_-.$@:/")
_ACCENTED = Characters(((0xC0, 0x24F), (0x1E00, 0x1EFF)))
_IN_WORDS = Characters.of("".join(_KEY_GROUPS) + "'") | _ACCENTED
_LONGEST_GUARDED_KEY = 64
# A rule spells out each start of each name, so its size is quadratic in this.
_CHARACTERS_A_RULE = 6


@dataclass(frozen=True)
class ObjectSyntax:
    """How a format writes an object. All but `spell` and `plain` are grammar expressions."""

    first: str
    """Up to the first key."""
    later: str
    """From a value to the next key."""
    close: str
    """After the last value."""
    empty: str
    """A whole object with no members."""
    spell: Callable[[str], str]
    """Escapes a key."""
    plain: Characters
    """The characters that stand for themselves in a key that the schema does not list."""
    key_end: str
    key_rest: str
    """Any more of such a key, and its end."""
    key_escape: str | None = None
    """One character that is not plain."""
    left_open: Callable[[str], str | None] = lambda member: None
    """From a member to a form of it that ends the object, whatever is still missing."""
    shares_keys: bool = False
    """A key ends in a whole token, so it can have a rule that all its values share."""


class OtherKeys:
    """Keys that differ from the listed ones, so that a listed key cannot escape its schema."""

    def __init__(self, rules: Rules, syntax: ObjectSyntax, quoting: Quoting | None = None) -> None:
        """`quoting` is for a format whose keys have escapes."""
        self._rules = rules
        self._syntax = syntax
        self._departure, self._letter = cache(self._new_departure), cache(self._new_letter)
        self.quoting = quoting or Quoting(
            plain=syntax.plain,
            close=rules.shared(syntax.key_end),
            free=syntax.key_rest,
            only=(of_length(0, None, syntax.plain),),
        )

    def besides(self, names: Collection[str]) -> str:
        """Such a key and its end: a start that it shares with a name, then a way of its own.

        Spelling those starts out would cost a walk of the vocabulary for each letter. So a letter
        is a shared rule, which leaves longer tokens to be tried while decoding, and a rule that
        never ends allows all words beforehand: any word can go on to a key that is not listed.
        """
        guarded = [name for name in names if len(name) <= _LONGEST_GUARDED_KEY]
        if not guarded:
            return self._syntax.key_rest
        return self._rules.choice([*self._ways_to_differ(guarded), self._any_word])

    def _ways_to_differ(self, names: list[str]) -> Iterator[str]:
        taken: dict[str, set[str]] = {}
        longer: dict[str, list[str]] = {}
        for name in names:
            for length in range(min(len(name) + 1, _CHARACTERS_A_RULE)):
                taken.setdefault(name[:length], set()).add(name[length : length + 1])
            if len(name) >= _CHARACTERS_A_RULE:
                longer.setdefault(name[:_CHARACTERS_A_RULE], []).append(name[_CHARACTERS_A_RULE:])
        rests = {start: self._departure(frozenset(following)) for start, following in taken.items()}
        for start, endings in longer.items():
            rests[start] = self._rules.choice(self._ways_to_differ(endings))
        return (" ".join([*map(self._letter, start), rest]) for start, rest in rests.items())

    def _new_letter(self, character: str) -> str:
        """Last in a rule, where xgrammar neither copies it nor works out what follows it."""
        add = self._rules.add
        return add(f"{add(EMPTY)} {add(literal(self._syntax.spell(character)))}")

    @cached_property
    def _any_word(self) -> str:
        letters = (_IN_WORDS & self._syntax.plain).as_class()
        return self._rules.add(f"{letters}* {self._rules.endless()}")

    def _new_departure(self, taken: frozenset[str]) -> str:
        """The rest of a key that starts with none of `taken`, where "" stands for its end.

        With a shared rule for each first character, the vocabulary is walked once for all keys.
        A name with a rarer character shares that rule with other keys, and so is not guarded.
        """
        options = []
        for group in self._groups:
            if free := [rule for start, rule in group.items() if start not in taken]:
                options.append(self._rules.choice(free))
        return self._rules.choice(options + ([] if "" in taken else [self._syntax.key_end]))

    @cached_property
    def _groups(self) -> list[dict[str | None, str]]:
        """The rule for each first character. A departure names whole groups, to stay short."""
        rules, syntax = self._rules, self._syntax

        def key_from(start: str) -> str:
            return rules.add(f"{start} {syntax.key_rest}")

        groups: list[dict[str | None, str]] = [
            {common: key_from(literal(common)) for common in group} for group in _KEY_GROUPS
        ]
        rare = (syntax.plain - Characters.of("".join(_KEY_GROUPS))).as_text()
        others = [key_from(start) for start in (rare, syntax.key_escape) if start]
        return [*groups, {None: rules.choice(others)}]
