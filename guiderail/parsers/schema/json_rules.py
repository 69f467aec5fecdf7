"""Turns schemas into rules for JSON text.

Where a part of a schema is too costly, that one value is opened up. The only whitespace is an
optional space after a comma or a colon. It never ends a rule, since half of all tokens start with
a space and each would then have to be tried while decoding.
"""

import json
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from guiderail.parsers.ebnf import EMPTY, Rules, literal, writable
from guiderail.parsers.schema.automaton_rules import Quoting
from guiderail.parsers.schema.characters import ASCII, ESCAPED_IN_JSON, Characters
from guiderail.parsers.schema.json_strings import ESCAPE, json_quoting
from guiderail.parsers.schema.key_order import LargeObjects
from guiderail.parsers.schema.members import Members, ObjectFormat
from guiderail.parsers.schema.numbers import ANY_NUMBER, multiples_of, number_pattern
from guiderail.parsers.schema.object_syntax import ObjectSyntax, OtherKeys
from guiderail.parsers.schema.patterns import Expression
from guiderail.parsers.schema.resolution import MAX_DEPTH, Resolver, forbids_unlisted_names
from guiderail.parsers.schema.shape import Schemas, Shape, exactly, schemas_key, type_of
from guiderail.parsers.schema.strings import MAX_WALKS_A_TURN, StringRules

_MAX_COUNTED_ITEMS = 128
_MAX_MULTIPLE = 100

VALUE_TYPES = ("string", "number", "boolean", "null", "array", "object")

_AFTER_STRING = r"[,:}\]]"
_QUOTE = literal('"')
_UNQUOTED = Quoting(ASCII, close=EMPTY, free=EMPTY)


@dataclass(frozen=True)
class Limits:
    enum_values: int = 1000
    enum_characters: int = 20_000
    size: int = 120_000
    """Characters of rules."""
    properties: int = 256
    key_characters: int = 10_000
    string_length: int = 128
    """The longest that is counted."""


def json_text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if writable(text) else json.dumps(value)


class JsonText:
    """What all the schemas of one grammar share."""

    def __init__(
        self, rules: Rules, *, space: str = "", after_string: str | None = _AFTER_STRING
    ) -> None:
        """`space` is a pattern for what may stand around an object's braces and commas."""
        self.rules = rules
        self.quoting = json_quoting(rules, after_string)
        self.string_rest = self.quoting.free
        close = rules.regex(space + r"\}")
        self.objects = ObjectSyntax(
            first=rules.regex(rf'\{{{space}"') if space else literal('{"'),
            later=rules.regex(f'{space},{space or " ?"}"'),
            close=close,
            empty=f'"{{" {close}' if space else literal("{}"),
            spell=lambda key: json_text(key)[1:-1],
            plain=~ESCAPED_IN_JSON,
            key_end=literal('"'),
            key_rest=self.string_rest,
            key_escape=rules.regex(ESCAPE),
        )
        self.other_keys = OtherKeys(rules, self.objects, self.quoting)
        self.large = LargeObjects(rules)

    def affords(self, expression: Expression) -> bool:
        """Books a string's limit against the grammar's compile time. A repeat is free."""
        rule = self.rules.weigh(self.rules.regex(expression.text), expression.cost)
        return self.rules.book(rule, MAX_WALKS_A_TURN)

    def spaced(self, mark: str, value: str) -> str:
        return self.rules.choice([f'"{mark}" {value}', f'"{mark} " {value}'])


class JsonRules:
    """The rules of one tool's schema. A method gives None where no value fits."""

    limits = Limits()
    _ordered = False

    def __init__(self, text: JsonText, resolver: Resolver, *, strict: bool) -> None:
        self.text = text
        self.strict = strict
        self._rules = text.rules
        self._resolver = resolver
        self._size_limit = text.rules.size + self.limits.size
        self._values: dict[Hashable, tuple[Schemas, str | None]] = {}
        self._unfinished: dict[Hashable, str | None] = {}
        self.strings = StringRules(text.rules, resolver.patterns, self.limits.string_length)
        self._members = Members(
            text.rules, resolver, self.strings if strict else None, self._is_mistake, text.large
        )
        self.objects = ObjectFormat(
            text.objects,
            text.other_keys,
            self._after_key,
            lambda string: text.spaced(":", f"{_QUOTE} {string(Characters.as_json)} {_QUOTE}"),
        )

    @property
    def exhausted(self) -> bool:
        return self._resolver.exhausted or self._rules.size > self._size_limit

    def shapes(self, schemas: Schemas) -> list[Shape]:
        return [Shape(())] if self.exhausted else self._resolver.shapes(schemas)

    def value(self, schemas: Schemas) -> str | None:
        schemas = tuple(s for s in schemas if s is False or (isinstance(s, dict | tuple) and s))
        if self.exhausted or len(self._unfinished) > MAX_DEPTH:
            schemas = tuple(schema for schema in schemas if schema is False)
        key = frozenset(schemas_key(schemas))
        if key in self._unfinished:
            name = self._unfinished[key] = self._unfinished[key] or self._rules.reserve()
            return name
        if key not in self._values:
            self._values[key] = schemas, self._new_value(key, schemas)
        return self._values[key][1]

    def _new_value(self, key: Hashable, schemas: Schemas) -> str | None:
        if not schemas:
            return self._any_value()
        if any(schema is False for schema in schemas):
            return None
        self._unfinished[key] = None
        shapes = self.shapes(schemas)
        options = [option for kind in VALUE_TYPES for option in self.of_type(kind, shapes)]
        name = self._unfinished.pop(key)
        if name is None:
            return self._rules.choice(options) if options else None
        self._rules.define(name, " | ".join(dict.fromkeys(options)) or self._any_value())
        return name

    def _any_value(self) -> str:
        rules, text = self._rules, self.text
        number = rules.regex(ANY_NUMBER)

        def body(value: str) -> str:
            member = f'{text.string_rest} ":" " "? {value}'
            return (
                f'"\\"" {text.string_rest} | {number} | "true" | "false" | "null" | "[]" | "{{}}"'
                f' | "[" {value} ("," " "? {value})* "]"'
                f' | "{{\\"" {member} ({text.objects.later} {member})* "}}"'
            )

        return rules.recursive(body)

    def of_type(self, kind: str, shapes: list[Shape]) -> list[str]:
        """An option for each way in which a value of one JSON type can fit."""
        types = {"integer", "number"} if kind == "number" else {kind}
        options: list[str | None] = []
        for shape in shapes:
            if not shape.types & types:
                continue
            if self.exhausted:
                return list(filter(None, [self._unlisted(kind, Shape(()))]))
            values = self.listed_values(shape)
            if values is None:
                options.append(self._unlisted(kind, shape))
            else:
                options += [self._constant(v, shape) for v in values if type_of(v) in types]
        return list(filter(None, options))

    def listed_values(self, shape: Shape) -> list[Any] | None:
        """The shape's `enum`, unless it is too large to spell out."""
        values = shape.values
        if values is None or len(values) > self.limits.enum_values:
            return None
        size = sum(len(value) for value in values if isinstance(value, str))
        self._resolver.steps += len(values) + size // 20
        return values if size <= self.limits.enum_characters else None

    def _constant(self, value: Any, shape: Shape) -> str | None:
        if isinstance(value, list | dict):
            self._resolver.steps += len(value)
            exact = Shape((exactly(value), *(shape.parts if self.strict else ())))
            if isinstance(value, list):
                return self._array(exact)
            return self.members(exact, self.objects)
        if isinstance(value, float) and not math.isfinite(value):
            return None
        if type_of(value) == "integer":
            endings = ("", ".0") if "number" in shape.declared_types else ("",)
            return self._rules.choice(literal(f"{int(value)}{ending}") for ending in endings)
        return literal(json_text(value))

    def _unlisted(self, kind: str, shape: Shape) -> str | None:
        match kind:
            case "string":
                return self._string(shape)
            case "number":
                return self._number(shape)
            case "boolean":
                return self._rules.add('"true" | "false"')
            case "array":
                return self._array(shape)
            case "object":
                return self._object(shape)
        return literal("null")

    def _object(self, shape: Shape) -> str | None:
        return self.members(shape, self.objects)

    def _number(self, shape: Shape) -> str | None:
        if (pattern := number_pattern(shape)) is None:
            return None
        steps = [step for step in shape.each("multipleOf", int) if 1 < step <= _MAX_MULTIPLE]
        if self.strict and steps and "number" not in shape.types:
            patterns = self._resolver.patterns
            in_range = patterns.automaton(f"^({pattern})$")
            exact = in_range and patterns.common(in_range, *map(multiples_of, steps))
            if exact and not exact.edges:
                return None
            if exact and (rule := self.strings.written(exact, _UNQUOTED)):
                return rule
        return self._rules.regex(pattern)

    def _string(self, shape: Shape) -> str | None:
        quoting = self.text.quoting
        rest = self.strings.rest(shape, quoting) if self.strict else quoting.free
        return rest and f"{_QUOTE} {rest}"

    def _array(self, shape: Shape) -> str | None:
        least, most = shape.count_range("minItems", "maxItems")
        if self.strict and any("contains" in p and "minContains" not in p for p in shape.parts):
            least = max(least, 1)
        if shape.prefix_length > _MAX_COUNTED_ITEMS:
            return self._array(Shape(()))
        items = [self.value(shape.item(position)) for position in range(shape.prefix_length + 1)]
        if None in items:
            most = min(items.index(None), len(items) if most is None else most)
        if most is not None and most < least:
            return None
        if most == 0:
            return literal("[]")
        return self._items(items, least, most)

    def _items(self, items: list[str | None], least: int, most: int | None) -> str:
        least = min(least, _MAX_COUNTED_ITEMS)
        most = None if most is None or most > _MAX_COUNTED_ITEMS else most
        later = [self.text.spaced(",", item) if item else "" for item in items]
        close = self._rules.regex(r"\]")
        counted = max(least, len(items) - 1, 1) if most is None else most
        rest = close
        if most is None:
            rest = self._rules.recursive(lambda more: f"{close} | {later[-1]} {more}")
        for written in range(counted - 1, 0, -1):
            longer = f"{later[min(written, len(later) - 1)]} {rest}"
            rest = self._rules.add(f"{close} | {longer}" if written >= least else longer)
        filled = f'"[" {items[0]} {rest}'
        return self._rules.add(filled if least else f'"[]" | {filled}')

    def _after_key(self, schemas: Schemas) -> str | None:
        value = self.value(schemas)
        return value and self.text.spaced(":", value)

    def members(self, shape: Shape, written: ObjectFormat, *, closed: bool = False) -> str | None:
        """An object. A `closed` one has only the keys that the shape names."""
        names, limits = shape.names, self.limits
        if len(names) > limits.properties or sum(map(len, names)) > limits.key_characters:
            self._resolver.steps += len(names) * len(shape.parts)
            return self.members(Shape(()), written)
        closed = closed or (self.strict and forbids_unlisted_names(shape))
        # The keys of a constant come in any order, as those of `properties` may have another.
        ordered = self._ordered and shape.values is None
        return self._members.whole(shape, written, closed=closed, ordered=ordered)

    def _is_mistake(self, schemas: Schemas) -> bool:
        """Whether a plain tool contradicts itself. `false` and `not` forbid a key on purpose."""
        if self.strict or any(s is False or (isinstance(s, dict) and "not" in s) for s in schemas):
            return False
        return any(isinstance(s, dict) and self.value((s,)) is None for s in schemas)
