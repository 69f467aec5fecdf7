"""Resolves `$ref`, `allOf`, `anyOf`, `oneOf` and `if` into a list of shapes.

Whatever is broken, too deep or too large is left out, so the shapes always admit at least what
the schema does. The work is bounded whatever the schema.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from guiderail.parsers.schema.pattern_budget import Patterns
from guiderail.parsers.schema.references import References
from guiderail.parsers.schema.shape import Schemas, Shape, exactly
from guiderail.parsers.schema.validity import tool_schema

MAX_DEPTH = 32
_MAX_SHAPES = 256
_MAX_PARTS = 64
MAX_STEPS = 50_000

Parts = tuple[dict[str, Any], ...]
_Options = list[Parts]
# Stands for a part that was left out: it admits anything, and may have listed more names.
_UNKNOWN: _Options = [({"unevaluatedProperties": True},)]
_CONDITIONAL = frozenset({"if", "dependencies", "dependentSchemas", "dependentRequired"})
_UNIONS = frozenset({"anyOf", "oneOf"})
_EVALUATES_NAMES = _CONDITIONAL | {"anyOf", "additionalProperties", "patternProperties"}
_NULL = ({"type": "null"},)
_NO_ARGUMENTS: dict[str, Any] = {"properties": {}}


class Resolver:
    def __init__(self, root: Any, max_steps: int = MAX_STEPS) -> None:
        self.root = root
        self.patterns = Patterns()
        self._max_steps = max_steps
        self._references = References(root)
        dialect = root.get("$schema") if isinstance(root, dict) else None
        self._dialect = dialect if isinstance(dialect, str) else ""
        self._is_old_draft = "draft-0" in self._dialect
        # Each schema is kept beside its result, so that its id stays its own.
        self._resolved: dict[int, tuple[Any, _Options]] = {}
        self.steps = 0

    @classmethod
    def of_tool(cls, declaration: str) -> Self:
        try:
            schema = tool_schema(declaration)
        except ValueError:
            return cls(True)
        return cls(_NO_ARGUMENTS if schema is None else schema)

    @property
    def exhausted(self) -> bool:
        return self.steps > self._max_steps

    @property
    def work(self) -> int:
        """All that was spent on this schema, in steps."""
        return self.steps + self.patterns.work // 10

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
        shapes = []
        for shape in self.shapes((self.root,)):
            if shape.values is not None and len(shape.values) <= _MAX_SHAPES:
                objects = (value for value in shape.values if isinstance(value, dict))
                shapes += [Shape((exactly(value), *shape.parts)) for value in objects]
            elif "object" in shape.types:
                shapes.append(shape)
        return shapes

    def schemas_of(self, shape: Shape, name: str) -> Schemas:
        """What a property must fit, by the patterns that its name matches."""
        self.steps += sum(map(len, shape.each("patternProperties", dict)))
        return shape.property(name, lambda pattern: self.patterns.matches(pattern, name))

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
            if self._is_old_draft:
                return
        if "$dynamicRef" in schema or "$recursiveRef" in schema:
            yield _UNKNOWN
        itself: _Options = [] if schema.get("not") in (True, {}) else [(schema,)]
        if "properties" not in schema:
            yield itself
        for keyword, value in schema.items():  # In the client's order, which an answer's keys keep.
            if keyword == "properties":
                yield itself
            elif keyword == "allOf" and isinstance(value, list):
                yield from (self._options(part, depth) for part in value)
            elif branches := self._branches(schema, keyword):
                yield self._either(branches, depth)

    def _branches(self, schema: dict[str, Any], keyword: str) -> list[Any]:
        """The alternatives that a keyword gives, if any."""
        if keyword == "if" and "else" in schema:
            return [{"allOf": [schema["if"], schema.get("then", True)]}, schema["else"]]
        is_union = keyword in _UNIONS and isinstance(schema[keyword], list)
        return list(schema[keyword]) if is_union else []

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


def forbids_unlisted_names(shape: Shape) -> bool:
    """By `unevaluatedProperties`, where no other part of the schema could evaluate one."""
    return any(part.get("unevaluatedProperties") is False for part in shape.parts) and not any(
        part.keys() & _EVALUATES_NAMES or _invites_names(part) for part in shape.as_written().parts
    )


def lists_every_name(shape: Shape) -> bool:
    """Whether a tool's arguments are a plain list of names, which a model should not add to.

    A schema that is built from others is often meant to be extended, so it keeps its own word.
    """
    written = shape.as_written()
    return bool(written.each("properties", dict)) and not any(
        _invites_names(part) or part.keys() & {"allOf", *_UNIONS} for part in written.parts
    )


def lists_every_key(shape: Shape) -> bool:
    """The same for an object in an answer, where an empty list leaves the keys free."""
    written = shape.as_written()
    lists = list(filter(None, written.each("properties", dict)))
    return bool(lists) and not any(
        # Beside shared keys, those of another branch are valid too.
        _invites_names(part) or (part.keys() & _UNIONS and (len(lists) > 1 or "properties" in part))
        for part in written.parts
    )


def _invites_names(part: dict[str, Any]) -> bool:
    return bool(
        part.get("additionalProperties", False) is not False
        or part.get("unevaluatedProperties", False) is not False
        or part.keys() & {"patternProperties", *_CONDITIONAL}
    )
