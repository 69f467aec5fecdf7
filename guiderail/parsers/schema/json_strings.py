"""How JSON spells the characters of a string."""

from guiderail.parsers.ebnf import Rules
from guiderail.parsers.schema.automaton_rules import Quoting
from guiderail.parsers.schema.characters import ASCII, ESCAPED_IN_JSON, Characters

_HEX = "[0-9a-fA-F]"
# Surrogates come only in pairs, as strict JSON readers demand.
_PAIR = rf"[dD][89abAB]{_HEX}{_HEX}\\u[dD][c-fC-F]"
_ANY_CODE = rf"([0-9a-cefA-CEF]{_HEX}|[dD][0-7]|{_PAIR}){_HEX}{_HEX}"
_BEYOND_ASCII = (
    rf"00[89a-fA-F]{_HEX}|(0[1-9a-fA-F]|[1-9a-cefA-CEF]{_HEX}|[dD][0-7]|{_PAIR}){_HEX}{_HEX}"
)
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_CONTROLS = Characters(((0, 0x1F),))

ESCAPE = rf'\\(["\\/bfnrt]|u{_ANY_CODE})'
STRING_CHARACTER = f"({(~ESCAPED_IN_JSON).as_text()}|{ESCAPE})"


def json_quoting(rules: Rules, before: str | None) -> Quoting:
    def escapes(characters: Characters) -> list[str]:
        letters, codes = _letters(characters).as_class(), _codes(characters)
        ways = [f'"\\\\" {letters}'] if letters else []
        return [*ways, f'"\\\\u" {rules.regex(codes)}'] if codes else ways

    def closed(pattern: str) -> str:
        return rules.regex(f'{pattern}"', before=before)

    return Quoting(
        plain=~ESCAPED_IN_JSON,
        close=closed(""),
        free=closed(f"{STRING_CHARACTER}*"),
        escapes=escapes,
        never=_CONTROLS,
        before=before,
        spell=_spell,
        closed=closed,
    )


def _spell(characters: Characters) -> str | None:
    letters, codes = _letters(characters).as_text(), _codes(characters)
    escapes = "|".join(filter(None, [letters, codes and f"u({codes})"]))
    ways = [(characters - ESCAPED_IN_JSON).as_text(), escapes and rf"\\({escapes})"]
    return f"({'|'.join(filter(None, ways))})" if any(ways) else None


def _letters(characters: Characters) -> Characters:
    """What may follow a backslash."""
    return Characters.of(
        "".join(short for one, short in _SHORT_ESCAPES.items() if one in characters)
    )


def _codes(characters: Characters) -> str:
    """What may follow `\\u`: the code of a control, or of all beyond ASCII if all of that fits."""
    if not (~characters).ranges:
        return _ANY_CODE
    options = [] if (~ASCII - characters).ranges else [_BEYOND_ASCII]
    for row in (0, 1):
        digits = "".join(f"{n:x}{n:X}" for n in range(16) if chr(row * 16 + n) in characters)
        options += [f"00{row}{Characters.of(digits).as_text()}"] if digits else []
    return "|".join(options)
