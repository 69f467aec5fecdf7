"""Resolves `$ref`, `allOf`, `anyOf`, `oneOf` and `if` into a list of shapes.

Whatever is broken, too deep or too large is left out, so the shapes always admit at least what
the schema does. The work is bounded whatever the schema.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from guiderail.parsers.schema.references import References
from guiderail.parsers.schema.shape import Schemas, Shape
from guiderail.parsers.schema.validity import tool_schema

MAX_DEPTH = 32
_MAX_SHAPES = 256
_MAX_PARTS = 64
_MAX_STEPS = 50_000

_Options = list[tuple[dict[str, Any], ...]]
# Stands for a part that was left out: it admits anything, and may have listed more names.
_UNKNOWN: _Options = [({"additionalProperties": True},)]
_ADDS_NAMES = frozenset(
    {"patternProperties", "dependencies", "dependentSchemas", "dependentRequired"}
    | {"allOf", "anyOf", "oneOf", "if"}
)
_NULL = ({"type": "null"},)
_NO_ARGUMENTS: dict[str, Any] = {"properties": {}}


class Resolver:
    def __init__(self, root: Any) -> None:
        self.root = root
        self._references = References(root)
        dialect = root.get("$schema") if isinstance(root, dict) else None
        self._ref_hides_siblings = isinstance(dialect, str) and "draft-0" in dialect
        # Each schema is kept beside its result, so that its id stays its own.
        self._resolved: dict[int, tuple[Any, _Options]] = {}
        self.steps = 0

    @classmethod
    def of_tool(cls, declaration: str) -> "Resolver":
        try:
            schema = tool_schema(declaration)
        except ValueError:
            return cls(True)
        return cls(_NO_ARGUMENTS if schema is None else schema)

    @property
    def exhausted(self) -> bool:
        return self.steps > _MAX_STEPS

    def shapes(self, schemas: Schemas) -> list[Shape]:
        """A value that fits all the schemas has one of these shapes."""
        options: _Options = [()]
        for schema in schemas:
            options = self._both(options, self._options(schema, 0))
        shapes = [Shape(parts) for parts in options]
        self.steps += sum(shape.weight() for shape in shapes)
        if self.exhausted:
            return [Shape(_UNKNOWN[0])]
        return [shape for shape in shapes if shape.types]

    def argument_shapes(self) -> list[Shape]:
        return [shape for shape in self.shapes((self.root,)) if "object" in shape.types]

    def _options(self, schema: Any, depth: int) -> _Options:
        self.steps += 1
        if isinstance(schema, tuple):
            return self._either(schema, depth)
        if not isinstance(schema, dict):
            return [] if schema is False else [()]
        if id(schema) not in self._resolved:
            if depth > MAX_DEPTH or self.exhausted:
                return _UNKNOWN
            self._resolved[id(schema)] = schema, _UNKNOWN  # what a loop of references finds
            options: _Options = [()]
            for factor in self._factors(schema, depth + 1):
                options = self._both(options, factor)
            if schema.get("nullable") is True:  # OpenAPI's way to add null.
                options = [*options, _NULL]
            self._resolved[id(schema)] = schema, options
        return self._resolved[id(schema)][1]

    def _factors(self, schema: dict[str, Any], depth: int) -> Iterator[_Options]:
        if "$ref" in schema:
            target = self._references.target(schema)
            yield _UNKNOWN if target is None else self._options(target, depth)
            if self._ref_hides_siblings:
                return
        yield [] if schema.get("not") is True or schema.get("not") == {} else [(schema,)]
        if isinstance(schema.get("allOf"), list):
            yield from (self._options(part, depth) for part in schema["allOf"])
        for keyword in ("anyOf", "oneOf"):
            if isinstance(schema.get(keyword), list) and schema[keyword]:
                yield self._either(schema[keyword], depth)
        if "if" in schema and "else" in schema:
            met = {"allOf": [schema["if"], schema.get("then", True)]}
            yield self._either([met, schema["else"]], depth)

    def _either(self, branches: Sequence[Any], depth: int) -> _Options:
        options: _Options = []
        for branch in branches:
            options += self._options(branch, depth)
            if len(options) > _MAX_SHAPES:
                return _UNKNOWN
        return options

    def _both(self, left: _Options, right: _Options) -> _Options:
        if self.exhausted:
            return _UNKNOWN
        if len(left) * len(right) > _MAX_SHAPES:
            right = _UNKNOWN
        joined = [tuple({id(part): part for part in a + b}.values()) for a in left for b in right]
        self.steps += sum(map(len, joined))
        return joined if all(len(parts) <= _MAX_PARTS for parts in joined) else _UNKNOWN


def lists_every_name(shape: Shape) -> bool:
    """Whether a tool's arguments are a plain list of names, which a model should not add to.

    A schema that is built from others is often meant to be extended, so it keeps its own word.
    """
    return bool(shape.each("properties", dict)) and not any(
        part.get("additionalProperties", False) is not False
        or part.get("unevaluatedProperties", False) is not False
        or any(keyword in part for keyword in _ADDS_NAMES)
        for part in shape.parts
    )
