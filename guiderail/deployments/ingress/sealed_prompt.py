"""The prompt of a huge request. It is tokenized in a child process, and never sent on as text."""

from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from guiderail.deployments.ingress.arms import opening
from guiderail.deployments.ingress.child import Sealed
from guiderail.deployments.messages import Prepared
from guiderail.deployments.preparation import tokenized
from guiderail.parsers.conversation import Conversation, Message, PlainPrompt
from guiderail.parsers.family import Family
from guiderail.parsers.registry import load_family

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
        if isinstance(prompt, PlainPrompt):
            return replace(prompt, content=(0,))
        allowed = prompt.allowed_tools and tuple(dict.fromkeys(prompt.allowed_tools))
        terms = prompt.terms()
        return replace(terms, messages=_GREETING, allowed_tools=allowed, template_kwargs="{}")


@dataclass(frozen=True)
class ModelFiles:
    source: str
    family: str | None
    table_digest: str
    """Makes a child read the files again once the ingress has found others there."""


@lru_cache(maxsize=4)
def _family(files: ModelFiles) -> Family:
    return load_family(files.source, files.family)
