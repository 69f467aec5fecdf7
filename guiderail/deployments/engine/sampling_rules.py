"""From our sampling values to vLLM's, refusing what vLLM would refuse or die of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from guiderail import limits
from guiderail.deployments.claims import CLAIM_ARGUMENT
from guiderail.deployments.messages import EngineRequest
from guiderail.errors import RequestError
from guiderail.parsers.dialects.sampling_fields import SamplingOptions, verify
from guiderail.parsers.sampling import Sampling

# The sampler works in float32, where smaller values round to zero.
_LEAST_TOP_P = 1e-9

_AS_IN_THE_API = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed")
_WIDER_RANGES = {
    # Further out, logits overflow to infinity and no token can be drawn.
    "repetition_penalty": (1e-6, 1e6),
    "top_k": (-1, 2**64),
    "max_tokens": (1, 2**64),
    "min_tokens": (0, 2**64),
}

VLLM_EXTRA_ARGS = frozenset({"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"})
"""Keys of `extra_args` that vLLM itself acts on, such as by connecting to the host they name."""
_RESERVED = VLLM_EXTRA_ARGS | {CLAIM_ARGUMENT}


@dataclass(frozen=True)
class SamplingRules:
    """What one engine can sample."""

    vocab_size: int
    stop_ids: tuple[int, ...]
    max_logprobs: int
    speculates: bool
    """On a vLLM that then takes neither `logit_bias` nor `min_p`."""
    defaults: Mapping[str, Any]
    """From the model's generation config."""

    def check(self, request: EngineRequest) -> None:
        sampling = request.sampling
        shared = {name: getattr(sampling, name) for name in _AS_IN_THE_API}
        biases = {str(token_id): bias for token_id, bias in (sampling.logit_bias or {}).items()}
        verify(SamplingOptions(**shared, logit_bias=biases))
        for name, (least, most) in _WIDER_RANGES.items():
            value = getattr(sampling, name)
            if value is not None and not least <= value <= most:
                raise RequestError(f"{name} must be from {least} to {most}.", param=name)
        for name in ("logprobs", "prompt_logprobs"):
            if not 0 <= (getattr(sampling, name) or 0) <= self.max_logprobs:
                message = f"This model reports at most {self.max_logprobs} alternatives."
                raise RequestError(message, param=name)
        if sampling.ignore_eos and request.prepared.constraint is not None:
            message = "ignore_eos cannot be set beside tools or a constraint, which end the turn."
            raise RequestError(message, param="ignore_eos")
        self._check_tokens(sampling)
        for name in ("logit_bias", "min_p"):
            if self.speculates and getattr(sampling, name):
                message = f"{name} is not supported on this model, which decodes speculatively."
                raise RequestError(message, param=name)
        if reserved := sorted(_RESERVED.intersection(sampling.custom_params or ())):
            message = f"custom_params may not set {reserved[0]}, which the engine reserves."
            raise RequestError(message, param="custom_params")

    def turn_limit(self, sampling: Sampling, room: int) -> int:
        """The most tokens that the turn may have, where the context has `room` left."""
        default = max(self.defaults.get("max_tokens", room), sampling.min_tokens)
        limit: int = min(sampling.max_tokens or default, room)
        if sampling.min_tokens > limit:
            message = f"min_tokens is {sampling.min_tokens}, but at most {limit} can be generated."
            raise RequestError(message, param="min_tokens")
        return limit

    def stops(self, sampling: Sampling) -> list[int]:
        return [*(() if sampling.ignore_eos else self.stop_ids), *sampling.stop_token_ids]

    def vllm_keywords(self, request: EngineRequest, turn_limit: int) -> dict[str, Any]:
        """Keywords for `SamplingParams`, for what is left of the turn."""
        sampling, done = request.sampling, len(request.generated)

        def chosen(name: str, neutral: float) -> Any:
            value = getattr(sampling, name)
            return self.defaults.get(name, neutral) if value is None else value

        top_k = chosen("top_k", 0)
        return {
            "max_tokens": turn_limit - done,
            "min_tokens": max(0, sampling.min_tokens - done),
            "temperature": chosen("temperature", 1.0),
            "top_p": max(chosen("top_p", 1.0), _LEAST_TOP_P),
            "top_k": top_k if 0 < top_k < self.vocab_size else 0,
            "min_p": 0.0 if self.speculates else chosen("min_p", 0.0),
            "repetition_penalty": chosen("repetition_penalty", 1.0),
            "presence_penalty": chosen("presence_penalty", 0.0),
            "frequency_penalty": chosen("frequency_penalty", 0.0),
            "seed": sampling.seed,
            "logprobs": sampling.logprobs,
            "prompt_logprobs": None if done else sampling.prompt_logprobs,
            "logit_bias": sampling.logit_bias or None,
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": self.stops(sampling),
            "extra_args": sampling.custom_params or None,
        }

    def _check_tokens(self, sampling: Sampling) -> None:
        most_stops = limits.STOP_TOKEN_IDS - len(self.stop_ids)
        limits.enforce(len(sampling.stop_token_ids), most_stops, "ids", "stop_token_ids")
        for param in ("logit_bias", "stop_token_ids"):
            for token_id in getattr(sampling, param) or ():
                if not 0 <= token_id < self.vocab_size:
                    raise outside_vocabulary(token_id, self.vocab_size, param)


def outside_vocabulary(token_id: int, vocab_size: int, param: str) -> RequestError:
    message = f"Token id {token_id} is outside the model's vocabulary of {vocab_size} tokens."
    return RequestError(message, param=param)
