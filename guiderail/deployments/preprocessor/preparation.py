"""From what a client asked to what an engine takes."""

import json
from collections.abc import Callable
from functools import lru_cache
from itertools import product
from pickle import PickleBuffer
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from guiderail import limits
from guiderail.deployments.catalog import read_family
from guiderail.deployments.messages import Prepared, PrepareRequest, encode
from guiderail.deployments.preprocessor.lark_tools import inexpressible, unbound
from guiderail.deployments.settings import ModelSettings
from guiderail.errors import RequestError, context_exceeded
from guiderail.grammar_cache.constraint import Constraint, ConstraintType
from guiderail.parsers.answer import plain_constraint
from guiderail.parsers.checkpoint.tokenizer_files import TooManyTokens, token_ceiling
from guiderail.parsers.conversation import AnswerFormat, Conversation, PlainPrompt
from guiderail.parsers.dialects.client_json import json_text
from guiderail.parsers.dialects.thinking import with_template_defaults
from guiderail.parsers.family import Family, GrammarLevel, Prompt
from guiderail.parsers.schema.references import References

T = TypeVar("T")

# A refusal gives the exact count of a prompt that is too long by up to half a context, or by this
# many tokens. An agent reads from it how much must go.
_COUNTED_BEYOND_CONTEXT = 8192
_ANNOTATIONS = ("title", "description", "examples", "default", "$comment")

_prompts = msgspec.msgpack.Decoder[Conversation | PlainPrompt](Conversation | PlainPrompt)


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


def tokenized(family: Family, prompt: Conversation | PlainPrompt, context: int | None) -> Prepared:
    """Without a constraint. Refuses a prompt that fills the context, where that is known."""
    if context is None:
        return with_constraint(family, render(family, prompt), None)
    ceiling = context + max(context // 2, _COUNTED_BEYOND_CONTEXT)
    try:
        with token_ceiling(ceiling):
            rendered = render(family, prompt)
    except TooManyTokens:
        raise context_exceeded(context, f"over {ceiling}") from None
    if len(rendered.packed) >= context:
        raise context_exceeded(context, len(rendered.packed))
    return with_constraint(family, rendered, None)


def unpack_prompt(packed: Any, template_defaults: str = "{}") -> Conversation | PlainPrompt:
    prompt = _prompts.decode(packed)
    if isinstance(prompt, PlainPrompt):
        return prompt
    return with_template_defaults(prompt, json.loads(template_defaults))


def read_prompt(
    packed: PickleBuffer, request: PrepareRequest, family: Family
) -> bytes | tuple[Prepared, Conversation | PlainPrompt]:
    """The whole reply, or the ids with the terms that its constraint is made from."""
    prompt = unpack_prompt(packed, request.template_defaults)
    prepared = tokenized(family, prompt, request.context)
    return encode(prepared) if request.tokens_only else (prepared, terms_of(prompt))


def with_family(work: Callable[[Family], T], settings: str) -> T:
    """For a child process, which reads the model's files itself."""
    return work(_family(settings))


@lru_cache(maxsize=4)
def _family(settings: str) -> Family:
    return read_family(ModelSettings.model_validate_json(settings))


def terms_of(prompt: Conversation | PlainPrompt) -> Conversation | PlainPrompt:
    """All that a grammar and a parser need. It is small if the whole prompt fits a context."""
    answer = prompt.answer and _slimmed(prompt.answer)
    if isinstance(prompt, PlainPrompt):
        return PlainPrompt("", answer)
    allowed = prompt.allowed_tools and tuple(dict.fromkeys(prompt.allowed_tools))
    return replace(prompt.terms(), answer=answer, allowed_tools=allowed, template_kwargs="{}")


def _slimmed(answer: AnswerFormat) -> AnswerFormat:
    """A constraint crosses every event loop on its way to an engine, so it must not be huge."""
    spec = answer.spec
    if len(spec) > limits.CONSTRAINT_CHARACTERS and answer.type is ConstraintType.JSON_SCHEMA:
        schema = json.loads(spec)
        for subschema, keyword in product(References(schema).reached, _ANNOTATIONS):
            subschema.pop(keyword, None)
        spec = json_text(schema)
    limits.enforce(len(spec), limits.CONSTRAINT_CHARACTERS, "characters", answer.param)
    return replace(answer, spec=spec)


def constrain(
    family: Family, prompt: Conversation | PlainPrompt, level: GrammarLevel
) -> Constraint | None:
    if isinstance(prompt, Conversation):
        return family.constraint(unbound(prompt, inexpressible(prompt)), level)
    return plain_constraint(prompt.answer) if prompt.answer else None


def with_constraint(family: Family, prompt: Prompt, constraint: Constraint | None) -> Prepared:
    packed, digest = prompt.packed.tobytes(), family.vocabulary.table.digest
    return Prepared(packed, digest, constraint, prompt.images, left_out=prompt.left_out)


def check_token_ids(family: Family, token_ids: tuple[int, ...], *, param: str) -> None:
    width = len(family.vocabulary.table.tokens)
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < width:
        raise RequestError(f"{param} holds a token id outside 0 to {width - 1}", param=param)
