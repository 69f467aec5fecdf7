import math
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from guiderail.deployments.engine.sampling_rules import VLLM_EXTRA_ARGS, SamplingRules
from guiderail.deployments.messages import EngineRequest, Prepared
from guiderail.deployments.settings import EngineSettings
from guiderail.errors import RequestError
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from guiderail.parsers.sampling import Sampling
from tests.support.engines import engine_environment

RULES = SamplingRules(5000, stop_ids=(2, 3), max_logprobs=20, speculates=False, defaults={})
REGEX = Constraint(ConstraintType.REGEX, Syntax.REGEX, "a+")

# Our field: a value for it, vLLM's field, and what that must then hold.
MAPPED = {
    "max_tokens": (9, "max_tokens", 9),
    "min_tokens": (4, "min_tokens", 4),
    "temperature": (0.5, "temperature", 0.5),
    "top_p": (0.25, "top_p", 0.25),
    "top_k": (7, "top_k", 7),
    "min_p": (0.125, "min_p", 0.125),
    "repetition_penalty": (1.5, "repetition_penalty", 1.5),
    "presence_penalty": (0.75, "presence_penalty", 0.75),
    "frequency_penalty": (-0.75, "frequency_penalty", -0.75),
    "seed": (11, "seed", 11),
    "logprobs": (0, "logprobs", 0),
    "prompt_logprobs": (0, "prompt_logprobs", 0),
    "logit_bias": ({5: 1.0}, "logit_bias", {5: 1.0}),
    "ignore_eos": (True, "ignore_eos", True),
    "stop_token_ids": ((8,), "stop_token_ids", [2, 3, 8]),
    "custom_params": ({"a": [1]}, "extra_args", {"a": [1]}),
}
SET_BY_THE_ENGINE = {"structured_outputs", "detokenize", "output_kind", "skip_clone"}
UNUSED = {
    "the ingress does it": "n stop include_stop_str_in_output thinking_token_budget",
    "about text, which engines never see": "skip_special_tokens spaces_between_special_tokens "
    "output_text_buffer_length bad_words",
    "not offered": "watermarking prompt_logprob_token_ids prompt_logprob_start "
    "logprob_token_ids flat_logprobs stream_interval allowed_token_ids skip_reading_prefix_cache "
    "repetition_detection routed_experts_prompt_start trace_decode_token_ids",
}


def request(constraint=None, generated=(), **sampling):
    return EngineRequest("id", Prepared(b"", "", constraint), Sampling(**sampling), generated)


def vllm_params(asked, rules=RULES):
    with engine_environment(EngineSettings(source="unused")):
        from guiderail.deployments.engine.vllm_request import sampling_params

    rules.check(asked)
    return sampling_params(asked, rules.vllm_keywords(asked, rules.turn_limit(asked.sampling, 100)))


def test_every_field_on_either_side_is_mapped_or_listed_as_unused():
    assert set(Sampling.__struct_fields__) == {*MAPPED, "cache_salt", "priority"}, (
        "the salt goes with the prompt, and the priority beside it"
    )
    theirs = {name for name in vllm_params(request()).__struct_fields__ if name[0] != "_"}
    mapped = {name for _, name, _ in MAPPED.values()}
    assert theirs == mapped | SET_BY_THE_ENGINE | set(" ".join(UNUSED.values()).split())


@pytest.mark.parametrize("field", MAPPED)
def test_each_field_arrives(field):
    value, name, expected = MAPPED[field]
    assert getattr(vllm_params(request()), name) != expected
    assert getattr(vllm_params(request(**{field: value})), name) == expected


def test_the_generation_config_fills_only_what_is_unset():
    rules = replace(RULES, defaults={"temperature": 0.6, "top_k": 20, "max_tokens": 30})
    unset = vllm_params(request(), rules)
    assert (unset.temperature, unset.top_k, unset.max_tokens) == (0.6, 20, 30)
    given = vllm_params(request(temperature=1.0, top_k=0, min_tokens=50), rules)
    assert (given.temperature, given.top_k, given.max_tokens) == (1.0, 0, 50)


def test_limits_shrink_by_what_was_generated():
    params = vllm_params(request(generated=(9,) * 4, min_tokens=6, max_tokens=10))
    assert (params.min_tokens, params.max_tokens) == (2, 6)


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("temperature", math.nan),
        ("temperature", 2.5),
        ("top_p", 1.5),
        ("top_k", -2),
        ("repetition_penalty", 1e-300),
        ("repetition_penalty", math.inf),
        ("seed", 2**63),
        ("max_tokens", 0),
        ("min_tokens", 101),
        ("logprobs", 21),
        ("logprobs", -1),
        ("logit_bias", {5000: 1.0}),
        ("logit_bias", {-1: 1.0}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", dict.fromkeys(range(1025), 1.0)),
        ("stop_token_ids", (5000,)),
        ("stop_token_ids", tuple(range(10, 137))),
        ("ignore_eos", True),
        ("custom_params", {"kv_transfer_params": {"do_remote_prefill": True}}),
    ],
)
def test_a_refusal_names_its_field(param, value):
    with pytest.raises(RequestError) as refused:
        vllm_params(request(REGEX, **{param: value}))
    assert (refused.value.param, refused.value.status) == (param, 400)


def test_a_speculating_model_refuses_what_it_would_ignore():
    rules = replace(RULES, speculates=True, defaults={"min_p": 0.1})
    assert vllm_params(request(logit_bias={}), rules).min_p == 0
    for param, value in [("min_p", 0.1), ("logit_bias", {1: 1.0})]:
        with pytest.raises(RequestError, match="speculatively") as refused:
            rules.check(request(**{param: value}))
        assert refused.value.param == param


def test_the_reserved_keys_are_those_that_vllm_reads():
    source = (Path(find_spec("vllm").origin).parent / "v1" / "request.py").read_text()
    assert set(re.findall(r'extra_args\.get\(\s*"(\w+)"', source)) == VLLM_EXTRA_ARGS
