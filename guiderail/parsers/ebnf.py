"""Writes xgrammar's EBNF.

An expression is a string: a rule's name, a terminal, or several of them with spaces between.
Compiling costs about the number of literal characters times the number of rules, so equal rules
are stored once.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from contextlib import contextmanager
from typing import Any, TypeVar, cast

EMPTY = '""'

_RULE_NAME = re.compile(r"r(?<!\wr)\d+\b")  # A search is quicker with the letter first.
_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x20)} | {ord('"'): '\\"', ord("\\"): "\\\\"}
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")

_Written = TypeVar("_Written")


def writable(text: str) -> bool:
    """Whether a grammar can hold this text. Its literals are UTF-8, and end at a NUL."""
    return _UNWRITABLE.search(text) is None


def literal(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def token(token_id: int) -> str:
    return f"Token({token_id})"


class Rules:
    """A growing set of rules, named in the order they were added."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._written: dict[Hashable, Any] = {}
        self.size = 0
        """Characters in all bodies, but for those that were added `aside`."""
        self.size_aside = 0
        self.walks = 0.0
        """How many times over the limits on strings make the compiler walk the vocabulary."""
        self._weights: dict[str, float] = {}
        self._booked: set[str] = set()

    def reserve(self) -> str:
        """A name for a rule that `define` completes later."""
        name = f"r{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body
        self.size += len(body)

    def add(self, body: str) -> str:
        return self._names.get(body) or self.recursive(lambda _: body)

    def recursive(self, body: Callable[[str], str]) -> str:
        """Adds a rule whose body is made from its own name."""
        key = body("self")
        if key not in self._names:
            name = self._names[key] = self.reserve()
            self.define(name, body(name))
        return self._names[key]

    def once(self, write: Callable[..., _Written], *terms: Hashable) -> _Written:
        """`write(self, *terms)`, which is not worked out again for the same terms."""
        if (key := (write, *terms)) not in self._written:
            self._written[key] = write(self, *terms)
        return cast(_Written, self._written[key])

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For rules with a budget of their own, so that they take no room from the others."""
        size = self.size
        yield
        self.size_aside += self.size - size
        self.size = size

    def weigh(self, name: str, walks: float) -> str:
        """Notes how many times over a rule makes the compiler walk the vocabulary."""
        self._weights[name] = walks
        return name

    def book(self, expression: str, max_walks: float) -> bool:
        """Adds the rules that it reaches to `walks`, each once, unless that passes the limit."""
        new = self.reached(expression, self._booked)
        walks = math.fsum(self._weights.get(name, 0) for name in new)
        if walks and self.walks + walks > max_walks:
            return False
        self.walks += walks
        self._booked |= new
        return True

    def choice(self, options: Iterable[str]) -> str:
        """One of at least one option."""
        distinct = list(dict.fromkeys(options))
        return distinct[0] if len(distinct) == 1 else self.add(" | ".join(distinct))

    def shared(self, terminals: str) -> str:
        """A rule that is compiled once. xgrammar copies one that names no other into its users."""
        return self.add(f"{terminals} {self.add(EMPTY)}")

    def endless(self) -> str:
        """Matches nothing. What comes before it only allows tokens, at compile time."""
        return self.recursive(lambda itself: f'{itself} "."')

    def optional(self, expression: str) -> str:
        return self.choice([EMPTY, expression])

    def repeated(self, expression: str) -> str:
        """Any number of times, or none."""
        return self.recursive(lambda more: f"{EMPTY} | {expression} {more}")

    def regex(self, pattern: str, *, before: str | None = None) -> str:
        """Naming the characters that come `before` settles most masks at compile time."""
        lookahead = f" (={before})" if before else ""
        return self.add(f"Regex({literal(pattern)}){lookahead}")

    def tokens_except(self, token_ids: Iterable[int]) -> str:
        """Any run of other tokens. It is cheap because it never looks at their bytes.

        Put the token that ends the run in the same rule. xgrammar loses a rule that starts after
        a token which one option took whole and another took byte by byte.
        """
        listed = "".join(f"{token_id}," for token_id in sorted(set(token_ids)))
        return self.add(f"TokenTagDispatch(excludes=({listed}))")

    def text_except(self, spellings: Iterable[str]) -> str:
        listed = "".join(f"{literal(spelling)}," for spelling in spellings)
        return self.add(f"TagDispatch(excludes=({listed}))")

    def reached(self, expression: str, known: Set[str] = frozenset()) -> set[str]:
        reached: set[str] = set()
        while found := {*_RULE_NAME.findall(expression)} - reached - known:
            reached |= found
            expression = " ".join([self._bodies.get(name, "") for name in found])
        return reached

    def render(self, root: str) -> str:
        """A whole grammar: the root and the rules that it reaches."""
        reached = self.reached(root)
        lines = [f"{name} ::= {body}\n" for name, body in self._bodies.items() if name in reached]
        return "".join([f"root ::= {root}\n", *lines])
