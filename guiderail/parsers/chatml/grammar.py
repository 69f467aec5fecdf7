"""The grammar of a ChatML turn. A marker is a token where the vocabulary has one, else text."""

from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.ebnf import Rules, literal, token
from guiderail.parsers.family import GrammarLevel
from guiderail.parsers.schema.arguments import tool_arguments
from guiderail.parsers.schema.json_rules import JsonText, json_text
from guiderail.parsers.turn_grammar import Turn, whole_turn

_CALL, _CALL_END, _THINK_END = "<tool_call>", "</tool_call>", "</think>"


def turn_constraint(
    vocabulary: Vocabulary, conversation: Conversation, *, thinking: bool, level: GrammarLevel
) -> Constraint | None:
    controls = vocabulary.controls

    def marker(spelling: str) -> str:
        return token(controls[spelling]) if spelling in controls else literal(spelling)

    def text_until(rules: Rules, *markers: str) -> str:
        if all(spelling in controls for spelling in markers):
            return rules.tokens_except({*vocabulary.special_ids, *(controls[m] for m in markers)})
        return rules.text_except(markers)

    def spell(rules: Rules) -> Turn:
        ends = [_THINK_END, _CALL] if conversation.offered_tools else [_THINK_END]
        reasoning = text_until(rules, *ends) if thinking else ""
        close = marker(_THINK_END) if thinking else ""
        text = f"{close} {text_until(rules, _CALL)}"
        if not conversation.callable_tools:
            return Turn(reasoning, None, text, close, "", ())
        call = f"{marker(_CALL)} {_call_body(rules, conversation, level)} {marker(_CALL_END)}"
        more = rules.repeated(f'"\\n" {call}') if conversation.parallel_tool_calls else ""
        calls = rules.add(f"{call} {more}")
        free = [f"{text} {rules.optional(calls)}"]
        only_calls = [calls]
        if thinking:
            free.append(calls)
            only_calls += [f"{close} {literal(gap)} {calls}" for gap in ("", "\n", "\n\n")]
        return Turn(reasoning, rules.choice(only_calls), rules.choice(free), close, "", (_CALL,))

    return whole_turn(conversation, level, spell)


def _call_body(rules: Rules, conversation: Conversation, level: GrammarLevel) -> str:
    tools = tool_arguments(
        conversation.callable_tools, level, JsonText(rules), lambda json: json.objects
    )
    named = rules.choice(
        literal(f'{json_text(name)}, "arguments": ') + f" {arguments}" for name, arguments in tools
    )
    start, end = literal('\n{"name": '), literal("}\n")
    return f"{start} {named} {end}"
