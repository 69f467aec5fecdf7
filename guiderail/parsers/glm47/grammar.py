"""The grammar of a GLM turn, on tokens."""

from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.ebnf import Rules, literal, token
from guiderail.parsers.family import GrammarLevel
from guiderail.parsers.glm47.free_values import FreeValues
from guiderail.parsers.schema.arguments import tool_arguments
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.json_rules import VALUE_TYPES, JsonRules, JsonText
from guiderail.parsers.schema.members import ObjectFormat
from guiderail.parsers.schema.object_syntax import ObjectSyntax, OtherKeys
from guiderail.parsers.schema.raw_strings import RawStrings
from guiderail.parsers.schema.shape import Schemas
from guiderail.parsers.turn_grammar import Turn, whole_turn

# A key that no schema lists must not run on into a marker's spelling.
_KEY_CHARACTER = ~Characters.of("<\n")


def turn_constraint(
    vocabulary: Vocabulary, conversation: Conversation, *, thinking: bool, level: GrammarLevel
) -> Constraint | None:
    call_id, think_end_id = vocabulary.controls["<tool_call>"], vocabulary.controls["</think>"]
    # With no tool on offer the marker is text to the parser, and the model may quote it.
    not_text = {*vocabulary.special_ids, *([call_id] if conversation.offered_tools else [])}

    def spell(rules: Rules) -> Turn:
        reasoning = rules.tokens_except({*not_text, think_end_id}) if thinking else ""
        close = token(think_end_id) if thinking else ""
        text = f"{close} {rules.tokens_except(not_text)}"
        if not conversation.callable_tools:
            return Turn(reasoning, None, text, close, "", ())
        arguments = _Arguments(rules, vocabulary, conversation.parallel_tool_calls)
        tools = tool_arguments(conversation.callable_tools, level, JsonText(rules), arguments.of)
        named = rules.choice(f"{literal(name)} {rest}" for name, rest in tools)
        call = f"{token(call_id)} {named}"
        calls = rules.add(
            f"{call} {rules.repeated(call) if conversation.parallel_tool_calls else ''}"
        )
        free, only_calls = [f"{text} {rules.optional(calls)}"], [f"{close} {calls}"]
        if thinking:  # A call ends the reasoning by itself.
            free.append(calls)
            only_calls.append(calls)
        return Turn(
            reasoning, rules.choice(only_calls), rules.choice(free), close, "", ("<tool_call>",)
        )

    return whole_turn(conversation, level, spell)


class _Arguments:
    """A call after its name. A string is raw text and the rest is JSON, with no tag to say so."""

    def __init__(self, rules: Rules, vocabulary: Vocabulary, parallel: bool) -> None:
        controls = vocabulary.controls
        self._free = free = FreeValues(rules, vocabulary, parallel=parallel)
        self._value_end = token(controls["</arg_value>"])
        not_data = {*vocabulary.special_ids, controls["</arg_value>"]}
        self._strings = RawStrings(
            rules, not_data, self._value_end, "</arg_value>", free.run, free.tail
        )
        key, call_end = (
            rules.shared(token(controls["<arg_key>"])),
            rules.shared(token(controls["</tool_call>"])),
        )
        key_end = rules.add(f"{token(controls['</arg_key>'])} {token(controls['<arg_value>'])}")
        self._syntax = ObjectSyntax(
            first=key,
            later=key,
            close=call_end,
            empty=call_end,
            spell=str,
            plain=_KEY_CHARACTER,
            key_end=key_end,
            key_rest=rules.add(f"{rules.regex(f'{_KEY_CHARACTER.as_text()}*')} {key_end}"),
            left_open=free.left_open,
            shares_keys=True,
        )
        self._other_keys = OtherKeys(rules, self._syntax)

    def of(self, json: JsonRules) -> ObjectFormat:
        def after_key(schemas: Schemas) -> str | None:
            shapes = json.shapes(schemas)
            strings = self._strings.options(shapes, json)
            if self._strings.anything in strings:
                return self._free.any_text(self._strings.anything)
            kinds = (kind for kind in VALUE_TYPES if kind != "string")
            values = (value for kind in kinds for value in json.of_type(kind, shapes))
            others = [f"{value} {self._value_end}" for value in values]
            return self._free.value(strings, others) if strings or others else None

        return ObjectFormat(
            self._syntax,
            self._other_keys,
            after_key,
            lambda string: f"{string(Characters.as_text)} {self._value_end}",
        )
