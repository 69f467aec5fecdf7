"""The prompt of a huge request. It is tokenized in a child process, and never sent on as text."""

import json
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from msgspec.structs import replace

from guiderail import limits
from guiderail.deployments.ingress.child import Sealed
from guiderail.deployments.ingress.routing.arms import opening
from guiderail.deployments.messages import Prepared
from guiderail.deployments.preprocessor.preparation import tokenized
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.parsers.conversation import AnswerFormat, Conversation, Message, PlainPrompt
from guiderail.parsers.dialects.client_json import json_text
from guiderail.parsers.family import Family
from guiderail.parsers.registry import load_family
from guiderail.parsers.schema.references import References

_ANNOTATIONS = ("title", "description", "examples", "default", "$comment")
_GREETING = (Message("user", ("Hi",)),)


@dataclass(frozen=True)
class SealedPrompt:
    prompt: Sealed[Conversation | PlainPrompt]
    opening: str

    @classmethod
    def of(cls, prompt: Conversation | PlainPrompt) -> "SealedPrompt":
        return cls(Sealed(prompt), opening(prompt))

    def tokenized(self, files: "ModelFiles", context: int | None) -> Prepared:
        """Without a constraint."""
        return tokenized(_family(files), self.prompt.open(), context)

    def stand_in(self) -> Conversation | PlainPrompt:
        """A prompt with the same grammar and parser. It is small once the whole is known to fit."""
        prompt = self.prompt.open()
        prompt = replace(prompt, answer=prompt.answer and _slimmed(prompt.answer))
        if isinstance(prompt, PlainPrompt):
            return replace(prompt, content=(0,))
        allowed = prompt.allowed_tools and tuple(dict.fromkeys(prompt.allowed_tools))
        terms = prompt.terms()
        return replace(terms, messages=_GREETING, allowed_tools=allowed, template_kwargs="{}")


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


@dataclass(frozen=True)
class ModelFiles:
    source: str
    family: str | None
    table_digest: str
    """Makes a child read the files again once the ingress has found others there."""


@lru_cache(maxsize=4)
def _family(files: ModelFiles) -> Family:
    return load_family(files.source, files.family)
