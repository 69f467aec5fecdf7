"""Splits shapes further by `not`, `if`, the dependencies of keys, and the "only" of `oneOf`.

Each of these is a choice between schemas, so it multiplies the shapes. Those that no value has
are dropped, and a choice that would still leave too many is left to validation.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from guiderail.parsers.schema.negation import ways_to_fail
from guiderail.parsers.schema.numbers import in_bounds, number_pattern
from guiderail.parsers.schema.resolution import MAX_STEPS, Resolver
from guiderail.parsers.schema.shape import Condition, Schemas, Shape, schemas_key

_MAX_NEW_SHAPES = 24
_MAX_EXCLUSIVE_BRANCHES = 32
_LOOK_DEPTH = 2
_MAX_SPLITTING_STEPS = 30_000
_DRAFTS_WITHOUT_IF = ("draft-03", "draft-04", "draft-06")

_Choice = tuple[Any, list[Any]]
"""A schema that a value must not fit, if that is the reason, and the alternatives."""


class ExactResolver(Resolver):
    def __init__(self, root: Any, max_steps: int = MAX_STEPS) -> None:
        super().__init__(root, max_steps)
        # Each is kept beside its result, so that its id stays its own.
        self._choices: dict[int, tuple[Any, list[_Choice]]] = {}
        self._split: dict[Hashable, tuple[Schemas, list[Shape]]] = {}
        self._splitting_steps = self._stop_at = 0

    @property
    def work(self) -> int:
        return super().work + self._splitting_steps

    def shapes(self, schemas: Schemas, depth: int = 0) -> list[Shape]:
        """`depth` counts the objects round these schemas, when looking for a contradiction."""
        key = schemas_key(schemas), depth
        if key not in self._split:
            plain = super().shapes(schemas)
            if not depth:
                self._stop_at = self.steps + _MAX_SPLITTING_STEPS - self._splitting_steps
            start, shapes = self.steps, list[Shape]()
            for position, shape in enumerate(plain):
                room = _MAX_NEW_SHAPES + position + 1 - len(shapes)
                shapes += map(self._with_fitting_values, self._split_shape(shape, room, depth))
            if not depth:  # Running out of these steps must not open the rest of the schema.
                self._splitting_steps += self.steps - start
                self.steps = start
            self._split[key] = schemas, [shape for shape in shapes if shape.types]
        return self._split[key][1]

    def _branches(self, schema: dict[str, Any], keyword: str) -> list[Any]:
        branches = [] if keyword == "if" else super()._branches(schema, keyword)
        if keyword != "oneOf" or len(branches) > _MAX_EXCLUSIVE_BRANCHES:
            return branches
        return [
            Condition(allOf=[branch], noneOf=branches[:position] + branches[position + 1 :])
            for position, branch in enumerate(branches)
        ]

    def _split_shape(self, shape: Shape, room: int, depth: int) -> list[Shape]:
        done: list[Shape] = []
        pending = [(shape, self._choices_in(shape, 0))]
        while pending:
            shape, choices = pending.pop()
            if not choices or self.steps > self._stop_at:
                done.append(shape)
                continue
            narrower = self._choose(shape, *choices[0], depth)
            if len(done) + len(pending) + len(narrower) > room:
                narrower = [shape]
            for one in reversed(narrower):
                pending.append((one, choices[1:] + self._choices_in(one, len(shape.parts))))
        return done

    def _choose(self, shape: Shape, refused: Any, options: list[Any], depth: int) -> list[Shape]:
        if refused is not None and not self._with(shape, refused, depth):
            return [shape]
        narrower = [one for option in options for one in self._with(shape, option, depth)]
        for one in narrower:
            added = one.parts[len(shape.parts) :]
            adds_nothing = one.types == shape.types and all(p.keys() == {"kinds"} for p in added)
            if adds_nothing or one.parts[0] is not shape.parts[0]:  # The latter had too many parts.
                return [shape]
        return narrower

    def _with(self, shape: Shape, schema: Any, depth: int) -> list[Shape]:
        """The ways to have the shape and fit the schema too."""
        shapes = map(Shape, self._both([shape.parts], self._options(schema, 0)))
        return [one for one in shapes if self._is_possible(one, depth)]

    def _is_possible(self, shape: Shape, depth: int) -> bool:
        """False only where it surely is not."""
        self.steps += 1 + shape.weight()
        shape = self._with_fitting_values(shape)
        if shape.types and shape.types <= {"integer", "number"}:
            return number_pattern(shape) is not None
        if shape.types == {"string"} and len(patterns := shape.each("pattern", str)) > 1:
            fitting = self.patterns.fitting(patterns, (0, None))
            return fitting is None or bool(fitting.edges)
        if shape.types != {"object"} or depth >= _LOOK_DEPTH:
            return bool(shape.types)
        self.steps += len(shape.required)
        return all(self.shapes(self.schemas_of(shape, name), depth + 1) for name in shape.required)

    def _with_fitting_values(self, shape: Shape) -> Shape:
        if shape.values is None:
            return shape
        least, most = shape.count_range("minLength", "maxLength")
        patterns, is_in_bounds = shape.each("pattern", str), in_bounds(shape)

        def fits(value: Any) -> bool:
            if not isinstance(value, str):
                return type(value) not in (int, float) or is_in_bounds(value)
            return least <= len(value) <= (len(value) if most is None else most) and all(
                self.patterns.may_match(pattern, value) for pattern in patterns
            )

        self.steps += len(shape.values) * len(shape.parts) // 8
        kept = list(filter(fits, shape.values))
        narrowing = [Condition(enum=kept)] if len(kept) < len(shape.values) else []
        return Shape((*shape.parts, *narrowing)) if narrowing else shape

    def _choices_in(self, shape: Shape, start: int) -> list[_Choice]:
        choices = []
        for part in shape.parts[start:]:
            if id(part) not in self._choices:
                self._choices[id(part)] = part, list(self._choices_of(part))
            choices += self._choices[id(part)][1]
        return choices

    def _choices_of(self, part: dict[str, Any]) -> Iterator[_Choice]:
        others = part.get("noneOf", []) if isinstance(part, Condition) else []
        for refused in [*others, *([part["not"]] if "not" in part else [])]:
            yield refused, self._ways_to_fail(refused)
        has_if = "if" in part and not any(draft in self._dialect for draft in _DRAFTS_WITHOUT_IF)
        if has_if and part.keys() & {"then", "else"}:
            met = Condition(allOf=[part["if"], part.get("then", True)])
            unmet = Condition({"not": part["if"], "allOf": [part.get("else", True)]})
            yield None, [met, unmet]
        newer = ("dependentRequired", "dependentSchemas")
        for keyword in ("dependencies",) if self._is_old_draft else newer:
            dependents = part.get(keyword)
            for name, needs in dependents.items() if isinstance(dependents, dict) else ():
                needs = {"required": needs} if isinstance(needs, list) else needs
                present = Condition(type="object", required=[name], allOf=[needs])
                yield None, [Condition(properties={name: False}), present]

    def _ways_to_fail(self, schema: Any) -> list[Any]:
        if not isinstance(schema, dict):
            return [] if schema is True else [True]
        if "$ref" not in schema:
            return ways_to_fail(schema)
        target = self._references.target(schema)
        by_target = True if target is None else Condition({"not": target})
        return [by_target, *([] if self._is_old_draft else ways_to_fail(schema))]
