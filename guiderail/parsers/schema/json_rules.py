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
from guiderail.parsers.schema.patterns import Expression, Spelling, string_expression
from guiderail.parsers.schema.resolution import MAX_DEPTH, Resolver
from guiderail.parsers.schema.shape import Schemas, Shape, type_of

_MAX_PROPERTIES = 256
_MAX_KEY_CHARACTERS = 10_000
_MAX_COUNTED_ITEMS = 128
_MAX_STRING_COST = 130

VALUE_TYPES = ("string", "number", "boolean", "null", "array", "object")

_AFTER_STRING = r"[,:}\]]"
_QUOTE = literal('"')
_HEX = "[0-9a-fA-F]"
# Surrogates come only in pairs, as strict JSON readers demand.
_ESCAPE = (
    rf'\\(["\\/bfnrt]|u([0-9a-cefA-CEF]{_HEX}|[dD][0-7]'
    rf"|[dD][89abAB]{_HEX}{_HEX}\\u[dD][c-fC-F]){_HEX}{_HEX})"
)
STRING_CHARACTER = f"({(~ESCAPED_IN_JSON).as_text()}|{_ESCAPE})"


@dataclass(frozen=True)
class Limits:
    enum_values: int = 1000
    enum_characters: int = 20_000
    size: int = 120_000
    """Characters of rules."""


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
        self.after_string = after_string
        self.string_rest = rules.regex(f'{STRING_CHARACTER}*"', before=after_string)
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
            self.rules.walks += expression.cost
        return True

    def spaced(self, mark: str, value: str) -> str:
        return self.rules.choice([f'"{mark}" {value}', f'"{mark} " {value}'])


@dataclass(frozen=True)
class ObjectFormat:
    syntax: ObjectSyntax
    other_keys: OtherKeys
    after_key: Callable[[Schemas], str | None]
    """The rest of a member whose value fits the schemas; None if no value does."""
    string_after_key: Callable[[Callable[[Spelling], str]], str] | None = None
    """The rest of a member whose value is a string, from its rules in a given spelling."""


class JsonRules:
    """The rules of one tool's schema. A method gives None where no value fits."""

    limits = Limits()

    def __init__(self, text: JsonText, resolver: Resolver, *, strict: bool) -> None:
        self.text = text
        self.strict = strict
        self._rules = text.rules
        self._resolver = resolver
        self._size_limit = text.rules.size + self.limits.size
        self._values: dict[Hashable, tuple[Schemas, str | None]] = {}
        self._unfinished: dict[Hashable, str | None] = {}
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
        if values is None or len(values) > self.limits.enum_values:
            return None
        size = sum(len(value) for value in values if isinstance(value, str))
        self._resolver.steps += len(values) + size // 20
        return values if size <= self.limits.enum_characters else None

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
            return self._object(Shape((exact,)))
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
                return self._object(shape)
        return literal("null")

    def _object(self, shape: Shape) -> str | None:
        return self.members(shape, self.objects)

    def _string(self, shape: Shape) -> str | None:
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
        names = shape.names
        if len(names) > _MAX_PROPERTIES or sum(map(len, names)) > _MAX_KEY_CHARACTERS:
            self._resolver.steps += len(names) * len(shape.parts)
            return self.members(Shape(()), written)
        members = self._listed_members(shape, written)
        if members is None:
            return None
        required = [member for member, needed in members if needed]
        optional = [member for member, needed in members if not needed]
        other = None if closed else self._other_member(shape, written)
        return any_order(self._rules, written.syntax, required, optional, other)

    def _listed_members(self, shape: Shape, written: ObjectFormat) -> list[tuple[str, bool]] | None:
        """Each member that can be written, and whether it is required."""
        self._resolver.steps += len(shape.names) * len(shape.parts)
        syntax, members = written.syntax, []
        for name in _spellable(shape, syntax):
            schemas = shape.property(name)
            rest = written.after_key(schemas)
            if rest is None and not self.strict and self._is_mistake(schemas):
                rest = written.after_key(())
            if rest is None and name in shape.required:
                return None
            if rest is not None:
                member = self._rules.add(f"{literal(syntax.spell(name))} {syntax.key_end} {rest}")
                members.append((member, name in shape.required))
        return members

    def _is_mistake(self, schemas: Schemas) -> bool:
        """Whether a schema contradicts itself. `false` and `not` forbid a key on purpose."""
        if any(s is False or (isinstance(s, dict) and "not" in s) for s in schemas):
            return False
        return any(isinstance(s, dict) and self.value((s,)) is None for s in schemas)

    def _other_member(self, shape: Shape, written: ObjectFormat) -> str | None:
        rest = written.after_key(shape.property(None))
        if rest is None:
            return None
        key = written.other_keys.besides(_spellable(shape, written.syntax))
        return self._rules.add(f"{key} {rest}")


def _spellable(shape: Shape, syntax: ObjectSyntax) -> list[str]:
    return [name for name in shape.names if writable(syntax.spell(name))]
