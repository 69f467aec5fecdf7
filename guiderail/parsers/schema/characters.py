"""Sets of characters, written as xgrammar's regular expressions."""

from collections.abc import Iterable
from dataclasses import dataclass

_LAST = 0x10FFFF
_JSON_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def _escaped(code: int) -> str:
    character = chr(code)
    if code > 0x7F or character.isalnum():
        return character
    return f"\\x{code:02x}"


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

    def __or__(self, other: "Characters") -> "Characters":
        return self.between(self.ranges + other.ranges)

    def __invert__(self) -> "Characters":
        starts = [0, *(last + 1 for _, last in self.ranges)]
        ends = [*(first - 1 for first, _ in self.ranges), _LAST]
        return Characters(tuple((a, b) for a, b in zip(starts, ends, strict=True) if a <= b))

    def __sub__(self, other: "Characters") -> "Characters":
        return ~(~self | other)

    def cost(self) -> float:
        """Roughly the share of a vocabulary that the compiler walks for one such character."""
        if sum(last - first for first, last in self.ranges) > 1000:
            return 1.0
        if not all(letter in self for letter in "nt") and not all(c in self for c in "NT"):
            return 0.01
        return 0.6 if " " in self else 0.2

    def as_text(self) -> str | None:
        """One of these characters; None if there is none that UTF-8 can write."""
        ranges = (self - _SURROGATES).ranges
        listed = (_escaped(a) if a == b else f"{_escaped(a)}-{_escaped(b)}" for a, b in ranges)
        return f"[{''.join(listed)}]" if ranges else None

    def as_json(self) -> str | None:
        """One of these characters inside a JSON string, escaped only where it must be."""
        letters = "".join(letter for plain, letter in _JSON_ESCAPES.items() if plain in self)
        options = [(self - ESCAPED_IN_JSON).as_text()]
        if letters:
            options.append(f"\\\\{Characters.of(letters).as_text()}")
        written = [option for option in options if option]
        return f"({'|'.join(written)})" if written else None


_SURROGATES = Characters(((0xD800, 0xDFFF),))
ANY_CHARACTER = Characters(((0, _LAST),))
ESCAPED_IN_JSON = Characters(((0, 0x1F),)) | Characters.of('"\\')
