"""A custom tool's Lark grammar or regular expression, as rules for the text of its input."""

import re
from ast import literal_eval
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, LarkError, Token, Tree

from guiderail.parsers.ebnf import EMPTY, Rules
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.patterns import Spelling, characters_of, parse_regex, repeated

MAX_CHARACTERS = 100_000
MAX_POSITIONS = 20_000
"""Characters and names in a grammar, with each counted repeat written out."""

# A class as wide as `.` costs the compiler a walk of the vocabulary. A regex, which may be
# loosened, gets about as many of them as the strings of a schema do.
_POSITIONS_A_WALK = 150
_POSITIONS_A_WALK_INLINED = 1000
_MAX_REGEX_WORK = 200_000
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
# Lark's own versions lean on lookbehind and laziness, which no context-free rule has.
_COMMON = r"""
ESCAPED_STRING: /"([^"\\\n]|\\.)*"/
C_COMMENT: /\/\*([^*]|\*+[^*\/])*\*+\//
"""

Node = Tree[Token]


class GrammarError(ValueError):
    pass


def input_rules(rules: Rules, syntax: str, definition: str, spell: Spelling) -> str:
    """An expression for the whole input, each of its characters written by `spell`."""
    if len(definition) > MAX_CHARACTERS:
        raise GrammarError(f"it is longer than {MAX_CHARACTERS:,} characters")
    try:
        if syntax == "regex":
            return _Writer(rules, spell, _POSITIONS_A_WALK).regex(definition)
        statements = _statements(definition)
        # Between rules, each token that could cross their border is tried at every step.
        with suppress(GrammarError, RecursionError):
            return rules.regex(_RegexWriter(spell).lark(statements) or "()")
        return _Writer(rules, spell, 0).lark(statements)
    except (LarkError, SyntaxError) as error:
        raise GrammarError(" ".join(str(error).split())[:200]) from None
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None


@cache
def _lark_syntax() -> Lark:
    """Only reads a grammar. Building one, Lark would open the files that it imports."""
    return Lark.open_from_package("lark", "lark.lark", ["grammars"], parser="lalr")


@cache
def _common() -> dict[str, Node]:
    source = files("lark").joinpath("grammars/common.lark").read_text() + _COMMON
    return {_name(node): node.children[-1] for node in _statements(source)}


def _statements(source: str) -> list[Any]:
    return _lark_syntax().parse(source + "\n").children


def _name(node: Any) -> str:
    return str(node.children[0]).lstrip("?!")


class _Writer:
    def __init__(self, rules: Rules, spell: Spelling, positions_a_walk: int) -> None:
        self._positions_a_walk = positions_a_walk
        self._rules = rules
        self._spell = spell
        self._positions = 0.0
        self._bodies: dict[str, Node] = {}
        self._names: dict[tuple[bool, str], str] = {}
        self._imports: dict[str, str] = {}
        self._gap = ""

    def lark(self, statements: list[Any]) -> str:
        ignored = []
        for node in statements:
            if node.data in ("rule", "token"):
                self._bodies[_name(node)] = node.children[-1]
            elif node.data == "ignore":
                ignored.append(node.children[0])
            elif node.data in ("import", "multi_import"):
                self._imports.update(_imported(node))
            else:
                raise GrammarError(f"%{node.data} is not supported")
        if ignored:
            options = [self._expression(node, False, "") for node in ignored]
            self._gap = self._rules.repeated(self._rules.choice(options))
        root = f"{self._named('start', False)} {self._gap}"
        self._check_endings()
        return root

    def regex(self, pattern: str, flags: str = "") -> str:
        tree = parse_regex(f"(?{flags}){pattern}" if flags else pattern)
        if tree is None:
            raise GrammarError(f"the regular expression {pattern[:80]!r} cannot be read")
        text = self._pattern(tree, tree.state.flags, True, True)
        return self._rules.regex(text) if text else EMPTY

    def _check_endings(self) -> None:
        """A model that entered a rule with no way out could never end its turn."""
        endless = {name for in_common, name in self._names if not in_common}

        def ends(node: Any) -> bool:
            self._count(0.01)  # Bounds the passes.
            match node.data:
                case "name":
                    return str(node.children[0]) not in endless
                case "expansions":
                    return any(map(ends, node.children))
                case "expr" if node.children[1] in ("?", "*", "0"):
                    return True
            inner = (child for child in node.children if isinstance(child, Tree))
            return node.data == "maybe" or all(map(ends, inner))

        while ending := {name for name in endless if ends(self._bodies[name])}:
            endless -= ending
        if endless:
            raise GrammarError(f"{min(endless)[:80]} never ends")

    def _named(self, name: str, in_common: bool) -> str:
        if not in_common and name in self._imports:
            name, in_common = self._imports[name], True
        body = (_common() if in_common else self._bodies).get(name)
        if body is None:
            raise GrammarError(f"{name[:80]} is not defined")
        return self._rule(name, in_common, body, "" if name.isupper() else self._gap)

    def _rule(self, name: str, in_common: bool, body: Node, gap: str) -> str:
        if (in_common, name) not in self._names:
            rule = self._names[in_common, name] = self._rules.reserve()
            self._rules.define(rule, self._expression(body, in_common, gap))
        return self._names[in_common, name]

    def _expression(self, node: Any, in_common: bool, gap: str) -> str:
        """`gap` is what may stand before a terminal: in a rule, whatever the grammar ignores."""
        before = self._count(1)
        first, *rest = node.children or [None]
        match node.data:
            case "expansions":
                return self._rules.choice(
                    self._expression(n, in_common, gap) for n in node.children
                )
            case "expansion":
                return " ".join(self._expression(n, in_common, gap) for n in node.children) or EMPTY
            case "alias":
                return self._expression(first, in_common, gap)
            case "maybe":
                return self._rules.optional(self._expression(first, in_common, gap))
            case "expr":
                body = self._expression(first, in_common, gap)
                marks = [str(mark) for mark in rest if mark is not None] or ["1"]
                least, most = _COUNTS.get(marks[0]) or (int(marks[0][:9]), int(marks[-1][:9]))
                return self._repeat(body, least, most, self._positions - before)
            case "name":
                return f"{gap if first.isupper() else ''} {self._named(str(first), in_common)}"
            case "literal_range":
                ends = (re.escape(literal_eval(end.removesuffix("i"))) for end in node.children)
                return f"{gap} {self.regex('[{}-{}]'.format(*ends))}"
            case "literal":
                body, mark, flags = first[1:].rpartition(first[0])
                pattern = body if mark == "/" else re.escape(literal_eval(f'"{body}"'))
                return f"{gap} {self.regex(pattern, flags)}"
        raise GrammarError("templates are not supported")

    def _repeat(self, body: str, least: int, most: int | None, size: float) -> str:
        if least < 0 or (most is not None and most < least):
            raise GrammarError("the counts of a repeat are out of order")
        self._count(size * max((least if most is None else most) - 1, 0))
        body, tail = self._rules.add(body), EMPTY
        for _ in range((most or 0) - least):
            tail = self._rules.optional(f"{body} {tail}")
        return " ".join([body] * least + [self._rules.repeated(body) if most is None else tail])

    def _pattern(self, items: Any, flags: int, at_start: bool, at_end: bool) -> str:
        written = []
        for position, (operator, argument) in enumerate(items):
            edges = at_start and position == 0, at_end and position == len(items) - 1
            match operator.name:
                case "BRANCH":
                    options = (self._pattern(option, flags, *edges) for option in argument[1])
                    written.append(f"({'|'.join(options)})")
                case "SUBPATTERN":
                    _, added, removed, inner = argument
                    written.append(self._pattern(inner, (flags | added) & ~removed, *edges))
                case "MAX_REPEAT" | "MIN_REPEAT":
                    written.append(self._pattern_repeat(flags, *argument))
                case "AT" if argument.name.startswith(("AT_BEGINNING", "AT_END")):
                    if not edges[argument.name.startswith("AT_END")]:
                        raise GrammarError("an anchor inside a regular expression is not supported")
                case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                    written.append(self._character(operator, argument, flags))
                case _:
                    raise GrammarError("lookaround, \\b and backreferences are not supported")
        return "".join(written)

    def _pattern_repeat(self, flags: int, least: int, most: Any, inner: Any) -> str:
        before, unbounded = self._positions, str(most) == "MAXREPEAT"
        body = self._pattern(inner, flags, False, False)
        copies = (least + 1 if least > 1 else 1) if unbounded else most
        self._count((self._positions - before) * max(copies - 1, 0))
        return repeated(body, least, None if unbounded else most) if body and most else ""

    def _character(self, operator: Any, argument: Any, flags: int) -> str:
        characters = characters_of(operator, argument, flags)
        self._count(1 + characters.cost() * self._positions_a_walk)
        if flags & re.IGNORECASE:
            self._count(10)
        written = self._spell(characters - Characters.of("\0"))
        if written is None:
            raise GrammarError("it asks for a character that a call cannot hold")
        return written

    def _count(self, positions: float) -> float:
        """Gives the count as it was."""
        self._positions += positions
        if self._positions > MAX_POSITIONS:
            raise GrammarError(f"written out, it has more than {MAX_POSITIONS:,} parts")
        return self._positions - positions


class _Groups(Rules):
    """Puts a regular expression's group wherever `Rules` would put a rule's name."""

    def add(self, body: str) -> str:
        self.size += len(body)
        if self.size > _MAX_REGEX_WORK:
            raise GrammarError("it is too large for one regular expression")
        return f"({body})"

    def repeated(self, expression: str) -> str:
        return f"{self.add(expression)}*"

    def regex(self, pattern: str, *, before: str | None = None) -> str:
        return self.add(pattern)


class _RegexWriter(_Writer):
    """A whole Lark grammar as one regular expression, if it is small and has no recursion."""

    def __init__(self, spell: Spelling) -> None:
        super().__init__(_Groups(), spell, _POSITIONS_A_WALK_INLINED)
        self._open: set[tuple[bool, str]] = set()

    def lark(self, statements: list[Any]) -> str:
        # A space or a quote that belongs to the text is written as an escape.
        return super().lark(statements).replace(" ", "").replace(EMPTY, "")

    def _rule(self, name: str, in_common: bool, body: Node, gap: str) -> str:
        if (in_common, name) in self._open or self._gap:
            raise GrammarError("it is not regular, or would copy what it ignores to every place")
        self._open.add((in_common, name))
        written = self._expression(body, in_common, gap)
        self._open.remove((in_common, name))
        return written


def _imported(node: Any) -> Iterator[tuple[str, str]]:
    """Each name in the client's grammar, with its name in Lark's `common`."""
    path, other = node.children
    module, *names = [_name(name) for name in path.children if isinstance(name, Tree)]
    if node.data == "multi_import":
        names, other = names + [_name(name) for name in other.children], None
    if module != "common":
        raise GrammarError("only `common` can be imported")
    return ((_name(other) if other else name, name) for name in names)
