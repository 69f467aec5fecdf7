"""One way for a value to fit a schema, with no references or alternatives left at its top."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

from guiderail.parsers.model_json import TYPE_NAMES

Schemas = tuple[Any, ...]
"""Schemas that a value must fit all at once. With none, anything fits.

A tuple among them holds alternatives.
"""

Counts = tuple[int, int | None]
"""The least and the most."""

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")

_LONG_KEYWORDS = ("type", "enum", "const", "required", "properties", "patternProperties", "pattern")

_Kind = TypeVar("_Kind")
_TYPE_NAMES = TYPE_NAMES | {int: "integer"}
# Tools name types as Gemini does (`STRING`), or as Python does (`str`).
_PYTHON_NAMES = {kind.__name__: name for kind, name in _TYPE_NAMES.items()}


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPE_NAMES.get(type(value), "null")


def identity(value: Any) -> Hashable:
    """Equal for the values that JSON Schema calls equal: 1 is 1.0, but is not true."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return (bool, value) if isinstance(value, bool) else value


def schemas_key(schemas: Schemas) -> tuple[Hashable, ...]:
    """Good for as long as the schemas are kept."""
    return tuple(tuple(map(id, one)) if isinstance(one, tuple) else id(one) for one in schemas)


def _named_types(declared: Any) -> set[str]:
    listed = declared if isinstance(declared, list) else [declared]
    lowered = (name.lower() if isinstance(name, str) else "" for name in listed)
    names = [_PYTHON_NAMES.get(name, name) for name in lowered]
    if not names or not all(name in JSON_TYPES for name in names):
        return set(JSON_TYPES)
    return {*names, "integer"} if "number" in names else set(names)


class Condition(dict[str, Any]):
    """A part that was derived from a schema. It limits a value, but invites no key."""


def exactly(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """The schema of one array or object, by its contents."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


class Shape:
    """The keywords of several schemas, read as one. A malformed keyword says nothing."""

    def __init__(self, parts: tuple[dict[str, Any], ...]) -> None:
        self.parts = parts

    def weight(self) -> int:
        """A measure of the work that reading this shape takes."""
        values = (part.get(keyword) for part in self.parts for keyword in _LONG_KEYWORDS)
        return sum(len(value) for value in values if isinstance(value, list | dict | str)) // 8

    def each(self, keyword: str, kind: type[_Kind]) -> list[_Kind]:
        return [part[keyword] for part in self.parts if type(part.get(keyword)) is kind]

    def numbers(self, keyword: str) -> list[int | float]:
        return [*self.each(keyword, int), *filter(math.isfinite, self.each(keyword, float))]

    def bounds(self, keyword: str) -> list[int | float]:
        """Draft 4 writes an exclusive bound as an inclusive one, with a flag."""
        inclusive = keyword.removeprefix("exclusive").lower()
        flagged = (part for part in self.parts if part.get(f"exclusive{inclusive.title()}") is True)
        moved = Shape(tuple(flagged)).numbers(inclusive)
        if keyword == inclusive:
            return [bound for bound in self.numbers(keyword) if bound not in moved]
        return self.numbers(keyword) + moved

    def count_range(self, least: str, most: str) -> Counts:
        limits = [int(limit) for limit in self.numbers(most) if limit >= 0]
        return int(max([0, *self.numbers(least)])), min(limits, default=None)

    @cached_property
    def declared_types(self) -> set[str]:
        types = set(JSON_TYPES)
        for part in self.parts:
            types &= _named_types(part.get("type"))
            if isinstance(part, Condition):  # Among its `kinds`, a number is no integer.
                types &= set(part.get("kinds", JSON_TYPES))
        return types

    @cached_property
    def values(self) -> list[Any] | None:
        """All the values that may fit, where `enum` or `const` lists them."""
        lists = self.each("enum", list) + [[p["const"]] for p in self.parts if "const" in p]
        if not lists:
            return None
        values = [value for value in lists[0] if type_of(value) in self.declared_types]
        for other in lists[1:]:
            # Comparing arrays and objects has no bound, so it is left to validation.
            allowed = {identity(value) for value in other if not isinstance(value, list | dict)}
            values = [v for v in values if isinstance(v, list | dict) or identity(v) in allowed]
        return values

    @cached_property
    def types(self) -> frozenset[str]:
        """Where any number fits, this holds both `number` and `integer`."""
        return frozenset(self.declared_types if self.values is None else map(type_of, self.values))

    @cached_property
    def required(self) -> dict[str, None]:
        names = (name for listed in self.each("required", list) for name in listed)
        return dict.fromkeys(name for name in names if isinstance(name, str))

    @cached_property
    def names(self) -> dict[str, None]:
        """The property names that the schema mentions, in its order."""
        parts = Shape(tuple(sorted(self.parts, key=lambda part: isinstance(part, Condition))))
        listed = (name for properties in parts.each("properties", dict) for name in properties)
        return dict.fromkeys(listed) | self.required

    def as_written(self) -> "Shape":
        return Shape(tuple(part for part in self.parts if not isinstance(part, Condition)))

    def property(
        self, name: str | None, matches: Callable[[str], bool | None] = lambda pattern: None
    ) -> Schemas:
        """What a property must fit. None stands for any name that is not listed.

        `matches` says whether a pattern is found in the name, where that is known.
        """
        schemas = []
        for part in self.parts:
            properties, patterns = part.get("properties"), part.get("patternProperties")
            found = (
                [properties[name]] if isinstance(properties, dict) and name in properties else []
            )
            perhaps: list[Any] = []
            for pattern, schema in patterns.items() if isinstance(patterns, dict) else ():
                if (verdict := matches(pattern)) is not False:
                    (found if verdict else perhaps).append(schema)
            other = part.get("additionalProperties", True)
            schemas += found or [(other, *perhaps) if perhaps else other]
        return tuple(schemas)

    @cached_property
    def prefix_length(self) -> int:
        """How many leading items have a schema of their own."""
        return max(map(len, self.each("prefixItems", list) + self.each("items", list)), default=0)

    def item(self, position: int) -> Schemas:
        schemas = []
        for part in self.parts:
            prefix, rest = part.get("prefixItems"), part.get("items", True)
            if isinstance(rest, list):  # How drafts before 2020 wrote a tuple.
                prefix, rest = rest, part.get("additionalItems", True)
            listed = isinstance(prefix, list) and position < len(prefix)
            schemas.append(prefix[position] if listed and prefix else rest)
        return tuple(schemas)
