"""Rules for a JSON string whose length is counted, however long it may be.

The compiler walks the vocabulary once for each position in a regular expression. So only the last
positions are spelled out, and strings share those. Before them, a rule for one character is
doubled up to the count.
"""

from functools import cache

from guiderail.parsers.ebnf import EMPTY, Rules
from guiderail.parsers.schema.characters import ANY_CHARACTER, ESCAPED_IN_JSON, Characters
from guiderail.parsers.schema.json_rules import STRING_CHARACTER

ENDLESS = 10**9
"""More than any context holds, and less than what overflows xgrammar's counters."""

_TAIL = 32
_ASCII = Characters(((0, 0x7F),))
_SPACE = Characters.of(" ")


def counted_string(
    rules: Rules, characters: Characters, least: int, most: int | None, before: str | None
) -> str | None:
    """A string with its quotes; None if none fits. `before` is what may come after it."""
    character = STRING_CHARACTER if characters == ANY_CHARACTER else characters.as_json()
    most = 0 if character is None else None if most is None or most > ENDLESS else most
    if least > (ENDLESS if most is None else most):
        return None

    def closing(fewest: int, longest: int | None) -> str:
        start = f"{character}{{{fewest},{fewest if longest is None else longest}}}"
        more = f"{character}*" if longest is None else ""
        return rules.regex(f'{start if fewest or longest else ""}{more}"', before=before)

    if character is None or (least <= 1 if most is None else most <= _TAIL):
        return f'"\\"" {closing(least, most)}'
    one = _one_of_many(rules, characters, character)

    @cache
    def exactly(count: int) -> str:
        if count <= 1:
            return one if count else EMPTY
        half = 1 << (count - 1).bit_length() - 1
        return rules.add(f"{exactly(half)} {exactly(count - half)}")

    @cache
    def closed_within(count: int) -> str:
        if not count:
            return closing(0, 0)
        half = 1 << count.bit_length() - 1
        shorter, longer = closed_within(half - 1), closed_within(count - half)
        return rules.add(f"{shorter} | {exactly(half)} {longer}")

    if most is None:
        return f'"\\"" {exactly(least)} {closing(0, None)}'
    head = most - _TAIL
    options = [f"{exactly(head)} {closing(max(least - head, 0), _TAIL)}"]
    if least < head:
        options.append(f"{exactly(least)} {closed_within(head - 1 - least)}")
    return f'"\\"" {rules.choice(options)}'


def _one_of_many(rules: Rules, characters: Characters, character: str) -> str:
    """One character, at a place where at least `_TAIL` more are allowed.

    A token that runs past a rule is tried while decoding, unless another rule has allowed it.
    The shortcuts allow the plain ones: xgrammar trusts the lookahead of a rule that stands in one
    place, before another. There are two, as it does not consult one that allows nearly all tokens.
    """
    plain = characters - ESCAPED_IN_JSON
    any_plain = f"[^{_listed(ESCAPED_IN_JSON)}]"
    options = [rules.regex(character, before=f'{any_plain}* ["\\\\]')]
    # A lookahead is not exact about part of a character, so it takes all beyond ASCII or none.
    if not (~_ASCII - plain).ranges:
        ahead: str | None = f"[^{_listed(~plain)}]"
    else:
        plain -= ~_ASCII
        ahead = f"[{_listed(plain)}]" if plain.ranges else None
    for first in (plain - _SPACE, plain - ~_SPACE):
        if ahead and (pattern := first.as_text()):
            options.append(
                f"{rules.regex(pattern, before=' '.join([ahead] * _TAIL))} {rules.add(EMPTY)}"
            )
    return rules.add(" | ".join(options))


def _listed(characters: Characters) -> str:
    return "".join(f"\\u{first:04x}-\\u{last:04x}" for first, last in characters.ranges)
