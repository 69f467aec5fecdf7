"""How a client asked for tokens to be drawn. As a message, it grows only at its end."""

from typing import Any

import msgspec


class Sampling(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Verified sampling values. None takes the value from the model's generation config."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logprobs: int | None = None
    """How many alternatives to report beside each token; None reports no logprobs."""
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()
    custom_params: dict[str, Any] | None = None
    cache_salt: str | None = None
    """Only requests with the same salt share a prefix cache."""
    prompt_logprobs: int | None = None
    """As `logprobs`, for the tokens of the prompt."""
    priority: int = 0
    """As in vLLM, a higher one waits for a lower. No client goes before the usual 0."""
