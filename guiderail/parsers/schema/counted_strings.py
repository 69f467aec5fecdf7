"""Rules for a JSON string whose length is counted, however long it may be.

Only the last positions have a rule each, and strings share those. Before them, a rule for one
character is doubled up to the count.
"""

from functools import cache

from guiderail.parsers.ebnf import EMPTY, Rules
from guiderail.parsers.schema.automata import of_length
from guiderail.parsers.schema.automaton_rules import Quoting, automaton_rules, shared_character
from guiderail.parsers.schema.characters import NO_CHARACTER, Characters

ENDLESS = 10**9
"""More than any context holds, and less than what overflows xgrammar's counters."""

_TAIL = 128


def counted_rest(
    rules: Rules, quoting: Quoting, characters: Characters, least: int, most: int | None
) -> str | None:
    """A string after its opening quote; None if none fits."""
    most = None if most is None or most > ENDLESS else most
    if quoting.spell(characters) is None:
        characters, most = NO_CHARACTER, 0
    if least > (ENDLESS if most is None else most):
        return None

    def closing(fewest: int, longest: int | None) -> str:
        return rules.once(automaton_rules, of_length(fewest, longest, characters), quoting)

    if (least if most is None else most) <= _TAIL:
        return closing(least, most)
    one = rules.once(shared_character, quoting, characters, characters, _TAIL) or EMPTY

    @cache
    def exactly(count: int) -> str:
        if count <= 1:
            return one if count else EMPTY
        half = 1 << (count - 1).bit_length() - 1
        return rules.add(f"{exactly(half)} {exactly(count - half)}")

    @cache
    def closed_within(count: int) -> str:
        if not count:
            return quoting.close
        half = 1 << count.bit_length() - 1
        shorter, longer = closed_within(half - 1), closed_within(count - half)
        return rules.add(f"{shorter} | {exactly(half)} {longer}")

    if most is None:
        return rules.add(f"{exactly(least)} {closing(0, None)}")
    head = most - _TAIL
    options = [f"{exactly(head)} {closing(max(least - head, 0), _TAIL)}"]
    if least < head:
        options.append(f"{exactly(least)} {closed_within(head - 1 - least)}")
    return rules.choice(options)
