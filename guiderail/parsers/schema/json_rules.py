"""Turns schemas into rules for JSON text.

Where a part of a schema is too costly, that one value is opened up. The only whitespace is an
optional space after a comma or a colon. It never ends a rule, since half of all tokens start with
a space and each would then have to be tried while decoding.
"""

import json
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from guiderail.parsers.ebnf import Rules, literal, writable
from guiderail.parsers.schema.characters import ESCAPED_IN_JSON, Characters
from guiderail.parsers.schema.members import ObjectSyntax, OtherKeys, any_order
from guiderail.parsers.schema.numbers import number_pattern
from guiderail.parsers.schema.patterns import Expression, string_expression
from guiderail.parsers.schema.resolution import MAX_DEPTH, Resolver
from guiderail.parsers.schema.shape import Schemas, Shape, type_of

_MAX_ENUM_VALUES = 1000
_MAX_ENUM_CHARACTERS = 20_000
_MAX_PROPERTIES = 256
_MAX_KEY_CHARACTERS = 10_000
_MAX_COUNTED_ITEMS = 128
_MAX_TOOL_SIZE = 120_000
_MAX_STRING_COST = 130

VALUE_TYPES = ("string", "number", "boolean", "null", "array", "object")

_AFTER_STRING = r"[,:}\]]"
_HEX = "[0-9a-fA-F]"
# Surrogates come only in pairs, as strict JSON readers demand.
_ESCAPE = (
    rf'\\(["\\/bfnrt]|u([0-9a-cefA-CEF]{_HEX}|[dD][0-7]'
    rf"|[dD][89abAB]{_HEX}{_HEX}\\u[dD][c-fC-F]){_HEX}{_HEX})"
)


def json_text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if writable(text) else json.dumps(value)


class JsonText:
    """What all the schemas of one grammar share."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        plain = ~ESCAPED_IN_JSON
        self.string_rest = rules.regex(f'({plain.as_text()}|{_ESCAPE})*"', before=_AFTER_STRING)
        self.objects = ObjectSyntax(
            first=literal('{"'),
            later=rules.regex(', ?"'),
            close=rules.regex(r"\}"),
            empty=literal("{}"),
            spell=lambda key: json_text(key)[1:-1],
            plain=plain,
            key_end=literal('"'),
            key_rest=self.string_rest,
            key_escape=rules.regex(_ESCAPE),
        )
        self.other_keys = OtherKeys(rules, self.objects)
        self._string_costs: dict[str, float] = {}

    def affords(self, expression: Expression) -> bool:
        """Books a string's limit against the grammar's compile time. A repeat is free."""
        if expression.text not in self._string_costs:
            if sum(self._string_costs.values()) + expression.cost > _MAX_STRING_COST:
                return False
            self._string_costs[expression.text] = expression.cost + 0.05
        return True

    def spaced(self, mark: str, value: str) -> str:
        return self.rules.choice([f'"{mark}" {value}', f'"{mark} " {value}'])


@dataclass(frozen=True)
class ObjectFormat:
    syntax: ObjectSyntax
    other_keys: OtherKeys
    after_key: Callable[[Schemas], str | None]
    """The rest of a member whose value fits the schemas; None if no value does."""


class JsonRules:
    """The rules of one tool's schema. A method gives None where no value fits."""

    def __init__(self, text: JsonText, resolver: Resolver, *, strict: bool) -> None:
        self.text = text
        self.strict = strict
        self._rules = text.rules
        self._resolver = resolver
        self._size_limit = text.rules.size + _MAX_TOOL_SIZE
        self._values: dict[Hashable, tuple[Schemas, str | None]] = {}
        self._unfinished: dict[Hashable, str | None] = {}
        self.objects = ObjectFormat(text.objects, text.other_keys, self._after_key)

    @property
    def exhausted(self) -> bool:
        return self._resolver.exhausted or self._rules.size > self._size_limit

    def shapes(self, schemas: Schemas) -> list[Shape]:
        return [Shape(())] if self.exhausted else self._resolver.shapes(schemas)

    def value(self, schemas: Schemas) -> str | None:
        schemas = tuple(s for s in schemas if s is False or (isinstance(s, dict | tuple) and s))
        if self.exhausted or len(self._unfinished) > MAX_DEPTH:
            schemas = tuple(schema for schema in schemas if schema is False)
        key = frozenset(tuple(map(id, s)) if isinstance(s, tuple) else id(s) for s in schemas)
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
        number = rules.regex(number_pattern(Shape(())) or "")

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
        if values is None or len(values) > _MAX_ENUM_VALUES:
            return None
        size = sum(len(value) for value in values if isinstance(value, str))
        self._resolver.steps += len(values) + size // 20
        return values if size <= _MAX_ENUM_CHARACTERS else None

    def _constant(self, value: Any, shape: Shape) -> str | None:
        if isinstance(value, list | dict):
            self._resolver.steps += len(value)
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            exact = {"prefixItems": items, "items": False, "minItems": len(items)}
            return self._array(Shape((exact,)))
        if isinstance(value, dict):
            properties = {name: {"const": item} for name, item in value.items()}
            exact = {
                "properties": properties,
                "required": list(value),
                "additionalProperties": False,
            }
            return self.members(Shape((exact,)), self.objects)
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
                pattern = number_pattern(shape)
                return self._rules.regex(pattern) if pattern else None
            case "boolean":
                return self._rules.add('"true" | "false"')
            case "array":
                return self._array(shape)
            case "object":
                return self.members(shape, self.objects)
        return literal("null")

    def _string(self, shape: Shape) -> str:
        limited = string_expression(shape, Characters.as_json) if self.strict else None
        if limited and self.text.affords(limited):
            return self._rules.regex(f'"{limited.text}"', before=_AFTER_STRING)
        return f'"\\"" {self.text.string_rest}'

    def _array(self, shape: Shape) -> str | None:
        least, most = shape.count_range("minItems", "maxItems")
        if shape.prefix_length > _MAX_COUNTED_ITEMS:
            return self._array(Shape(()))
        items = [self.value(shape.item(position)) for position in range(shape.prefix_length + 1)]
        if None in items:
            most = min(items.index(None), len(items) if most is None else most)
        if most is not None and most < least:
            return None
        if most == 0:
            return literal("[]")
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
        syntax, names = written.syntax, shape.names
        self._resolver.steps += len(names) * len(shape.parts)
        if len(names) > _MAX_PROPERTIES or sum(map(len, names)) > _MAX_KEY_CHARACTERS:
            return self.members(Shape(()), written)
        required: list[str] = []
        optional: list[str] = []
        spellable = [name for name in names if writable(syntax.spell(name))]
        for name in spellable:
            rest = written.after_key(shape.property(name))
            if rest is None and name in shape.required:
                return None
            if rest is not None:
                member = self._rules.add(f"{literal(syntax.spell(name))} {syntax.key_end} {rest}")
                (required if name in shape.required else optional).append(member)
        other = None if closed else written.after_key(shape.property(None))
        if other is not None:
            other = self._rules.add(f"{written.other_keys.besides(spellable)} {other}")
        return any_order(self._rules, syntax, required, optional, other)
