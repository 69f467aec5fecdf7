"""Rules for a JSON answer, where xgrammar's own converter would get the client's schema wrong.

They keep that converter's habits: keys in the schema's order, a `properties` list that closes the
keys, and bounded runs of whitespace.
"""

import re
from typing import Any

from guiderail.parsers.ebnf import EMPTY, Rules
from guiderail.parsers.schema.characters import ANY_CHARACTER, Characters
from guiderail.parsers.schema.counted_strings import ENDLESS, counted_string
from guiderail.parsers.schema.formats import FORMATS
from guiderail.parsers.schema.json_rules import JsonRules, JsonText, Limits
from guiderail.parsers.schema.members import in_order
from guiderail.parsers.schema.numbers import number_pattern
from guiderail.parsers.schema.patterns import repeated_class, string_expression
from guiderail.parsers.schema.resolution import Resolver
from guiderail.parsers.schema.shape import JSON_TYPES, Schemas, Shape

_PATTERN_COST = 256

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_OBJECT = frozenset({"properties", "required", "additionalProperties", "patternProperties"})
_ARRAY = frozenset({"items", "prefixItems", "minItems", "maxItems"})
# xgrammar reads the first of these that it finds, and nothing beside it.
_EXCLUSIVE = frozenset({"$ref", "anyOf", "oneOf"})
_BINDING = _EXCLUSIVE | _OBJECT | _ARRAY | {"type", "enum", "const", *_BOUNDS}
_MISREAD = frozenset({"minLength", "maxLength", "pattern", "allOf", "nullable"})
_PLAIN_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?")


def xgrammar_misreads(subschema: dict[str, Any]) -> bool:
    keywords, shape = subschema.keys(), Shape((subschema,))
    listed = {name for properties in shape.each("properties", dict) for name in properties}
    return bool(
        keywords & _MISREAD
        or (keywords & _EXCLUSIVE and len(keywords & _BINDING) > 1)
        or shape.required.keys() - listed
        or shape.each("items", list)
        or not _PLAIN_REFERENCE.fullmatch(subschema.get("$ref", "#"))
        or any(abs(bound) >= 2**62 for keyword in _BOUNDS for bound in shape.numbers(keyword))
    )


def answer_grammar(schema: Any, whitespace: int) -> str:
    """EBNF for a valid schema, with at most `whitespace` characters in a run.

    Raises ValueError, with the reason, if there is none.
    """
    rules = Rules()
    json = _AnswerRules(rules, Resolver(schema), whitespace)
    root = json.value((schema,))
    if json.exhausted:
        raise ValueError("it is too large")
    if root is None:
        raise ValueError("no value fits it")
    return rules.render(root)


class _AnswerRules(JsonRules):
    # Nothing is opened for its size: a schema past `size` is refused.
    limits = Limits(enum_values=10**6, enum_characters=10**7, size=2_000_000)

    def __init__(self, rules: Rules, resolver: Resolver, whitespace: int) -> None:
        space = rf"[ \n\r\t]{{0,{whitespace}}}" if whitespace > 0 else ""
        # Anything may follow an answer that is itself a string.
        bare = any("string" in _typed(shape).types for shape in resolver.shapes((resolver.root,)))
        text = JsonText(rules, space=space, after_string=None if bare else r"[,:}\] \n\r\t]")
        super().__init__(text, resolver, strict=True)
        self._space = space

    def shapes(self, schemas: Schemas) -> list[Shape]:
        return [_typed(shape) for shape in super().shapes(schemas)]

    def _before_value(self, mark: str) -> str:
        return self._rules.regex(mark + self._space, before=r'[ \n\r\t"\[{0-9tfn\-]')

    def _after_key(self, schemas: Schemas) -> str | None:
        value = self.value(schemas)
        return value and f"{self._before_value(self._space + ':')} {value}"

    def _any_value(self) -> str:
        rules, objects = self._rules, self.text.objects
        number = rules.regex(number_pattern(Shape(())) or "")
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

    def _string(self, shape: Shape) -> str | None:
        formats = [FORMATS[name] for name in shape.each("format", str) if name in FORMATS]
        if formats:
            shape = Shape((*shape.parts, {"pattern": f"^({formats[0]})$"}))
        before = self.text.after_string
        counted = repeated_class(shape)
        if counted is None:
            if whole := string_expression(shape, Characters.as_json, _PATTERN_COST, lengths=False):
                return self._rules.regex(f'"{whole.text}"', before=before)
            counted = ANY_CHARACTER, *shape.count_range("minLength", "maxLength")
        return counted_string(self._rules, *counted, before)

    def _object(self, shape: Shape) -> str | None:
        members = self._listed_members(shape, self.objects)
        if members is None:
            return None
        closed = shape.each("properties", dict) and not any(
            part.get("additionalProperties", False) is not False
            or part.get("unevaluatedProperties", False) is not False
            or "patternProperties" in part
            for part in shape.parts
        )
        other = None if closed else self._other_member(shape, self.objects)
        return in_order(self._rules, self.text.objects, members, other)


def _repeated(rule: str, least: int, most: int | None) -> str:
    least = min(least, ENDLESS)
    if most is None or most > ENDLESS:
        return f"{_repeated(rule, least, least)} {rule}*"
    return f"{rule}{{{least},{most}}}" if most else EMPTY


def _typed(shape: Shape) -> Shape:
    """A schema that describes an object or an array and names no type is meant to be one."""
    if len(shape.declared_types) == len(JSON_TYPES) and shape.values is None:
        for kind, keywords in (("object", _OBJECT), ("array", _ARRAY)):
            if any(part.keys() & keywords for part in shape.parts):
                return Shape((*shape.parts, {"type": kind}))
    return shape
