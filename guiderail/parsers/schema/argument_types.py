"""The types of a tool's arguments, for a wire format that does not write them."""

from collections.abc import Hashable
from functools import partial
from threading import Lock
from typing import Any

from guiderail.parsers.conversation import Tool
from guiderail.parsers.model_json import NOT_JSON, parse_json
from guiderail.parsers.schema.conditions import ExactResolver
from guiderail.parsers.schema.memo import by_text
from guiderail.parsers.schema.numbers import in_bounds
from guiderail.parsers.schema.resolution import Resolver
from guiderail.parsers.schema.shape import JSON_TYPES, Shape, schemas_key, type_of


class _Parameters:
    """A tool's schema, which all its calls share."""

    def __init__(self, kind: type[Resolver], declaration: str) -> None:
        self._resolver = kind.of_tool(declaration)
        self.alternatives = self._resolver.argument_shapes()
        self.names = frozenset(name for shape in self.alternatives for name in shape.names)
        self.longest_name = max(map(len, self.names), default=0)
        self._values: dict[Hashable, list[Shape]] = {}
        self._lock = Lock()

    def values(self, alternative: Shape, name: str) -> list[Shape]:
        with self._lock:
            matches = partial(self._resolver.patterns.matches, text=name)
            schemas = alternative.property(name, matches)
            if (key := schemas_key(schemas)) not in self._values:
                self._values[key] = self._resolver.shapes(schemas)
            return self._values[key]


# As each kind of tool's grammar reads them.
_plain_parameters = by_text(partial(_Parameters, Resolver))
_strict_parameters = by_text(partial(_Parameters, ExactResolver))


class ArgumentTypes:
    """Follows one call. Each value rules out the schema's alternatives that it does not fit."""

    def __init__(self, parameters: _Parameters) -> None:
        self._parameters = parameters
        self._alternatives = parameters.alternatives
        self.names, self.longest_name = parameters.names, parameters.longest_name
        """Of the arguments that the schema declares."""

    def __call__(self, name: str) -> frozenset[str] | None:
        """The JSON types that an argument may have, or None where the schema does not say.

        Where any number fits, both `number` and `integer` are listed.
        """
        types = frozenset(kind for shape in self._shapes(name) for kind in shape.types)
        return types if 0 < len(types) < len(JSON_TYPES) else None

    def read(self, name: str, text: str) -> bool:
        """Takes a finished value. True if it fits as a string, and not as the JSON it spells."""
        shapes = self._shapes(name)
        as_text = any(_may_fit(shape, text) for shape in shapes)
        if not as_text and len(self._alternatives) == 1:
            return False
        value = text if all(shape.types == {"string"} for shape in shapes) else parse_json(text)
        is_json = value is not NOT_JSON and not isinstance(value, str)
        if not (is_json and any(_may_fit(shape, value) for shape in shapes)):
            value = text
        self._alternatives = [
            alternative
            for alternative in self._alternatives
            if any(_may_fit(shape, value) for shape in self._parameters.values(alternative, name))
        ] or self._alternatives
        return as_text and value is text

    def _shapes(self, name: str) -> list[Shape]:
        # An alternative that does not mention the name says nothing of what the model meant.
        naming = [one for one in self._alternatives if name in one.names] or self._alternatives
        return [shape for one in naming for shape in self._parameters.values(one, name)]


def argument_types(tool: Tool) -> ArgumentTypes:
    read = _strict_parameters if tool.strict else _plain_parameters
    return ArgumentTypes(read(tool.declaration))


def _may_fit(shape: Shape, value: Any) -> bool:
    """By its type, the listed values and the bounds. What a value holds is not looked at."""
    kind = type_of(value)
    if kind not in shape.types:
        return False
    if shape.values is not None and kind not in ("array", "object"):
        return any(value == listed and type_of(listed) == kind for listed in shape.values)
    return kind not in ("integer", "number") or in_bounds(shape)(value)
