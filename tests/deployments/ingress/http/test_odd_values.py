"""Every value of a full request, replaced by odd ones: the answer is never a fault of ours."""

import json

import pytest

from guiderail.deployments.messages import encode
from guiderail.deployments.preprocessor.preparation import unpack_prompt
from guiderail.errors import RequestError
from guiderail.parsers.dialects.anthropic.decoder import decode_message_to_answer
from guiderail.parsers.dialects.chat.decoder import decode_chat
from guiderail.parsers.dialects.client_json import parse_body
from guiderail.parsers.dialects.completions import decode_completion
from guiderail.parsers.dialects.encoding import to_json
from guiderail.parsers.dialects.error_shapes import openai_error
from guiderail.parsers.dialects.responses.decoder import (
    decode_responses,
    read_responses_request,
)
from tests.support.replayed_api import PNG

ODD = [
    None,
    True,
    -1,
    10**30,
    10**400,
    1e308,
    "",
    "nan",
    "\ud83d\0",
    [],
    [None],
    [[]],
    {},
    {"": {}},
]
URL = f"data:image/png;base64,{PNG}"
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}, "strict": True}
SHARED = {
    "model": "m",
    "user": "u",
    "temperature": 1,
    "top_k": 1,
    "seed": 1,
    "max_tokens": 9,
    "min_tokens": 1,
    "stop": ["s"],
    "stop_token_ids": [1],
    "logit_bias": {"1": 1},
    "custom_params": {"thinking_budget": 1, "a": [1]},
    "chat_template_kwargs": {"thinking": True, "a": 1},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "reasoning": {"effort": "low"},
}
CHAT = {
    "messages": [
        {"role": "system", "content": "s", "tools": [{"type": "function", "function": FUNCTION}]},
        {
            "role": "user",
            "name": "n",
            "content": [{"type": "image_url", "image_url": {"url": URL}}],
        },
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": ""}}],
        },
    ],
    "functions": [FUNCTION],
    "tool_choice": {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [FUNCTION]},
    },
    "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a"}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": URL}]},
        {"type": "reasoning", "summary": [{"text": "t"}], "encrypted_content": "guiderail.v1.A"},
        {"type": "function_call", "namespace": "n", "name": "f", "arguments": "", "call_id": "1"},
        {"type": "function_call_output", "call_id": "1", "output": "o"},
        {"type": "additional_tools", "tools": [{"type": "custom", "name": "c", "format": GRAMMAR}]},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION], "function": {}}
    ],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "custom", "name": "c"}],
    },
    "text": {"format": {"type": "json_schema", "schema": {}}},
}
IMAGE = {"type": "image", "source": {"type": "base64", "data": PNG}}
MESSAGES = {
    "system": [{"type": "text", "text": "s"}],
    "messages": [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}],
        },
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": {}, "input_examples": [{}]}],
    "tool_choice": {"type": "tool", "name": "f"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
}
COMPLETION = {"prompt": [[1], "a"], "structured_outputs": {"json": "{}"}, "echo": False}


def variants(node):
    members = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in members:
        for other in [*ODD, *(variants(value) if isinstance(value, dict | list) else ())]:
            changed = node.copy()
            changed[key] = other
            yield changed


@pytest.mark.parametrize(
    ("decode", "body"),
    [
        (decode_chat, SHARED | CHAT),
        (lambda body: decode_responses(read_responses_request(body)), SHARED | RESPONSES),
        (decode_message_to_answer, SHARED | MESSAGES),
        (decode_completion, SHARED | COMPLETION),
    ],
)
def test_a_request_is_refused_by_name_or_can_travel(decode, body):
    decode(body)
    for variant in variants(body):
        try:
            generation = decode(parse_body(json.dumps(variant).encode())).generation
        except RequestError as error:
            assert error.param, variant
            to_json(openai_error(error))
        else:
            assert unpack_prompt(encode(generation.prompts[0])) == generation.prompts[0]
            encode((generation.sampling, generation.stop, generation.user))
