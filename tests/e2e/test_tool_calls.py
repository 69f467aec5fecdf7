"""The product's promise, through the `openai` SDK, for every family."""

import json

import jsonschema
import openai
import pytest
import redis

from tests.support.traffic import NO_THINKING, function

TIDES = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Brest", "Cork"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "units": {
            "type": "object",
            "properties": {"metric": {"type": "boolean"}},
            "required": ["metric"],
            "additionalProperties": False,
        },
    },
    "required": ["port", "days", "units"],
    "additionalProperties": False,
}
FORCED = {
    "messages": [{"role": "user", "content": "Tides in Brest for 2 days, in metres?"}],
    "tools": [function("tide_table", TIDES)],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "max_tokens": 300,
    "seed": 1,
}
JSON_ANSWER = {"type": "json_schema", "json_schema": {"name": "tides", "schema": TIDES}}
MODELS = ["smollm2", "tiny-glm", "tiny-k3"]
THINKERS = MODELS[1:]


@pytest.fixture(scope="module")
def completions(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=cluster.api_key, max_retries=0) as sdk:
        yield sdk.chat.completions


def grammar_keys(cluster, constraint_type):
    with redis.Redis.from_url(cluster.redis_url) as store:
        return store.keys(f"guiderail:grammar:{constraint_type}:*")


@pytest.mark.parametrize("model", MODELS)
def test_a_streamed_call_fits_its_schema(cluster, completions, model):
    chunks = list(completions.create(model=model, stream=True, extra_body=NO_THINKING, **FORCED))
    first, *rest = [call for one in chunks for call in one.choices[0].delta.tool_calls or []]
    assert first.id and first.function.name == "tide_table"
    assert len(rest) > 1, "arguments arrive as they are written"
    arguments = "".join(call.function.arguments or "" for call in (first, *rest))
    jsonschema.validate(json.loads(arguments), TIDES)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert not any(chunk.choices[0].delta.content for chunk in chunks)
    assert grammar_keys(cluster, "full_assistant_ebnf")


@pytest.mark.parametrize("model", MODELS)
def test_a_json_answer_fits_its_schema(cluster, completions, model):
    response = completions.create(
        model=model,
        messages=FORCED["messages"],
        response_format=JSON_ANSWER,
        max_tokens=400,
        seed=1,
        extra_body=NO_THINKING,
    )
    assert response.choices[0].finish_reason == "stop"
    jsonschema.validate(json.loads(response.choices[0].message.content), TIDES)
    assert grammar_keys(cluster, "json_schema")


@pytest.mark.parametrize("budget", [0, 12])
@pytest.mark.parametrize("model", THINKERS)
def test_a_turn_goes_on_under_its_grammar_after_the_thinking_budget(completions, model, budget):
    response = completions.create(
        model=model, extra_body={"thinking_token_budget": budget}, **FORCED
    )
    message = response.choices[0].message
    assert response.usage.completion_tokens_details.reasoning_tokens == budget
    assert bool(getattr(message, "reasoning_content", None)) == bool(budget)
    jsonschema.validate(json.loads(message.tool_calls[0].function.arguments), TIDES)


@pytest.mark.parametrize("model", THINKERS)
def test_a_clients_constraint_binds_the_answer_after_free_reasoning(completions, model):
    response = completions.create(
        model=model,
        messages=FORCED["messages"],
        max_tokens=100,
        seed=1,
        extra_body={"regex": "(high|low) tide", "thinking_token_budget": 8},
    )
    assert response.choices[0].message.reasoning_content
    assert response.choices[0].message.content in ("high tide", "low tide")


def test_a_models_ceiling_caps_the_budget(completions):
    asked = {"thinking_token_budget": 5000}
    response = completions.create(model="tiny-k3", extra_body=asked, **FORCED | {"max_tokens": 500})
    assert response.usage.completion_tokens_details.reasoning_tokens == 200
    assert response.choices[0].finish_reason == "tool_calls"
