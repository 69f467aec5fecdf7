"""The most that one request may hold. `docs/limits.md` lists these for clients.

Each is above what an agent conversation of a million tokens needs.
"""

from guiderail.errors import RequestError

MIB = 1 << 20

HEADERS_S = 10
BODY_BYTES = 128 * MIB
HUGE_BYTES = 8 * MIB
"""No limit, but the size past which a copy on an event loop would hold up its streams."""
BODY_PAUSE_S = 30
BODY_BYTES_A_S = 16 << 10
"""A body may fall `BODY_PAUSE_S` behind this rate, and saves up no more than that."""
HELD_BYTES = 1024 * MIB
"""The bodies of all the requests that one ingress has under way."""
HELD_HUGE_BYTES = 768 * MIB
"""Past this only ordinary bodies are taken."""
NESTING = 128
JSON_VALUES = 4_000_000
JSON_CONTAINERS = 1_000_000

MESSAGES = 50_000
TOOLS = 2048
NAME_CHARACTERS = 1024

N = 32
CHOICES = 256
"""Prompts times `n`."""
BYTES_OF_ALL_CHOICES = 256 * MIB
"""Each choice carries its own copy of the prompt's ids and images to an engine."""
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
# vLLM's GPU sampler has tables of these sizes, and a longer list raises in the middle of a step.
STOP_TOKEN_IDS = 128
LOGIT_BIASES = 1024
TOP_LOGPROBS = 20
CUSTOM_VALUES = 4096
CONSTRAINT_CHARACTERS = 8 * MIB
"""Without a JSON schema's annotations. Compiling this much would take minutes."""

IMAGES = 512
IMAGE_BYTES = 20 * MIB
IMAGE_PIXELS = 64_000_000
ALL_IMAGE_PIXELS = 500_000_000
"""A small file can unpack to gigabytes, and an engine holds all of a request's images at once."""

RECORD_EXPIRY_S = 86_400
KEPT_RECORDS = 20_000
"""Of each owner, and as many conversations."""
WAITING_RECORDS = 10_000
"""At an ingress, while Redis does not take them."""
SCORED_REQUESTS = 1000
"""Of one conversation."""
TALLY_EXPIRY_S = 7_776_000

BACKGROUND_RESPONSES = 1024
BACKGROUND_BYTES = 1024 * MIB
"""At one ingress, at once. Each keeps its request, with the conversation that it refers to."""
BACKGROUND_TAKEOVERS = 5
"""In a row, with nothing more stored. The response may be what ends its ingresses."""


def enforce(count: int, limit: int, what: str, param: str | None, *, status: int = 400) -> None:
    if count > limit:
        raise RequestError(
            f"{param or 'The request body'} is over the limit of {limit:,} {what}.",
            param=param,
            code="limit_exceeded",
            status=status,
        )
