"""Rules for the arguments of a turn's tools, in whatever format a family writes them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from string import ascii_letters

from guiderail.errors import RequestError
from guiderail.parsers.conversation import Tool
from guiderail.parsers.ebnf import Rules, literal, writable
from guiderail.parsers.family import GrammarLevel
from guiderail.parsers.schema.answer_rules import WHITESPACE, answer_rules
from guiderail.parsers.schema.conditions import ExactResolver
from guiderail.parsers.schema.input_grammars import GrammarError, input_rules
from guiderail.parsers.schema.json_rules import JsonRules, JsonText
from guiderail.parsers.schema.members import ObjectFormat
from guiderail.parsers.schema.resolution import Resolver, lists_every_name
from guiderail.parsers.schema.shape import JSON_TYPES, Schemas, Shape
from guiderail.parsers.schema.validity import tool_schema_fault

# Past either of these, the remaining tools keep only their names and the form of a call.
_MAX_GRAMMAR_SIZE = 300_000
_MAX_STEPS = 200_000
# Enough for thousands of properties. Tools past that are served as if they were valid.
_CHECK_SECONDS = 3.0
_TYPE_ALONE = frozenset({"type", "title", "description", "default", "examples"})

ArgumentFormat = Callable[[JsonRules], ObjectFormat]


def check_strict_tools(tools: Sequence[Tool]) -> None:
    deadline = time.thread_time() + _CHECK_SECONDS
    for tool in tools:
        if time.thread_time() > deadline:
            return
        if tool.strict and (fault := tool_schema_fault(tool.declaration)):
            message = f"The parameters of strict tool {tool.name!r} are no valid schema: {fault}"
            raise RequestError(message, param=tool.param)


def common_rules() -> str:
    """A grammar of what any tools or answer may hold, for a compiler to learn beforehand."""
    rules = Rules()
    strings = {"type": "array", "items": {"type": "string"}}
    members = {"a": {"type": "integer"}, f"_{ascii_letters}": strings}
    schema = {"type": "object", "properties": members, "additionalProperties": True}
    in_a_call = JsonRules(JsonText(rules), Resolver(True), strict=False).value((schema,))
    return rules.render(f"{in_a_call} | {answer_rules(rules, schema, WHITESPACE)}")


def tool_arguments(
    tools: Sequence[Tool], level: GrammarLevel, text: JsonText, argument_format: ArgumentFormat
) -> Iterator[tuple[str, str]]:
    """Each tool's name, and an expression for its arguments."""
    unchecked = JsonRules(text, Resolver(True), strict=False)
    any_format = argument_format(unchecked)
    anything = unchecked.members(Shape(()), any_format)
    assert anything is not None
    argument_format, steps = _sharing_types(text, argument_format), 0
    for tool in tools:
        if not writable(tool.name):
            raise RequestError("A tool's name must be valid text, with no NUL", param=tool.param)
        arguments = _bound_input(tool, level, text.rules, any_format)
        affordable = text.rules.size < _MAX_GRAMMAR_SIZE and steps < _MAX_STEPS
        if level == "full" and affordable and not arguments:
            arguments, work = _by_schema(tool, text, argument_format)
            steps += work
        yield tool.name, arguments or anything


def _sharing_types(text: JsonText, argument_format: ArgumentFormat) -> ArgumentFormat:
    """Most arguments have only a type, so each type is worked out once for all tools."""

    @cache
    def of_type(name: str) -> str | None:
        json = JsonRules(text, Resolver(True), strict=False)
        return argument_format(json).after_key(({"type": name},))

    def sharing(json: JsonRules) -> ObjectFormat:
        written = argument_format(json)

        def after_key(schemas: Schemas) -> str | None:
            match schemas:
                case [{"type": name} as one] if name in JSON_TYPES and one.keys() <= _TYPE_ALONE:
                    return of_type(name)
            return written.after_key(schemas)

        return replace(written, after_key=after_key)

    return sharing


def _by_schema(
    tool: Tool, text: JsonText, argument_format: ArgumentFormat
) -> tuple[str | None, int]:
    """And the steps that it took. Conditions that take too much room are left out."""
    steps = 0
    for kind in (ExactResolver, Resolver) if tool.strict else (Resolver,):
        resolver = kind.of_tool(tool.declaration)
        json = JsonRules(text, resolver, strict=tool.strict)
        shapes, written = resolver.argument_shapes(), argument_format(json)
        arguments = _one_of(shapes, json, written) or _one_of(shapes, json, _lenient(written))
        steps += resolver.work
        if not json.exhausted:
            break
    return arguments, steps


def _bound_input(
    tool: Tool, level: GrammarLevel, rules: Rules, written: ObjectFormat
) -> str | None:
    """A custom tool's arguments. Only a regex may be loosened, as it is checked afterwards too."""
    if tool.input_grammar is None or written.string_after_key is None:
        return None
    syntax, definition = tool.input_grammar
    if syntax == "regex" and level != "full":
        return None
    try:
        if rules.size > _MAX_GRAMMAR_SIZE * 4:
            raise GrammarError("the tools before it have taken all the room in the turn's grammar")
        value = written.string_after_key(partial(input_rules, rules, syntax, definition))
    except GrammarError as error:
        if syntax == "regex":
            return None
        message = f"The grammar of the tool {tool.name!r} cannot be enforced: {error}"
        raise RequestError(message, param=f"{tool.param}.format") from None
    form = written.syntax
    return rules.add(f"{form.first} {literal('input')} {form.key_end} {value} {form.close}")


def _one_of(shapes: list[Shape], json: JsonRules, written: ObjectFormat) -> str | None:
    options = []
    for shape in shapes:
        if json.exhausted:
            return None
        options.append(json.members(shape, written, closed=lists_every_name(shape)))
    return json.text.rules.choice(filter(None, options)) if any(options) else None


def _lenient(written: ObjectFormat) -> ObjectFormat:
    """For a tool that no call fits: an argument whose schema contradicts itself is opened."""

    def after_key(schemas: Schemas) -> str | None:
        return written.after_key(schemas) or written.after_key(())

    return ObjectFormat(written.syntax, written.other_keys, after_key)
