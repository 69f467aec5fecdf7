import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guiderail.deployments.messages import encode
from guiderail.errors import RequestError
from guiderail.parsers.dialects.fields import read_body
from guiderail.parsers.dialects.sampling_fields import SamplingOptions, normalise, settle
from guiderail.parsers.sampling import Sampling

FAULTS = {
    "beam_width": 0,
    "temperature": -0.5,
    "top_p": 1.5,
    "top_k": -2,
    "min_p": 2,
    "frequency_penalty": 3,
    "presence_penalty": "nan",
    "repetition_penalty": 0,
    "max_completion_tokens": 0,
    "max_tokens": -1,
    "min_tokens": -1,
    "n": 33,
    "seed": 2**64,
    "top_logprobs": 21,
    "best_of": 2,
    "logit_bias": {"cat": 1},
    "stop": ["x"] * 65,
    "stop_token_ids": [-1],
    "custom_params": {"a": [[1]]},
}
integers = st.none() | st.integers(-2, 3) | st.integers(-(2**65), 2**65)
numbers = st.none() | st.floats(0, 1e-4) | st.floats(-1, 3)
options = st.builds(
    SamplingOptions,
    temperature=numbers,
    top_p=numbers,
    top_k=integers,
    seed=integers,
    max_tokens=integers,
    stop=st.none() | st.text(max_size=2) | st.lists(st.text(max_size=2), max_size=3),
)


def settled(**body):
    return settle(read_body(body, SamplingOptions, {}))


def fault(**body):
    with pytest.raises(RequestError) as caught:
        settled(**body)
    return caught.value


@settings(derandomize=True, deadline=None)
@given(options)
def test_normalising_twice_changes_nothing_and_what_passes_can_travel(sent):
    once = normalise(sent)
    assert normalise(once) == once
    try:
        sampling, _ = settle(sent)
    except RequestError as error:
        assert error.param in SamplingOptions.__struct_fields__
    else:
        assert msgspec.msgpack.decode(encode(sampling), type=Sampling) == sampling


def test_errors_come_in_one_order_whatever_the_order_of_the_request():
    remaining = dict(reversed(FAULTS.items()))
    for name in FAULTS:
        assert fault(**remaining).param.split(".")[0] == name
        del remaining[name]
    assert fault(temperature="hot", beam_width="wide").param == "beam_width"


def test_beam_search_is_refused_not_ignored():
    assert fault(beam_width=0).code == "invalid_value"
    assert fault(beam_width=2).code == "unsupported_parameter"
    assert settled(beam_width=1) == (Sampling(), ())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"max_tokens": 5, "max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"max_tokens": "5", "temperature": "0.5"}, {"max_tokens": 5, "temperature": 0.5}),
        ({"max_tokens": 64.0}, {"max_tokens": 64}),
        ({"max_tokens": 10**30}, {"max_tokens": 2**31 - 1}),
        ({"top_k": -1, "seed": -1}, {"top_k": 0}),
        ({"temperature": 1e-9, "top_p": 0}, {"temperature": 0, "top_p": 1e-6}),
        ({"seed": 2**63 + 5}, {"seed": 5}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": 2}, {"logprobs": 2}),
        ({"logit_bias": {"7": -100}}, {"logit_bias": {7: -100}}),
        (
            {"custom_params": {"a": [1, None], "b": {"c": "d"}}, "vllm_xargs": {"e": 1}},
            {"custom_params": {"a": [1, None], "b": {"c": "d"}, "e": 1}},
        ),
    ],
)
def test_each_spelling_has_its_meaning(body, expected):
    assert settled(**body)[0] == Sampling(**expected)


def test_every_engine_value_can_be_set_by_a_client():
    sampling, stop = settled(
        **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed", "logprobs"), 2),
        **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), 0.5),
        **dict.fromkeys(("presence_penalty", "frequency_penalty"), -1),
        logit_bias={"1": 1},
        ignore_eos=True,
        stop_token_ids=[1],
        custom_params={"a": 1},
        cache_salt="a",
        priority=1,
        stop=["", "end"],
    )
    unset = [name for name, value in msgspec.structs.asdict(sampling).items() if not value]
    assert unset == ["prompt_logprobs"]  # A completion sets it with `echo`.
    assert stop == ("end",)


@pytest.mark.parametrize("value", [{"a": {"b": 1}}, {"a": [1]}, [{"a": 1}], [[1]], 2**63])
def test_custom_params_go_no_deeper(value):
    assert fault(custom_params={"opts": value}).param == "custom_params.opts"
