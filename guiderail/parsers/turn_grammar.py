"""Makes one constraint of the parts of a turn, which each family spells in its own way."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from guiderail.grammar_cache.constraint import Constraint, ConstraintType
from guiderail.parsers.answer import (
    Format,
    answer_format,
    own_constraint,
    plain_constraint,
    schema_rules,
    tag_constraint,
)
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.ebnf import Rules
from guiderail.parsers.family import GrammarLevel
from guiderail.parsers.schema.arguments import check_strict_tools


@dataclass(frozen=True)
class Turn:
    """Grammar expressions. All but the first start where the reasoning stops; "" is nothing."""

    reasoning: str
    """Without the marker that ends it."""
    calls: str | None
    """To the end of a turn that has calls and no text. None if no tool may be called."""
    free: str
    """To the end of a turn that has any text, and then perhaps calls."""
    before_answer: str
    after_answer: str
    markers: tuple[str, ...]
    """The markers that the parser acts on even under a client's constraint."""


def whole_turn(
    conversation: Conversation, level: GrammarLevel, spell: Callable[[Rules], Turn]
) -> Constraint | None:
    check_strict_tools(conversation.offered_tools)
    forced = conversation.tool_choice == "required" and bool(conversation.callable_tools)
    answer = None if forced else conversation.answer
    if answer is None and not _tools_need_grammar(conversation, level):
        return None
    rules = Rules()
    turn = spell(rules)

    def ours_alone(kind: ConstraintType, ending: str | None) -> Constraint:
        constraint = own_constraint(kind, rules, f"{turn.reasoning} {ending}".strip())
        if any(tool.input_grammar for tool in conversation.callable_tools):
            # A client wrote part of it, so it is compiled under a deadline.
            return replace(constraint, estimated_s=None)
        return constraint

    if answer is None:
        return ours_alone(ConstraintType.FULL_ASSISTANT_EBNF, turn.calls if forced else turn.free)
    if answer.type is ConstraintType.JSON_SCHEMA:
        answered = f"{turn.before_answer} {schema_rules(rules, answer)} {turn.after_answer}".strip()
        return ours_alone(answer.type, rules.choice(filter(None, [turn.calls, answered])))
    if not (turn.reasoning or turn.calls or turn.before_answer or turn.after_answer):
        return plain_constraint(answer)

    def ours(expression: str) -> list[Format]:
        return [{"type": "grammar", "grammar": rules.render(expression)}] if expression else []

    theirs = answer_format(answer, turn.markers)
    ending = _sequence([*ours(turn.before_answer), theirs, *ours(turn.after_answer)])
    if turn.calls:
        ending = {"type": "or", "elements": [*ours(turn.calls), ending]}
    return tag_constraint(answer, _sequence([*ours(turn.reasoning), ending]))


def _tools_need_grammar(conversation: Conversation, level: GrammarLevel) -> bool:
    """Even at level `off`, a request gets what it asks for and only a grammar can give."""
    offered = conversation.offered_tools
    return bool(offered) and (
        level != "off"
        or conversation.tool_choice != "auto"
        or not conversation.parallel_tool_calls
        or conversation.callable_tools != offered
        or any(tool.input_grammar for tool in offered)
    )


def _sequence(elements: list[Format]) -> Format:
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}
