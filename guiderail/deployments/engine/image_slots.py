"""Puts a prompt's images into its slots, through vLLM's processor for the model."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

from PIL import Image
from vllm.multimodal.media import ImageMediaIO

from guiderail import limits
from guiderail.errors import RequestError

# Pillow reads more, some through outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


async def with_images(llm: Any, token_ids: list[int], files: tuple[bytes, ...]) -> dict[str, Any]:
    """vLLM's input for the prompt. The work is done in threads."""
    if not llm.model_config.supports_multimodal_inputs:
        raise RequestError("This model does not take images.", param="prompt")
    # Kimi K3's processor paints its own background behind transparent pixels.
    mode = None if llm.model_config.tokenizer_mode == "kimi_k3" else "RGB"
    images = await asyncio.to_thread(decode_images, files, mode)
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


def decode_images(files: tuple[bytes, ...], mode: str | None) -> list[Any]:
    files, pixels = tuple(map(bytes, files)), 0
    for number, file in enumerate(files, 1):
        with _blaming_image(number), Image.open(BytesIO(file), formats=_FORMATS) as header:
            pixels += header.width * header.height
    limits.enforce(pixels, limits.ALL_IMAGE_PIXELS, "pixels in all images", "prompt")
    images = []
    for number, file in enumerate(files, 1):
        with _blaming_image(number):
            images.append(ImageMediaIO(image_mode=mode).load_bytes(file))
    return images


@contextmanager
def _blaming_image(number: int) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise RequestError(f"Image {number} has too many pixels.", param="prompt") from None
    except Exception:
        # Each of Pillow's decoders has errors of its own.
        message = f"Image {number} is not a readable file of {', '.join(_FORMATS)}."
        raise RequestError(message, param="prompt") from None
