"""Sets of characters, written for xgrammar."""

import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

_LAST = 0x10FFFF
_JSON_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_LETTERS = [code for code in range(0x2000) if chr(code).swapcase() != chr(code)]
# How many of a large vocabulary's tokens start with a character.
_SHARES = dict.fromkeys(map(chr, range(0x80)), 0.001) | {" ": 0.25}
_SHARES |= dict.fromkeys(string.ascii_lowercase, 0.006)
_SHARES |= dict.fromkeys(string.ascii_uppercase, 0.0025)
_SHARE_BEYOND_ASCII = 0.45

# An automaton asks for the same few at each of its states.
_remembered = lru_cache(maxsize=4096)


def _in_regex(code: int) -> str:
    return chr(code) if code > 0x7F or chr(code).isalnum() else f"\\x{code:02x}"


def _in_ebnf(code: int) -> str:
    if code < 0x80 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


@dataclass(frozen=True)
class Characters:
    ranges: tuple[tuple[int, int], ...]
    """Sorted and apart, each with both its ends."""

    @classmethod
    def between(cls, ranges: Iterable[tuple[int, int]]) -> "Characters":
        merged: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(last, merged[-1][1])
            else:
                merged.append((first, last))
        return cls(tuple(merged))

    @classmethod
    def of(cls, text: str) -> "Characters":
        return cls.between((ord(character), ord(character)) for character in text)

    def __contains__(self, character: str) -> bool:
        return any(first <= ord(character) <= last for first, last in self.ranges)

    @_remembered
    def __or__(self, other: "Characters") -> "Characters":
        return Characters.between(self.ranges + other.ranges)

    @_remembered
    def __and__(self, other: "Characters") -> "Characters":
        return self - ~other

    @_remembered
    def __invert__(self) -> "Characters":
        starts = [0, *(last + 1 for _, last in self.ranges)]
        ends = [*(first - 1 for first, _ in self.ranges), _LAST]
        return Characters(tuple((a, b) for a, b in zip(starts, ends, strict=True) if a <= b))

    @_remembered
    def __sub__(self, other: "Characters") -> "Characters":
        return ~(~self | other)

    def in_both_cases(self) -> "Characters":
        swapped = (chr(code).swapcase() for code in _LETTERS if chr(code) in self)
        return self | Characters.of("".join(other for other in swapped if len(other) == 1))

    @_remembered
    def share(self) -> float:
        """Roughly the part of a vocabulary that starts with one of these."""
        beyond = sum(last - first + 1 for first, last in (self - ASCII).ranges)
        within = (range(first, last + 1) for first, last in (self & ASCII).ranges)
        in_ascii = sum(_SHARES[chr(code)] for codes in within for code in codes)
        return in_ascii + _SHARE_BEYOND_ASCII * min(beyond / 20_000, 1)

    def cost(self) -> float:
        """Roughly the part of a vocabulary that the compiler walks for a run of these."""
        if sum(last - first for first, last in self.ranges) > 1000:
            return 1.0
        if not all(letter in self for letter in "nt") and not all(c in self for c in "NT"):
            return 0.01
        return 0.6 if " " in self else 0.2

    @_remembered
    def as_class(self) -> str | None:
        """As `as_text`, in EBNF."""
        return self._in_brackets(_in_ebnf)

    @_remembered
    def as_text(self) -> str | None:
        """A regular expression for one of these; None if there is none that UTF-8 can write."""
        return self._in_brackets(_in_regex)

    def _in_brackets(self, spell: Callable[[int], str]) -> str | None:
        ranges = (self - SURROGATES).ranges
        listed = (spell(a) if a == b else f"{spell(a)}-{spell(b)}" for a, b in ranges)
        return f"[{''.join(listed)}]" if ranges else None

    def as_json(self) -> str | None:
        """One of these characters inside a JSON string, escaped only where it must be."""
        letters = "".join(letter for plain, letter in _JSON_ESCAPES.items() if plain in self)
        options = [(self - ESCAPED_IN_JSON).as_text()]
        if letters:
            options.append(f"\\\\{Characters.of(letters).as_text()}")
        written = [option for option in options if option]
        return f"({'|'.join(written)})" if written else None


SURROGATES = Characters(((0xD800, 0xDFFF),))
NO_CHARACTER = Characters(())
ASCII = Characters(((0, 0x7F),))
ANY_CHARACTER = Characters(((0, _LAST),))
ESCAPED_IN_JSON = Characters(((0, 0x1F),)) | Characters.of('"\\')
