"""Sampling parameters of every dialect: normalised, then verified, in this one place."""

from typing import Any, TypeVar

import msgspec

from guiderail import limits
from guiderail.parsers.dialects.fields import Neutral, first_set, invalid, quoted, unsupported
from guiderail.parsers.sampling import Sampling

INT32_MAX = 2**31 - 1
_INT64 = range(-(2**63), 2**63)
_GREEDY_BELOW = 1e-5
_LEAST_TOP_P = 1e-6

UNSUPPORTED: Neutral = {
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "logprob_token_ids": ([],),
    "prompt_logprobs": (),
    "logits_processors": ([],),
    "custom_logit_processor": ("",),
    "repetition_detection": (),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "stop_regex": ("", []),
    "truncate_prompt_tokens": (),
    "return_tokens_as_token_ids": (False,),
    "lora_path": ("",),
    "extra_key": ("",),
    "sampling_params": ({},),
    "session_params": ({},),
    "input_ids": ([],),
    "image_data": ([],),
    "previous_input_messages": ([],),
    "mm_payload": (),
    "media_io_kwargs": ({},),
    "return_logprob": (False,),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
}


class SamplingOptions(msgspec.Struct, kw_only=True):
    """As the client sent them. Null takes the value from the model's generation config."""

    beam_width: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_tokens: int | None = None
    max_new_tokens: int | None = None
    min_tokens: int | None = None
    min_new_tokens: int | None = None
    n: int | None = None
    best_of: int | None = None
    seed: int | None = None
    sampling_seed: int | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_sequences: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    custom_params: dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] | None = None
    do_sample: bool | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = None
    priority: int | None = None
    service_tier: str | None = None


Options = TypeVar("Options", bound=SamplingOptions)

_TOKEN_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens")
_TOKEN_MINIMUMS = ("min_tokens", "min_new_tokens")
_SEEDS = ("seed", "sampling_seed")
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, INT32_MAX),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 10),
    **dict.fromkeys(_TOKEN_LIMITS, (1, INT32_MAX)),
    **dict.fromkeys(_TOKEN_MINIMUMS, (0, INT32_MAX)),
    "n": (1, limits.N),
    **dict.fromkeys(_SEEDS, (_INT64[0], _INT64[-1])),
    "logprobs": (0, limits.TOP_LOGPROBS),
    "top_logprobs": (0, limits.TOP_LOGPROBS),
}


def normalise(options: Options) -> Options:
    """Gives each meaning one value. Never raises, and normalising twice changes nothing."""
    changes: dict[str, Any] = {
        "stop": _stop_strings(options.stop),
        "stop_sequences": _stop_strings(options.stop_sequences),
    }
    if options.temperature is not None and 0 < options.temperature < _GREEDY_BELOW:
        changes["temperature"] = 0.0
    if options.top_p is not None and 0 <= options.top_p < _LEAST_TOP_P:
        changes["top_p"] = _LEAST_TOP_P
    if options.top_k is not None and (options.top_k == -1 or options.top_k > INT32_MAX):
        changes["top_k"] = 0
    for name in _SEEDS:
        seed = getattr(options, name)
        if seed == -1:
            changes[name] = None
        elif seed is not None and 2**63 <= seed < 2**64:
            changes[name] = seed - 2**63
    for name in _TOKEN_LIMITS:
        if (getattr(options, name) or 0) > INT32_MAX:
            changes[name] = INT32_MAX
    return msgspec.structs.replace(options, **changes)


def verify(options: SamplingOptions) -> None:
    """Raises for the first fault, in the order of the fields of SamplingOptions."""
    if options.beam_width is not None and options.beam_width < 1:
        raise invalid("beam_width", "must be at least 1")
    if options.beam_width not in (None, 1):
        raise unsupported("beam_width", "beam search")
    for name, (least, most) in _RANGES.items():
        value = getattr(options, name)
        if value is not None and not least <= value <= most:
            raise invalid(name, f"must be from {least:,} to {most:,}, not {quoted(value)}")
    for name in _TOKEN_MINIMUMS:
        if (getattr(options, name) or 0) > (_max_tokens(options) or INT32_MAX):
            raise invalid(name, "must not be above the limit on output tokens")
    if options.best_of not in (None, 1, options.n):
        raise unsupported("best_of")
    _verify_logit_bias(options.logit_bias or {})
    for name in ("stop", "stop_sequences"):
        strings = getattr(options, name) or []
        limits.enforce(len(strings), limits.STOP_STRINGS, "stop strings", name)
        for string in strings:
            limits.enforce(len(string), limits.STOP_CHARACTERS, "characters in a string", name)
    stop_ids = options.stop_token_ids or []
    limits.enforce(len(stop_ids), limits.STOP_TOKEN_IDS, "ids", "stop_token_ids")
    if not all(0 <= token_id <= INT32_MAX for token_id in stop_ids):
        raise invalid("stop_token_ids", "must hold token ids")
    limits.enforce(
        len(options.cache_salt or ""), limits.NAME_CHARACTERS, "characters", "cache_salt"
    )
    for name in ("custom_params", "vllm_xargs"):
        _verify_custom_params(getattr(options, name) or {}, name)


def settle(sent: SamplingOptions) -> tuple[Sampling, tuple[str, ...]]:
    """What the engine gets, and the stop strings, which the ingress matches."""
    options = normalise(sent)
    verify(options)
    biases = {int(token): bias for token, bias in (options.logit_bias or {}).items()}
    sampling = Sampling(
        max_tokens=_max_tokens(options),
        min_tokens=options.min_tokens or options.min_new_tokens or 0,
        temperature=0.0 if options.do_sample is False else options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        seed=first_set(options.seed, options.sampling_seed),
        logprobs=_alternatives(options),
        logit_bias=biases or None,
        ignore_eos=bool(options.ignore_eos),
        stop_token_ids=tuple(options.stop_token_ids or ()),
        custom_params=(options.vllm_xargs or {}) | (options.custom_params or {}) or None,
        cache_salt=options.cache_salt or None,
        priority=min(max(options.priority or 0, 0), INT32_MAX),
    )
    return sampling, (*(options.stop or ()), *(options.stop_sequences or ()))


def _stop_strings(stop: str | list[str] | None) -> list[str] | None:
    strings = [stop] if isinstance(stop, str) else stop or []
    return [string for string in strings if string] or None


def _max_tokens(options: SamplingOptions) -> int | None:
    return first_set(*(getattr(options, name) for name in _TOKEN_LIMITS))


def _alternatives(options: SamplingOptions) -> int | None:
    """Chat asks with a flag and a count, completions with a count alone."""
    if options.top_logprobs:
        return options.top_logprobs
    if isinstance(options.logprobs, bool):
        return 0 if options.logprobs else None
    return options.logprobs


def _verify_logit_bias(biases: dict[str, float]) -> None:
    limits.enforce(len(biases), limits.LOGIT_BIASES, "tokens", "logit_bias")
    for token, bias in biases.items():
        if not (token.isascii() and token.isdigit() and len(token) < 10):
            raise invalid("logit_bias", f"must have token ids as keys, not {quoted(token)}")
        if not -100 <= bias <= 100:
            raise invalid("logit_bias", f"values must be from -100 to 100, not {bias}")


def _verify_custom_params(params: dict[str, Any], param: str) -> None:
    count = 0
    for key, value in params.items():
        if isinstance(value, dict):
            scalars = list(value.values())
        else:
            scalars = value if isinstance(value, list) else [value]
        count += len(scalars) or 1
        limits.enforce(count, limits.CUSTOM_VALUES, "values", param)
        path = f"{param}.{key[:80]}"
        if any(isinstance(scalar, dict | list) for scalar in scalars):
            raise invalid(path, "must be a scalar, a list of scalars or an object of scalars")
        if any(isinstance(scalar, int) and scalar not in _INT64 for scalar in scalars):
            raise invalid(path, "holds an integer that needs more than 64 bits")
