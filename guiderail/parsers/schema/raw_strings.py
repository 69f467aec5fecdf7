"""Rules for a string that is written as it is, with no quotes, up to a closing marker."""

import math
from collections.abc import Collection

from guiderail.parsers.ebnf import Rules, literal, writable
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.json_rules import JsonRules
from guiderail.parsers.schema.patterns import Expression, string_expression
from guiderail.parsers.schema.shape import Shape


class RawStrings:
    def __init__(self, rules: Rules, excluded_ids: Collection[int], close: str, marker: str):
        """`close` is the expression that ends a value, and `marker` is how it is spelled."""
        self._rules = rules
        self._close = close
        self._marker = marker
        self._marker_signs = "<_" if "_" in marker else "<|"
        tokens = rules.tokens_except(excluded_ids)
        self.anything = rules.add(f"{tokens} {close}")
        listed = ", ".join(map(str, sorted(excluded_ids)))
        self._not_empty = rules.add(f"{tokens} ExcludeToken({listed}) {close}")

    def options(self, shapes: list[Shape], json: JsonRules) -> list[str]:
        """The ways to write a string that fits, each with its closing marker."""
        options = []
        for shape in shapes:
            if "string" not in shape.types:
                continue
            values = json.listed_values(shape)
            if values is None:
                options.append(self._unlisted(shape, json))
            else:
                texts = [value for value in values if isinstance(value, str) and writable(value)]
                options += [f"{literal(text)} {self._close}" for text in texts]
        return [self.anything] if self.anything in options else options

    def _unlisted(self, shape: Shape, json: JsonRules) -> str:
        if not json.strict:
            return self.anything
        limited = self._limited(shape)
        if limited and json.text.affords(limited):
            return self._rules.add(f"{self._rules.regex(limited.text)} {self._close}")
        least, _ = shape.count_range("minLength", "maxLength")
        return self._not_empty if least else self.anything

    def _limited(self, shape: Shape) -> Expression | None:
        """A limit matches bytes, and must not match the marker's.

        Where a vocabulary gives controls their plain spelling, xgrammar would take the marker
        both ways and lose its place. So such a value may hold either of two signs of the marker,
        but not both. That would harm prose and code, which are left open instead.
        """
        broad: list[bool] = []

        def watch(characters: Characters) -> str | None:
            broad.append(all(sign in characters for sign in self._marker_signs))
            return characters.as_text()

        whole = string_expression(shape, watch)
        if whole is None or not any(broad) or whole.longest < len(self._marker):
            return whole
        if math.isinf(whole.longest) and whole.open_start:
            return None
        halves = [self._without(sign, shape) for sign in self._marker_signs]
        written = [half for half in halves if half]
        text = "|".join(half.text for half in written)
        return whole._replace(text=text, cost=2 * whole.cost) if written else None

    def _without(self, sign: str, shape: Shape) -> Expression | None:
        def spell(characters: Characters) -> str | None:
            broad = all(one in characters for one in self._marker_signs)
            return (characters - Characters.of(sign) if broad else characters).as_text()

        return string_expression(shape, spell)
