"""Respells a client's regular expression for Python, so that grammar and validation read it alike.

JSON Schema's dialect is ECMA 262. Clients also write what Rust and PCRE add to it.
"""

import re
import string

from guiderail.parsers.schema.characters import Characters

WIDE_SPACES = Characters.of("\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff") | Characters(
    ((0x2000, 0x200A),)
)
SPACES = Characters.of(string.whitespace) | WIDE_SPACES
DIGITS = Characters.of(string.digits)

_POSIX_CLASSES = {
    "alpha": "a-zA-Z",
    "alnum": "a-zA-Z0-9",
    "digit": "0-9",
    "xdigit": "0-9a-fA-F",
    "lower": "a-z",
    "upper": "A-Z",
    "word": "a-zA-Z0-9_",
    "space": r"\t-\r ",
    "blank": r"\t ",
    "punct": r"!-/:-@\[-`{-~",
    "graph": "!-~",
    "print": " -~",
}
_HEX = "[0-9a-fA-F]"
_PIECE = re.compile(
    "|".join(
        [
            r"\A\^(?P<flags>\(\?[ims]+\))",
            r"(?P<group>\(\?<)(?=\w)",
            r"\\k<(?P<reference>\w+)>",
            r"(?P<hyphen>\\[wdsWDS]-|-(?=\\[wdsWDS]))",
            rf"\\[ux]\{{(?P<code>{_HEX}{{1,6}})\}}",
            # But for where the two ranges of surrogates meet in a class.
            rf"(?P<pair>(?i:(?!\\udbff\\udc00-)\\ud[89ab]{_HEX}{{2}}\\ud[c-f]{_HEX}{{2}}))",
            r"\\c(?P<control>[a-zA-Z])",
            r"(?P<end>\\z)",
            # Elsewhere, `[^]a]` is a class that lists a bracket.
            r"(?P<anything>\[\^\])(?![^\[\]]*\]|\[\])",
            rf"\[:(?P<posix>{'|'.join(_POSIX_CLASSES)}):\]",
            r"\\.",
        ]
    )
)


def as_python(pattern: str) -> str:
    return _PIECE.sub(_respelled, pattern)


def _respelled(piece: re.Match[str]) -> str:
    text = piece[piece.lastgroup or 0]
    match piece.lastgroup:
        case "flags":
            return f"{text}^"
        case "group":
            return "(?P<"
        case "reference":
            return f"(?P={text})"
        case "hyphen":  # It is no range, as in `[\w-.]`.
            return text.replace("-", "\\-")
        case "code":
            return rf"\U{text:0>8}"
        case "pair":
            character = bytes.fromhex(text[2:6] + text[8:]).decode("utf-16-be")
            return rf"\U{ord(character):08x}"
        case "control":
            return rf"\x{ord(text) % 32:02x}"
        case "end":
            return r"\Z"
        case "anything":
            return r"[\s\S]"
        case "posix":
            return _POSIX_CLASSES[text]
    return text
