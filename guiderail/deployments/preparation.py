"""From what a client asked to what an engine takes."""

from guiderail.deployments.messages import Prepared, pack_ids
from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import Constraint
from guiderail.parsers.answer import plain_constraint
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.family import Family, GrammarLevel, Prompt


def prepare(
    family: Family, prompt: Conversation | PlainPrompt, level: GrammarLevel = "full"
) -> Prepared:
    return with_constraint(family, render(family, prompt), constrain(family, prompt, level))


def render(family: Family, prompt: Conversation | PlainPrompt) -> Prompt:
    if isinstance(prompt, Conversation):
        return family.prompt(prompt)
    if isinstance(prompt.content, str):
        return Prompt(family.vocabulary.encode_markup(prompt.content))
    check_token_ids(family, prompt.content, param="prompt")
    return Prompt(prompt.content)


def constrain(
    family: Family, prompt: Conversation | PlainPrompt, level: GrammarLevel
) -> Constraint | None:
    if isinstance(prompt, Conversation):
        return family.constraint(prompt, level)
    return plain_constraint(prompt.answer) if prompt.answer else None


def with_constraint(family: Family, prompt: Prompt, constraint: Constraint | None) -> Prepared:
    digest = family.vocabulary.table.digest
    return Prepared(pack_ids(prompt.token_ids), digest, constraint, prompt.images)


def check_token_ids(family: Family, token_ids: tuple[int, ...], *, param: str) -> None:
    width = len(family.vocabulary.table.tokens)
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < width:
        raise RequestError(f"{param} holds a token id outside 0 to {width - 1}", param=param)
