"""A Lark grammar that cannot be enforced is only shown to the model, and the response says so.

A refusal would last: a tool that a result has loaded stays in the history.
"""

from collections.abc import Collection
from itertools import accumulate

from msgspec.structs import replace

from guiderail.parsers.conversation import Conversation
from guiderail.parsers.ebnf import Rules
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.input_grammars import MAX_CHARACTERS, GrammarError, input_rules
from guiderail.parsers.schema.memo import by_text

_CHARACTERS_A_TURN = 4 * MAX_CHARACTERS


def lark_grammars(conversation: Conversation) -> dict[str, str]:
    """Of the tools that may be called, by their names."""
    grammars = {tool.name: tool.input_grammar or ("", "") for tool in conversation.callable_tools}
    return {name: text for name, (syntax, text) in grammars.items() if syntax == "lark"}


def inexpressible(conversation: Conversation) -> list[str]:
    grammars = lark_grammars(conversation)
    sizes = accumulate(len(text) * (len(text) <= MAX_CHARACTERS) for text in grammars.values())
    return [
        name
        for (name, text), size in zip(grammars.items(), sizes, strict=True)
        if size > _CHARACTERS_A_TURN or not _can_write(text)
    ]


def unbound(conversation: Conversation, names: Collection[str]) -> Conversation:
    """Its terms, in which these tools take any text."""
    terms = conversation.terms()
    tools = (replace(t, input_grammar=None) if t.name in names else t for t in terms.tools)
    return replace(terms, tools=tuple(tools))


@by_text
def _can_write(grammar: str) -> bool:
    try:
        input_rules(Rules(), "lark", grammar, Characters.as_text)
    except GrammarError:
        return False
    return True
