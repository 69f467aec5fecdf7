"""What each choice of a request asks of one model's engines."""

import msgspec

from guiderail import limits
from guiderail.deployments.catalog import Catalog
from guiderail.deployments.claims import Claim
from guiderail.deployments.ingress.contract import PackedPrompt
from guiderail.deployments.ingress.prompts import Prompts
from guiderail.deployments.ingress.routing.view import Outline
from guiderail.deployments.ingress.streams.choice import Choice
from guiderail.deployments.ingress.streams.turn import Assignment
from guiderail.deployments.marks import conversation_mark, marks_of
from guiderail.deployments.messages import EngineRequest, ThinkingBudget, count_ids
from guiderail.errors import NOT_LOADED, RequestError
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.generation import Generation
from guiderail.parsers.family import Family
from guiderail.parsers.sampling import Sampling


async def assign(
    prompts: Prompts,
    catalog: Catalog,
    generation: Generation[PackedPrompt],
    request_id: str,
    conversation: str,
    claim: Claim,
    model: str,
) -> list[Assignment]:
    """Empty while the ingress and a preprocessor disagree on the model's files."""
    family = await catalog.family(model)
    most_thinking = catalog.models[model].max_thinking_tokens
    made: list[Assignment] = []
    copied = 0
    for whole in generation.prompts:
        try:
            prompt, prepared = await prompts.terms_and_ids(request_id, model, whole)
        except RequestError as error:
            if error.code != NOT_LOADED:
                raise
            return []
        if prepared.table_digest != family.vocabulary.table.digest:
            return []
        copied += generation.n * prepared.size
        limits.enforce(copied, limits.BYTES_OF_ALL_CHOICES, "bytes of ids and images", "n")
        budget = _budget(family, prompt, generation.thinking_budget, most_thinking)
        ids = memoryview(prepared.prompt).cast("I") if generation.with_tokens else None
        salt = generation.sampling.cache_salt
        mark = conversation_mark(conversation, whole.opening, salt)
        marks = frozenset(marks_of(prepared.prompt, salt))
        outline = Outline(mark, count_ids(prepared.prompt), marks)
        for sample in range(generation.n):
            sampling = _for_sample(generation.sampling, sample)
            turn_id = f"{request_id}-{len(made)}"
            request = EngineRequest(
                *(turn_id, prepared, sampling),
                thinking_budget=budget,
                conversation=conversation,
                conversation_mark=mark,
                claim=claim,
            )
            choice = Choice(
                family, prompt, generation.stop, sampling, off_loop=True, prompt_ids=ids
            )
            made.append(Assignment(request, choice, outline))
    return made


def _budget(
    family: Family, prompt: Conversation | PlainPrompt, *ceilings: int | None
) -> ThinkingBudget | None:
    tokens = min((most for most in ceilings if most is not None), default=None)
    if tokens is None or not isinstance(prompt, Conversation) or not family.thinks(prompt):
        return None
    return ThinkingBudget(tokens, prompt.terms())


def _for_sample(sampling: Sampling, sample: int) -> Sampling:
    """With one seed, every sample of a prompt would be the same."""
    if sampling.seed is None or sample == 0:
        return sampling
    return msgspec.structs.replace(sampling, seed=(sampling.seed + sample) % (1 << 63))
