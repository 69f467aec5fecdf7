"""One request in vLLM's terms, and its output in ours."""

import asyncio
import time
from array import array
from io import BytesIO
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from vllm.inputs import tokens_input
from vllm.multimodal.media import ImageMediaIO
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from guiderail.deployments.engine.sampling import GrammarOrder, outside_vocabulary
from guiderail.deployments.messages import EngineRequest, TokenLogprobs
from guiderail.errors import RequestError

_BYTES_AT_ONCE = 256 << 10
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# A small file can unpack to gigabytes, and a request's images are all in memory at once.
_MOST_PIXELS = 500_000_000
# JSON has no infinity, which is the logprob of a token that a grammar masks.
_LEAST_LOGPROB = -9999.0


class _CheckedParams(SamplingParams):
    def _validate_structured_outputs(self, *_: Any) -> None:
        """vLLM would parse the grammar here, on the event loop, for every request."""

    def update_from_generation_config(self, *_: Any) -> None:
        """vLLM would add the tokenizer's EOS. The family knows which tokens end a turn."""


def sampling_params(request: EngineRequest, keywords: dict[str, Any]) -> SamplingParams:
    grammar = None
    if (constraint := request.prepared.constraint) is not None:
        order = msgspec.json.encode(GrammarOrder(constraint, request.generated))
        grammar = StructuredOutputsParams(grammar=order.decode())
    return _CheckedParams(
        **keywords,
        structured_outputs=grammar,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


async def engine_input(llm: Any, request: EngineRequest) -> dict[str, Any]:
    """The prompt with its image slots expanded, and then what was generated before a resume."""
    packed = request.prepared.prompt
    if not packed:
        raise RequestError("The prompt is empty.", param="prompt")
    vocab_size = llm.model_config.get_vocab_size()
    largest = int(np.frombuffer(packed, np.uint32).max())
    for token_id in (largest, max(request.generated, default=0), min(request.generated, default=0)):
        if not 0 <= token_id < vocab_size:
            raise outside_vocabulary(token_id, vocab_size, "prompt")
    token_ids = await _unpacked(packed)
    prompt: dict[str, Any]
    if request.prepared.images:
        prompt = await _with_images(llm, token_ids, request.prepared.images)
    else:
        prompt = tokens_input(token_ids)
    prompt["prompt_token_ids"].extend(request.generated)
    return prompt


def token_logprobs(completion: Any, alternatives: int) -> list[TokenLogprobs]:
    """vLLM lists the sampled token among the likeliest, also where it is not one of them."""
    result = []
    for token_id, entries in zip(completion.token_ids, completion.logprobs or (), strict=True):
        ranked = sorted(entries.items(), key=lambda entry: (-entry[1].logprob, entry[1].rank))
        top = tuple(
            (top_id, entry.logprob)
            for top_id, entry in ranked[:alternatives]
            if entry.logprob > _LEAST_LOGPROB
        )
        result.append(TokenLogprobs(max(_LEAST_LOGPROB, entries[token_id].logprob), top))
    return result


async def _unpacked(packed: bytes) -> list[int]:
    """In slices, since a thread would hold the interpreter's lock for as long as the loop."""
    token_ids: list[int] = []
    for start in range(0, len(packed), _BYTES_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        token_ids += array("I", packed[start : start + _BYTES_AT_ONCE]).tolist()
    return token_ids


async def _with_images(llm: Any, token_ids: list[int], files: tuple[bytes, ...]) -> dict[str, Any]:
    if not llm.model_config.supports_multimodal_inputs:
        raise RequestError("This model does not take images.", param="prompt")
    # Kimi K3's processor paints its own background behind transparent pixels.
    mode = None if llm.model_config.tokenizer_mode == "kimi_k3" else "RGB"
    images = await asyncio.to_thread(_decoded, files, mode)
    prompt = {"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}}
    try:
        # vLLM's shared cache assumes that the engine receives every image that passes here,
        # which a refusal afterwards would make untrue for the next request with that image.
        expanded: dict[str, Any] = await llm.renderer.process_for_engine_async(
            prompt, time.time(), skip_mm_cache=True
        )
    except Exception as error:
        raise RequestError(f"The images cannot be used: {error}", param="prompt") from None
    return expanded


def _decoded(files: tuple[bytes, ...], mode: str | None) -> list[Any]:
    images, pixels = [], 0
    for number, file in enumerate(files, 1):
        try:
            # Reads the header alone, and keeps formats that need outside programs from vLLM.
            width, height = Image.open(BytesIO(file), formats=_IMAGE_FORMATS).size
            pixels += width * height
            if pixels <= _MOST_PIXELS:
                images.append(ImageMediaIO(image_mode=mode).load_bytes(file))
        except Image.DecompressionBombError:
            raise RequestError(f"Image {number} has too many pixels.", param="prompt") from None
        except Exception:
            message = f"Image {number} is not a readable {', '.join(_IMAGE_FORMATS)} file."
            raise RequestError(message, param="prompt") from None
        if pixels > _MOST_PIXELS:
            message = f"The images may have at most {_MOST_PIXELS:,} pixels in all."
            raise RequestError(message, param="prompt")
    return images
