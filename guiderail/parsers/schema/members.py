"""Rules for an object's members, in any wire format."""

import string
import textwrap
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property

from guiderail.parsers.ebnf import Rules, literal
from guiderail.parsers.schema.characters import Characters

# Remembering which of n members were written takes 2**n rules.
MAX_TRACKED_REQUIRED = 6
_MAX_TRACKED_WITH_OPTIONAL = 3

_KEY_GROUPS = (*textwrap.wrap(string.ascii_letters, 9), string.digits, "_-.$@:/")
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


def any_order(
    rules: Rules, syntax: ObjectSyntax, required: list[str], optional: list[str], other: str | None
) -> str:
    """A whole object, from an expression for each member. `other` may come any number of times.

    A tracked member comes at most once, and is needed if it is required. The rest are free.
    """
    needed = required[:MAX_TRACKED_REQUIRED]
    few = len(required) + len(optional) <= _MAX_TRACKED_WITH_OPTIONAL
    tracked = needed + optional if few else needed
    free = required[len(needed) :] + ([] if few else optional) + ([other] if other else [])
    free_exits = [rules.choice(exits)] if (exits := _exits(syntax, free)) else []
    free = [rules.choice(free)] if free else []

    def options(written: int, lead: str, end: str, again: str) -> str:
        choices = [
            f"{lead} {member} {after(written | 1 << index)}"
            for index, member in enumerate(tracked)
            if not written >> index & 1
        ]
        choices += [f"{lead} {member} {again}" for member in free]
        unwritten = [member for index, member in enumerate(tracked) if not written >> index & 1]
        if exits := _exits(syntax, unwritten) + free_exits:
            choices.append(f"{lead} {rules.choice(exits)}")
        complete = all(written >> index & 1 for index in range(len(needed)))
        return " | ".join([*choices, end] if complete else choices)

    @cache
    def after(written: int) -> str:
        return rules.recursive(lambda again: options(written, syntax.later, syntax.close, again))

    if (syntax.first, syntax.empty) == (syntax.later, syntax.close):
        return after(0)
    return rules.add(options(0, syntax.first, syntax.empty, after(0) if free else ""))


def _exits(syntax: ObjectSyntax, members: list[str]) -> list[str]:
    return list(filter(None, map(syntax.left_open, members)))


def in_order(
    rules: Rules, syntax: ObjectSyntax, members: list[tuple[str, bool]], other: str | None
) -> str:
    """A whole object, from each member and whether it is required. `other` may come anywhere."""
    others = rules.repeated(f"{syntax.later} {other}") if other else ""
    # From the last member back: what may follow a key's opening quote, and what may follow a value.
    from_key: list[str] = []
    after_value, may_end = f"{others} {syntax.close}", True
    for member, required in reversed(members):
        from_key = [rules.choice([f"{member} {after_value}", *([] if required else from_key)])]
        may_end = may_end and not required
        endings = [f"{syntax.later} {from_key[0]}", *([syntax.close] if may_end else [])]
        after_value = f"{others} {rules.choice(endings)}"
    from_key += [f"{other} {after_value}"] if other else []
    options = [f"{syntax.first} {start}" for start in from_key]
    return rules.add(" | ".join([*options, syntax.empty] if may_end else options))


class OtherKeys:
    """Keys that differ from the listed ones, so that a listed key cannot escape its schema."""

    def __init__(self, rules: Rules, syntax: ObjectSyntax) -> None:
        self._rules = rules
        self._syntax = syntax
        self._departures: dict[frozenset[str], str] = {}

    def besides(self, names: Collection[str]) -> str:
        """Such a key and its end: a start that it shares with a name, then a way of its own."""
        taken: dict[str, set[str]] = {}
        longer: dict[str, list[str]] = {}
        for name in names:
            if len(name) > _LONGEST_GUARDED_KEY:
                continue
            for length in range(min(len(name) + 1, _CHARACTERS_A_RULE)):
                taken.setdefault(name[:length], set()).add(name[length : length + 1])
            if len(name) >= _CHARACTERS_A_RULE:
                longer.setdefault(name[:_CHARACTERS_A_RULE], []).append(name[_CHARACTERS_A_RULE:])
        if not taken:
            return self._syntax.key_rest
        rests = {start: self._departure(frozenset(following)) for start, following in taken.items()}
        rests |= {start: self.besides(endings) for start, endings in longer.items()}
        spell = self._syntax.spell
        return self._rules.choice(
            f"{literal(spell(start))} {rest}" for start, rest in rests.items()
        )

    def _departure(self, taken: frozenset[str]) -> str:
        """The rest of a key that starts with none of `taken`, where "" stands for its end.

        With a shared rule for each first character, the vocabulary is walked once for all keys.
        A name with a rarer character shares that rule with other keys, and so is not guarded.
        """
        if taken not in self._departures:
            options = []
            for group in self._groups:
                if free := [rule for start, rule in group.items() if start not in taken]:
                    options.append(self._rules.choice(free))
            ends = [] if "" in taken else [self._syntax.key_end]
            self._departures[taken] = self._rules.choice(options + ends)
        return self._departures[taken]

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
