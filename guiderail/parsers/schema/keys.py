"""The keys that a schema does not list, by `propertyNames` and `patternProperties`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from guiderail.parsers.schema.automata import Automaton, TooLargeError, other_than
from guiderail.parsers.schema.pattern_automata import not_matching
from guiderail.parsers.schema.resolution import Resolver
from guiderail.parsers.schema.shape import Condition, Schemas, Shape
from guiderail.parsers.schema.strings import StringRules, patterns_of

_MAX_KINDS = 16


class KeyKind(NamedTuple):
    keys: str | Automaton | None
    """One key, several, or None for all that are not listed."""
    schemas: Schemas
    """What their values must fit."""


def is_allowed_name(resolver: Resolver, shape: Shape, name: str) -> bool:
    limits = _name_schemas(shape)
    return not limits or bool(resolver.shapes((*limits, Condition(const=name))))


def any_other_key(shape: Shape) -> KeyKind:
    return KeyKind(None, shape.property(None))


def other_keys(resolver: Resolver, strings: StringRules, shape: Shape) -> list[KeyKind]:
    """In kinds whose values have the same schemas. Too many are loosened to one."""
    patterns = [one for listed in shape.each("patternProperties", dict) for one in listed]
    if all(map(_admits_anything, shape.property(None))):
        patterns = []
    if not (patterns or _name_schemas(shape)):
        return [any_other_key(shape)]
    kinds: list[KeyKind] = []
    with suppress(TooLargeError):
        for key in resolver.shapes(_name_schemas(shape)):
            if key.values is not None:
                names = (v for v in key.values if isinstance(v, str) and v not in shape.names)
                kinds += [KeyKind(name, resolver.schemas_of(shape, name)) for name in names]
            elif "string" in key.types:
                allowed = _known(resolver.patterns.fitting(patterns_of(key), strings.lengths(key)))
                kinds += _by_pattern(resolver, shape, allowed, patterns)
        return kinds
    return [any_other_key(shape)]


def _by_pattern(
    resolver: Resolver, shape: Shape, allowed: Automaton, patterns: list[str]
) -> Iterator[KeyKind]:
    read = resolver.patterns
    kinds: list[tuple[Automaton, dict[str, bool]]] = [(allowed, {})]
    for pattern in dict.fromkeys(patterns):
        sides = {True: read.automaton(pattern), False: read.automaton(not_matching(pattern))}
        if None in sides.values():
            continue
        split = [
            (_known(read.common(keys, _known(side))), matched | {pattern: matches})
            for keys, matched in kinds
            for matches, side in sides.items()
        ]
        kinds = [(keys, matched) for keys, matched in split if keys.edges]
        if len(kinds) > _MAX_KINDS:
            raise TooLargeError
    for keys, matched in kinds:
        schemas = shape.property(None, matched.get)
        if keys.takes_anything():
            yield KeyKind(None, schemas)
        elif not any(schema is False for schema in schemas):
            listed = [name for name in shape.names if name in keys]
            unlisted = _known(read.common(keys, other_than(listed))) if listed else keys
            yield from [KeyKind(unlisted, schemas)] if unlisted.edges else []


def _admits_anything(schema: Any) -> bool:
    return all(map(_admits_anything, schema)) if isinstance(schema, tuple) else schema in (True, {})


def _name_schemas(shape: Shape) -> Schemas:
    return tuple(part["propertyNames"] for part in shape.parts if "propertyNames" in part)


def _known(automaton: Automaton | None) -> Automaton:
    if automaton is None:
        raise TooLargeError
    return automaton
