"""What a child process hands back of a huge request: all that may be large in it is sealed."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from guiderail import limits
from guiderail.deployments.ingress.child import Sealed
from guiderail.deployments.ingress.sealed_prompt import SealedPrompt
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.encoding import Decoded, Encoder, Source
from guiderail.parsers.dialects.tokenizing import DetokenizeRequest, ToTokenize


def seal_decoded(decoded: Decoded) -> Decoded:
    sent, user = decoded.generation, decoded.generation.user
    if user and len(user) > 8 * limits.MIB:  # It only picks an arm, and no smaller body has it.
        user = hashlib.sha256(user.encode()).hexdigest()
    sealed = tuple(map(SealedPrompt.of, sent.prompts))
    generation = replace(sent, model=short(sent.model), prompts=(), sealed=sealed, user=user)
    return Decoded(generation, decoded.stream, partial(_encoder, Sealed(decoded.encoder)))


def seal_to_tokenize(asked: ToTokenize) -> ToTokenize:
    assert isinstance(asked.prompt, Conversation | PlainPrompt)
    return replace(asked, model=short(asked.model), prompt=SealedPrompt.of(asked.prompt))


def seal_to_detokenize(asked: DetokenizeRequest) -> DetokenizeRequest:
    token_ids = cast(list[int], array("I", asked.tokens))
    return DetokenizeRequest(token_ids, asked.model and short(asked.model))


def short(name: str) -> str:
    """Enough of a name to look it up, and to say that there is no such thing."""
    return name[: limits.NAME_CHARACTERS]


def _encoder(sealed: Sealed[Callable[..., Encoder]], source: Source, **options: object) -> Encoder:
    """An encoder may echo the prompt, so it is opened only once that has fitted a context."""
    return sealed.open()(source, **options)
