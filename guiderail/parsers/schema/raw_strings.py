"""Rules for a string that is written as it is, with no quotes, up to a closing marker."""

import re
from collections.abc import Collection

from guiderail.parsers.ebnf import Rules, literal, writable
from guiderail.parsers.schema.automaton_rules import Quoting
from guiderail.parsers.schema.characters import ANY_CHARACTER, Characters
from guiderail.parsers.schema.json_rules import JsonRules
from guiderail.parsers.schema.pattern_automata import not_matching, read_pattern
from guiderail.parsers.schema.shape import Shape
from guiderail.parsers.schema.strings import patterns_of

_GUARDED_START = re.compile(r"\W+[a-z]+.")


class RawStrings:
    """A free string is any run of tokens. Only an enum or a strict limit looks at its bytes."""

    def __init__(
        self,
        rules: Rules,
        excluded_ids: Collection[int],
        close: str,
        marker: str,
        run: str = "",
        tail: str = "",
    ) -> None:
        """`close` is the expression that ends a value, and `marker` is how it is spelled.

        `run` stands for a free string's tokens, where not every run of the others will do.
        `tail` stands for those after the point at which a string has met its limits.
        """
        self._rules = rules
        self._close = close
        self._tokens = run or rules.tokens_except(excluded_ids)
        self._one_token = f"ExcludeToken({', '.join(map(str, sorted(excluded_ids)))})"
        self.anything = self._at_least_tokens(0)
        self._tail = rules.add(f"{tail} {close}") if tail else self.anything
        # Where a vocabulary gives controls their plain spelling, xgrammar would take the marker
        # both ways and lose its place. So a value that is read by bytes cannot spell its start.
        guard, _ = read_pattern(not_matching(re.escape(_GUARDED_START.findall(marker)[0])))
        assert guard is not None

        def spell(characters: Characters) -> str | None:
            return None if marker[0] in characters else characters.as_text()

        self._quoting = Quoting(
            plain=ANY_CHARACTER,
            close=rules.shared(close),
            free=self._tail,
            only=(guard,),
            guarded=Characters.of(marker[0]),
            spell=spell,
            closed=lambda pattern: rules.add(f"{rules.regex(pattern)} {close}"),
        )

    def options(self, shapes: list[Shape], json: JsonRules) -> list[str]:
        """The ways to write a string that fits, each with its closing marker."""
        options = []
        for shape in shapes:
            if "string" not in shape.types:
                continue
            values = json.listed_values(shape)
            if values is not None:
                texts = [value for value in values if isinstance(value, str) and writable(value)]
                options += [f"{literal(text)} {self._close}" for text in texts]
            elif json.strict:
                options += filter(None, [self._limited(shape, json)])
            else:
                options.append(self.anything)
        return [self.anything] if self.anything in options else options

    def _at_least_tokens(self, count: int) -> str:
        return self._rules.add(" ".join([self._tokens, *[self._one_token] * count, self._close]))

    def _limited(self, shape: Shape, json: JsonRules) -> str | None:
        least, most = json.strings.lengths(shape)
        not_empty = self._at_least_tokens(min(least, 1))
        is_prose = most is None and not patterns_of(shape)
        if is_prose and least <= 1:
            return not_empty
        by_bytes = json.strings.rest(shape, self._quoting)
        if by_bytes == self._tail:
            return not_empty
        if by_bytes and is_prose:  # It may quote any marker, once it has tokens enough.
            return self._rules.choice([by_bytes, self._at_least_tokens(least)])
        return by_bytes
