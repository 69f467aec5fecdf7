"""The grammar of a Kimi K3 turn, on tokens."""

from collections.abc import Callable

from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.ebnf import Rules, literal, token
from guiderail.parsers.family import GrammarLevel
from guiderail.parsers.kimi_k3.xtml import CLOSE, OPEN, SEP, escape_attribute
from guiderail.parsers.schema.arguments import tool_arguments
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.json_rules import VALUE_TYPES, JsonRules, JsonText
from guiderail.parsers.schema.members import ObjectFormat
from guiderail.parsers.schema.object_syntax import ObjectSyntax, OtherKeys
from guiderail.parsers.schema.patterns import Spelling
from guiderail.parsers.schema.raw_strings import RawStrings
from guiderail.parsers.schema.shape import Schemas
from guiderail.parsers.turn_grammar import Turn, whole_turn

_MARKERS = (OPEN, CLOSE, SEP)
_KEY_CHARACTER = ~Characters.of('"\n')


def turn_constraint(
    vocabulary: Vocabulary, conversation: Conversation, *, thinking: bool, level: GrammarLevel
) -> Constraint | None:
    def spell(rules: Rules) -> Turn:
        return _Elements(rules, vocabulary).turn(conversation, thinking, level)

    return whole_turn(conversation, level, spell)


class _Elements:
    def __init__(self, rules: Rules, vocabulary: Vocabulary) -> None:
        self._rules = rules
        self._open, self._close, self._sep = (token(vocabulary.controls[m]) for m in _MARKERS)
        controls = vocabulary.table.control_ids
        self._text = rules.tokens_except(controls)
        self._strings = RawStrings(rules, controls, self._end("argument"), f"{CLOSE}argument{SEP}")
        key = rules.shared(self._open + " " + literal('argument key="'))
        call_end = rules.shared(self._end("call"))
        self._syntax = ObjectSyntax(
            first=key,
            later=key,
            close=call_end,
            empty=call_end,
            spell=escape_attribute,
            plain=_KEY_CHARACTER,
            key_end=literal('"'),
            key_rest=rules.regex(f'{_KEY_CHARACTER.as_text()}*"', before="[ ]"),
        )
        self._other_keys = OtherKeys(rules, self._syntax)

    def _start(self, tag: str) -> str:
        return f"{self._open} {literal(tag)} {self._sep}"

    def _end(self, tag: str) -> str:
        return f"{self._close} {literal(tag)} {self._sep}"

    def turn(self, conversation: Conversation, thinking: bool, level: GrammarLevel) -> Turn:
        """The model often leaves out a closing tag, which does no harm and so is allowed."""
        rules = self._rules
        to_response = leave_think = ""
        if thinking:
            leave_think = rules.optional(
                rules.choice([self._end("think"), f'{self._close} "think"'])
            )
            to_response = f"{leave_think} {self._start('response')}"
        leave_response = rules.optional(self._end("response"))
        end = f"{leave_response} {self._end('message')}"
        endings, calls = [end], None
        if conversation.callable_tools:
            tools = f"{leave_response} {self._tools(conversation, level)} {self._end('message')}"
            endings.append(tools)
            calls = (
                f"{leave_think} {rules.optional(self._start('response'))} {tools}"
                if thinking
                else tools
            )
        free = [f"{to_response} {self._text} {rules.choice(endings)}"]
        if thinking:
            free.append(f"{leave_think} {rules.choice(endings)}")
        reasoning = self._text if thinking else ""
        return Turn(reasoning, calls, rules.choice(free), to_response, end, _MARKERS)

    def _tools(self, conversation: Conversation, level: GrammarLevel) -> str:
        rules = self._rules
        tools = tool_arguments(conversation.callable_tools, level, JsonText(rules), self._arguments)
        # The model may count on from an earlier turn's calls.
        number = rules.regex('[1-9][0-9]{0,3}"')
        index = rules.add(literal('" index="') + f" {number} {self._sep}")
        named = rules.choice(
            f"{literal(escape_attribute(name))} {index} {rest}" for name, rest in tools
        )
        call = rules.add(f"{self._open} " + literal('call tool="') + f" {named}")
        more = rules.repeated(call) if conversation.parallel_tool_calls else ""
        return rules.add(f"{self._start('tools')} {call} {more} {self._end('tools')}")

    def _arguments(self, json: JsonRules) -> ObjectFormat:
        def after_key(schemas: Schemas) -> str | None:
            shapes = json.shapes(schemas)
            options = []
            for kind in VALUE_TYPES:
                if kind == "string":
                    values = self._strings.options(shapes, json)
                else:
                    end = self._rules.shared(self._end("argument"))
                    values = [f"{value} {end}" for value in json.of_type(kind, shapes)]
                if values:
                    options.append(f"{self._type(kind)} {self._rules.choice(values)}")
            return self._rules.choice(options) if options else None

        return ObjectFormat(self._syntax, self._other_keys, after_key, self._string_after_key)

    def _string_after_key(self, string: Callable[[Spelling], str]) -> str:
        return f"{self._type('string')} {string(Characters.as_text)} {self._end('argument')}"

    def _type(self, kind: str) -> str:
        return self._rules.shared(literal(f' type="{kind}"') + f" {self._sep}")
