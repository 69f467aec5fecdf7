"""`/tokenize` and `/detokenize`, as vLLM spells them."""

from dataclasses import dataclass
from typing import TypedDict

import msgspec

from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.chat.decoder import ChatMessage, ChatTool, decode_chat
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.completions import TokenId
from guiderail.parsers.dialects.fields import read_body, required


class TokenizeRequest(msgspec.Struct):
    """Either `prompt`, or `messages` with whatever else a chat request may hold."""

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    tools: list[ChatTool] | None = None
    chat_template_kwargs: Json | None = None
    return_token_strs: bool | None = None


class TokenizeResponse(TypedDict):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(msgspec.Struct):
    tokens: list[TokenId]
    model: str | None = None


class DetokenizeResponse(TypedDict):
    prompt: str


@dataclass(frozen=True)
class ToTokenize:
    model: str
    prompt: Conversation | PlainPrompt
    with_spellings: bool


def decode_tokenize(body: Json, served: list[str]) -> ToTokenize:
    request = read_body(body, TokenizeRequest, {})
    model = model_or_only(request.model, served)
    if request.messages is None:
        prompt: Conversation | PlainPrompt = PlainPrompt(required(request.prompt, "prompt"))
    else:
        prompt = decode_chat(body | {"model": model}).generation.prompts[0]
    return ToTokenize(model, prompt, bool(request.return_token_strs))


def decode_detokenize(body: Json) -> DetokenizeRequest:
    return read_body(body, DetokenizeRequest, {})


def with_model(body: Json, served: list[str]) -> Json:
    return body | {"model": model_or_only(body.get("model"), served)}


def model_or_only(model: str | None, served: list[str]) -> str:
    """Routes that only count or spell need no model where only one is served."""
    return required(model or (served[0] if len(served) == 1 else None), "model")
