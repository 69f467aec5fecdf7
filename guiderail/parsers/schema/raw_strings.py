"""Rules for a string that is written as it is, with no quotes, up to a closing marker."""

import math
from collections.abc import Collection

from guiderail.parsers.ebnf import Rules, literal, writable
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.json_rules import JsonRules
from guiderail.parsers.schema.patterns import Expression, string_expression
from guiderail.parsers.schema.shape import Shape

_MAX_COUNTED_MINIMUM = 12


class RawStrings:
    """A free string is any run of tokens. Only an enum or a strict limit looks at its bytes."""

    def __init__(
        self, rules: Rules, excluded_ids: Collection[int], close: str, marker: str, run: str = ""
    ) -> None:
        """`close` is the expression that ends a value, and `marker` is how it is spelled.

        `run` stands for a free string's tokens, where not every run of the others will do.
        """
        self._rules = rules
        self._close = close
        self._marker = marker
        self._marker_signs = "<_" if "_" in marker else "<|"
        self._tokens = run or rules.tokens_except(excluded_ids)
        self._one_token = f"ExcludeToken({', '.join(map(str, sorted(excluded_ids)))})"
        self.anything = self._at_least_tokens(0)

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
                options.append(self._limited(shape, json) or self._long_enough(shape, json))
            else:
                options.append(self.anything)
        return [self.anything] if self.anything in options else options

    def _at_least_tokens(self, count: int) -> str:
        return self._rules.add(" ".join([self._tokens, *[self._one_token] * count, self._close]))

    def _limited(self, shape: Shape, json: JsonRules) -> str | None:
        """Prose and code must be free to hold anything, so their limits are left to validation."""
        whole = string_expression(shape, Characters.as_text)
        if whole is None or (math.isinf(whole.longest) and whole.open_start):
            return None
        return self._closed(whole, shape, json)

    def _long_enough(self, shape: Shape, json: JsonRules) -> str:
        """Enough tokens of any kind, or else enough characters in fewer tokens."""
        least, _ = shape.count_range("minLength", "maxLength")
        if 1 < least <= _MAX_COUNTED_MINIMUM:
            minimum = Shape(({"minLength": least},))
            whole = string_expression(minimum, Characters.as_text)
            if whole and (counted := self._closed(whole, minimum, json)):
                return self._rules.choice([counted, self._at_least_tokens(least)])
        return self._at_least_tokens(min(least, 1))

    def _closed(self, whole: Expression, shape: Shape, json: JsonRules) -> str | None:
        """An expression and the marker, which the expression must not be able to spell.

        Where a vocabulary gives controls their plain spelling, xgrammar would take the marker
        both ways and lose its place. So a value that long may hold either of two signs of the
        marker, but not both.
        """
        if whole.longest >= len(self._marker):
            halves = (self._without(sign, shape) for sign in self._marker_signs)
            texts = dict.fromkeys(half.text for half in halves if half)
            whole = whole._replace(text="|".join(texts), cost=len(texts) * whole.cost)
        if whole.text and json.text.affords(whole):
            return self._rules.add(f"{self._rules.regex(whole.text)} {self._close}")
        return None

    def _without(self, sign: str, shape: Shape) -> Expression | None:
        def spell(characters: Characters) -> str | None:
            has_both = all(one in characters for one in self._marker_signs)
            return (characters - Characters.of(sign) if has_both else characters).as_text()

        return string_expression(shape, spell)
