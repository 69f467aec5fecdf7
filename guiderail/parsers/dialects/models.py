"""A model's entry, with the fields that OpenAI's clients read and those that Anthropic's do."""

from datetime import UTC, datetime
from typing import Literal, TypedDict


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_model_len: int | None
    """The context length as vLLM names it; null while no replica runs."""
    context_length: int | None
    max_input_tokens: int | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool


def model_card(name: str, created: int, context: int | None = None) -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "guiderail",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_model_len": context,
        "context_length": context,
        "max_input_tokens": context,
    }
