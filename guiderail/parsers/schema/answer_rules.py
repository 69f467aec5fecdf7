"""Rules for a JSON answer: a strict tool's, with whitespace and the schema's order of keys."""

from dataclasses import replace
from typing import Any

from guiderail.parsers.ebnf import EMPTY, Rules
from guiderail.parsers.schema.conditions import ExactResolver
from guiderail.parsers.schema.counted_strings import ENDLESS
from guiderail.parsers.schema.json_rules import JsonRules, JsonText, Limits
from guiderail.parsers.schema.numbers import ANY_NUMBER
from guiderail.parsers.schema.resolution import Resolver, lists_every_key
from guiderail.parsers.schema.shape import JSON_TYPES, Condition, Schemas, Shape

WHITESPACE = 12
"""The longest run, unless a client sets another."""

_MAX_STEPS = 200_000
_MAX_SIZE_WITH_CONDITIONS = 200_000

_OBJECT = frozenset({"properties", "required", "additionalProperties", "patternProperties"})
_ARRAY = frozenset({"items", "prefixItems", "minItems", "maxItems"})


def answer_grammar(schema: Any, whitespace: int, *, ordered: bool = True) -> str:
    """As `answer_rules`, as a whole grammar."""
    rules = Rules()
    return rules.render(answer_rules(rules, schema, whitespace, ordered=ordered))


def answer_rules(rules: Rules, schema: Any, whitespace: int, *, ordered: bool = True) -> str:
    """An expression for a valid schema, with at most `whitespace` characters in a run.

    Raises ValueError, with the reason, if there is none.
    """
    for kind in (_AnswerRules, _LargeAnswerRules):
        json = kind(rules, kind.resolver(schema, _MAX_STEPS), whitespace, ordered)
        root = json.value((schema,))
        if not json.exhausted:
            if root is None:
                raise ValueError("no value fits it")
            return root
    raise ValueError("it is too large")


class _AnswerRules(JsonRules):
    resolver: type[Resolver] = ExactResolver
    limits = Limits(
        enum_values=10**6,
        enum_characters=10**7,
        size=_MAX_SIZE_WITH_CONDITIONS,
        properties=10**6,
        key_characters=10**7,
        string_length=ENDLESS,
    )

    def __init__(self, rules: Rules, resolver: Resolver, whitespace: int, ordered: bool) -> None:
        space = rf"[ \n\r\t]{{0,{whitespace}}}" if whitespace > 0 else ""
        # Anything may follow an answer that is itself a string.
        bare = any("string" in _typed(shape).types for shape in resolver.shapes((resolver.root,)))
        text = JsonText(rules, space=space, after_string=None if bare else r"[,:}\] \n\r\t]")
        super().__init__(text, resolver, strict=True)
        self._space = space
        self._ordered = ordered

    def shapes(self, schemas: Schemas) -> list[Shape]:
        return [_typed(shape) for shape in super().shapes(schemas)]

    def _before_value(self, mark: str) -> str:
        """Whitespace that ends a rule is dear to compile, so all marks share one such rule."""
        if not self._space:
            return self._rules.regex(mark)
        space = self._rules.regex(self._space, before=r'[ \n\r\t"\[{0-9tfn\-]')
        return f"{self._rules.regex(mark)} {space}"

    def _after_key(self, schemas: Schemas) -> str | None:
        value = self.value(schemas)
        return value and f"{self._before_value(self._space + ':')} {value}"

    def _any_value(self) -> str:
        rules, objects = self._rules, self.text.objects
        number = rules.regex(ANY_NUMBER)
        scalar = f'"\\"" {self.text.string_rest} | {number} | "true" | "false" | "null"'
        colon = self._before_value(self._space + ":")
        start, comma, close, empty = self._array_marks()

        def body(value: str) -> str:
            member = f"{objects.key_rest} {colon} {value}"
            return (
                f"{scalar} | {empty} | {start} {value} ({comma} {value})* {close} | {objects.empty}"
                f" | {objects.first} {member} ({objects.later} {member})* {objects.close}"
            )

        return rules.recursive(body)

    def _array_marks(self) -> tuple[str, str, str, str]:
        start, comma = self._before_value(r"\["), self._before_value(self._space + ",")
        close = self._rules.regex(self._space + r"\]")
        return start, comma, close, f'"[" {close}'

    def _items(self, items: list[str | None], least: int, most: int | None) -> str:
        start, comma, close, empty = self._array_marks()
        # The last of `items` stands for every position from its own on.
        listed = max(len(items) - 1, 1) if most is None else min(max(len(items) - 1, 1), most)
        rest = close
        if most is None or most > listed:
            more = self._rules.add(f"{comma} {items[-1]}")
            rest = f"{_repeated(more, max(least - listed, 0), most and most - listed)} {close}"
        for written in range(listed - 1, 0, -1):
            longer = f"{comma} {items[written]} {rest}"
            rest = self._rules.add(f"{close} | {longer}" if written >= least else longer)
        filled = f"{start} {items[0]} {rest}"
        return self._rules.add(filled if least else f"{empty} | {filled}")

    def _object(self, shape: Shape) -> str | None:
        closed = self.members(shape, self.objects, closed=lists_every_key(shape))
        least, _ = shape.count_range("minProperties", "maxProperties")
        return closed or (self.members(shape, self.objects) if least else None)


class _LargeAnswerRules(_AnswerRules):
    """Leaves the conditions to validation. Nothing else is opened: past `size`, it is refused."""

    resolver = Resolver
    limits = replace(_AnswerRules.limits, size=2_000_000)


def _repeated(rule: str, least: int, most: int | None) -> str:
    least = min(least, ENDLESS)
    if most is None or most > ENDLESS:
        return f"{_repeated(rule, least, least)} {rule}*"
    return f"{rule}{{{least},{most}}}" if most else EMPTY


def _typed(shape: Shape) -> Shape:
    """A schema that describes an object or an array and names no type is meant to be one."""
    if len(shape.declared_types) == len(JSON_TYPES) and shape.values is None:
        for kind, keywords in (("object", _OBJECT), ("array", _ARRAY)):
            if any(part.keys() & keywords for part in shape.as_written().parts):
                return Shape((*shape.parts, Condition(type=kind)))
    return shape
