"""One request in vLLM's terms, and its output in ours."""

from array import array
from typing import Any

import msgspec
import numpy as np
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from guiderail.deployments.claims import CLAIM_ARGUMENT, PLAIN
from guiderail.deployments.engine.core.grammar_order import GrammarOrder
from guiderail.deployments.engine.image_slots import with_images
from guiderail.deployments.engine.sampling_rules import outside_vocabulary
from guiderail.deployments.engine.vllm_version import ids_for_core
from guiderail.deployments.messages import EngineRequest, TokenLogprobs
from guiderail.errors import RequestError

# JSON has no infinity, which is the logprob of a token that a grammar masks.
_LEAST_LOGPROB = -9999.0


class _CheckedParams(SamplingParams):
    def _validate_structured_outputs(self, *_: Any) -> None:
        """vLLM would parse the grammar here, on the event loop, for every request."""
        if self.structured_outputs is not None:
            self.structured_outputs._backend = "xgrammar"

    def update_from_generation_config(self, *_: Any) -> None:
        """vLLM would add the tokenizer's EOS. The family knows which tokens end a turn."""


def sampling_params(request: EngineRequest, keywords: dict[str, Any]) -> SamplingParams:
    grammar = None
    if (constraint := request.prepared.constraint) is not None:
        order = msgspec.json.encode(
            GrammarOrder(constraint, request.generated, request.prepared.quick_grammar)
        )
        grammar = StructuredOutputsParams(grammar=order.decode())
    if request.claim != PLAIN:
        claim = {CLAIM_ARGUMENT: list(msgspec.structs.astuple(request.claim))}
        keywords = keywords | {"extra_args": (keywords.get("extra_args") or {}) | claim}
    return _CheckedParams(
        **keywords,
        structured_outputs=grammar,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


async def packed_input(llm: Any, request: EngineRequest) -> dict[str, Any]:
    """The prompt with its image slots expanded, and then what was generated before a resume."""
    packed = np.frombuffer(request.prepared.prompt, np.uint32)
    if not packed.size:
        raise RequestError("The prompt is empty.", param="prompt")
    vocab_size = llm.model_config.get_vocab_size()
    largest = int(packed.max())
    for token_id in (largest, max(request.generated, default=0), min(request.generated, default=0)):
        if not 0 <= token_id < vocab_size:
            raise outside_vocabulary(token_id, vocab_size, "prompt")
    prompt: dict[str, Any]
    if request.prepared.images:
        prompt = await with_images(llm, packed.tolist(), request.prepared.images)
    else:
        prompt = tokens_input(array("I", request.prepared.prompt))
    prompt["prompt_token_ids"].extend(request.generated)
    if request.sampling.cache_salt:
        prompt["cache_salt"] = request.sampling.cache_salt
    return prompt


def send_prompts_packed(llm: Any) -> None:
    """Carries a prompt's ids through vLLM's front as an array, with no Python object for each."""
    add = llm.engine_core.add_request_async

    async def add_packed(request: Any) -> None:
        token_ids = ids_for_core(np.asarray(request.prompt_token_ids, np.int32))
        await add(msgspec.structs.replace(request, prompt_token_ids=token_ids))

    llm.engine_core.add_request_async = add_packed
    # `packed_input` has checked them all at once, where this would walk them twice.
    llm.renderer.validate_token_ids = lambda token_ids: None


def token_logprobs(completion: Any, alternatives: int) -> list[TokenLogprobs]:
    return _logprobs(completion.token_ids, completion.logprobs or (), alternatives)


def prompt_logprobs(output: Any, alternatives: int) -> list[TokenLogprobs]:
    """The first token of a prompt has none."""
    return _logprobs(output.prompt_token_ids[1:], output.prompt_logprobs[1:], alternatives)


def _logprobs(token_ids: Any, reported: Any, alternatives: int) -> list[TokenLogprobs]:
    """vLLM lists the sampled token among the likeliest, also where it is not one of them."""
    result = []
    for token_id, entries in zip(token_ids, reported, strict=True):
        ranked = sorted(entries.items(), key=lambda entry: (-entry[1].logprob, entry[1].rank))
        top = tuple(
            (top_id, entry.logprob)
            for top_id, entry in ranked[:alternatives]
            if entry.logprob > _LEAST_LOGPROB
        )
        result.append(TokenLogprobs(max(_LEAST_LOGPROB, entries[token_id].logprob), top))
    return result
