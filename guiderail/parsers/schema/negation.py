"""Rewrites "does not fit this schema" as schemas to fit, for `not`, `if` and `oneOf`."""

import math
import re
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import Any

from guiderail.parsers.schema.pattern_automata import not_matching
from guiderail.parsers.schema.shape import JSON_TYPES, Condition, Shape

_MAX_PAIRED_BRANCHES = 8
_COUNTS = {"Length": "string", "Items": "array", "Properties": "object"}
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
# A value of the type can break these in ways that are not spelled out here.
_OPAQUE = {
    "string": {"format"},
    "integer": {"multipleOf"},
    "number": {"multipleOf"},
    "array": {"items", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"},
    "object": {"additionalProperties", "patternProperties", "propertyNames"}
    | {"unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"},
}


def ways_to_fail(schema: dict[str, Any]) -> list[Any]:
    """A value that fails the schema, its `$ref` aside, fits one of these. Others may as well."""
    shape = Shape((schema,))
    if schema.keys() & {"$dynamicRef", "$recursiveRef"}:
        return [True]
    whole = {kind for kind in JSON_TYPES if kind not in shape.declared_types}
    whole |= {kind for kind, keywords in _OPAQUE.items() if keywords & schema.keys()}
    ways = (*_by_values(shape), *_by_limits(shape), *_by_members(shape))
    narrower = [way for way in ways if not Shape((way,)).declared_types <= whole]
    by_type = [Condition(kinds=sorted(whole))] if whole else []
    return [*by_type, *narrower, *_by_combination(schema, shape)]


def _by_values(shape: Shape) -> Iterator[Condition]:
    constants = [[part["const"]] for part in shape.parts if "const" in part]
    for listed in shape.each("enum", list) + constants:
        yield Condition(type=["array", "object", *([] if None in listed else ["null"])])
        flags = [flag for flag in (True, False) if not any(value is flag for value in listed)]
        yield Condition(type="boolean", enum=flags)
        texts = [re.escape(value) for value in listed if isinstance(value, str)]
        yield Condition(type="string", pattern=f"^(?!({'|'.join(texts)})$)" if texts else None)
        numbers = sorted({value for value in listed if type(value) in (int, float)})
        for low, high in pairwise([-math.inf, *numbers, math.inf]):
            yield Condition(type="number", exclusiveMinimum=low, exclusiveMaximum=high)


def _by_limits(shape: Shape) -> Iterator[Condition]:
    for noun, kind in _COUNTS.items():
        least, most = shape.count_range(f"min{noun}", f"max{noun}")
        if least:
            yield Condition({"type": kind, f"max{noun}": least - 1})
        if most is not None:
            yield Condition({"type": kind, f"min{noun}": most + 1})
    for keyword, opposite in _OPPOSITE_BOUNDS.items():
        yield from (Condition({"type": "number", opposite: one}) for one in shape.bounds(keyword))
    for pattern in shape.each("pattern", str):
        yield Condition(type="string", pattern=not_matching(pattern))


def _by_members(shape: Shape) -> Iterator[Condition]:
    """A required key is absent or wrong; any other is there, and wrong."""
    listed = next(iter(shape.each("properties", dict)), {})
    for name in shape.names:
        wrong = Condition({"not": listed[name]}) if name in listed else False
        required = [] if name in shape.required else [name]
        yield Condition(type="object", properties={name: wrong}, required=required)


def _by_combination(schema: dict[str, Any], shape: Shape) -> Iterator[Any]:
    yield from (Condition({"not": part}) for parts in shape.each("allOf", list) for part in parts)
    for branches in shape.each("oneOf", list):
        if len(branches) > _MAX_PAIRED_BRANCHES:
            yield True
        else:
            yield from (Condition(allOf=list(pair)) for pair in combinations(branches, 2))
    for branches in shape.each("anyOf", list) + shape.each("oneOf", list):
        yield Condition(allOf=[Condition({"not": branch}) for branch in branches])
    if "not" in schema:
        yield schema["not"]
    if "if" in schema:
        for met, branch in ((schema["if"], "then"), (Condition({"not": schema["if"]}), "else")):
            yield Condition(allOf=[met, Condition({"not": schema.get(branch, True)})])
