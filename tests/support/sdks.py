"""The vendors' SDKs, pointed at a test cluster, and a tool that even random weights can finish."""

from typing import Literal

import anthropic
import httpx
import openai
import pydantic

MODELS = ["smollm2", "tiny-glm", "tiny-k3"]
QUESTION = [{"role": "user", "content": "When is high tide in Brest?"}]
PORTS = ["Brest", "Cork"]
TIDE = {
    "name": "tide_table",
    "description": "High water.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string", "enum": PORTS}},
        "required": ["port"],
        "additionalProperties": False,
    },
}
CHAT_TIDE = {"type": "function", "function": TIDE}
RESPONSES_TIDE = {"type": "function", **TIDE}
ANTHROPIC_TIDE = {
    "name": TIDE["name"],
    "description": TIDE["description"],
    "input_schema": TIDE["parameters"],
}
BRIEF_THOUGHT = {"thinking_token_budget": 3}


class Verdict(pydantic.BaseModel):
    sail: Literal["now", "later"]


def openai_client(cluster, kind=openai.OpenAI):
    return kind(base_url=f"{cluster.url}/v1", api_key=cluster.api_key, max_retries=0)


def anthropic_client(cluster):
    return anthropic.Anthropic(base_url=cluster.url, api_key=cluster.api_key, max_retries=0)


def http_client(cluster):
    """Each request has a connection of its own, so requests spread over the ingress replicas."""
    return httpx.Client(
        base_url=cluster.url,
        headers={"x-api-key": cluster.api_key},
        timeout=300,
        trust_env=False,
        limits=httpx.Limits(max_keepalive_connections=0),
    )
