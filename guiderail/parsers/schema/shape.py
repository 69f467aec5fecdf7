"""One way for a value to fit a schema, with no references or alternatives left at its top."""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any, TypeVar

Schemas = tuple[Any, ...]
"""Schemas that a value must fit all at once. With none, anything fits.

A tuple among them holds alternatives.
"""

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")

_LONG_KEYWORDS = ("type", "enum", "const", "required", "properties", "patternProperties", "pattern")

_Kind = TypeVar("_Kind")
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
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


def _named_types(declared: Any) -> set[str]:
    listed = declared if isinstance(declared, list) else [declared]
    lowered = (name.lower() if isinstance(name, str) else "" for name in listed)
    names = [_PYTHON_NAMES.get(name, name) for name in lowered]
    if not names or not all(name in JSON_TYPES for name in names):
        return set(JSON_TYPES)
    return {*names, "integer"} if "number" in names else set(names)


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

    def count_range(self, least: str, most: str) -> tuple[int, int | None]:
        limits = [int(limit) for limit in self.numbers(most) if limit >= 0]
        return int(max([0, *self.numbers(least)])), min(limits, default=None)

    @cached_property
    def declared_types(self) -> set[str]:
        types = set(JSON_TYPES)
        for part in self.parts:
            types &= _named_types(part.get("type"))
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
        listed = (name for properties in self.each("properties", dict) for name in properties)
        return dict.fromkeys(listed) | self.required

    def property(self, name: str | None) -> Schemas:
        """What a property must fit. None stands for any name that is not listed."""
        schemas = []
        for part in self.parts:
            properties, patterns = part.get("properties"), part.get("patternProperties")
            other = part.get("additionalProperties", True)
            if isinstance(properties, dict) and name in properties:
                schemas.append(properties[name])
            elif isinstance(patterns, dict) and patterns:
                # Which pattern a name matches is left to validation.
                schemas.append((other, *patterns.values()))
            else:
                schemas.append(other)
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
