"""Whom a body that was refused was meant for, so that its refusal counts for the right arm."""

import secrets
from collections.abc import Callable
from contextlib import suppress

from guiderail.deployments.ingress.contract import Addressee
from guiderail.deployments.ingress.http.bodies import Body, short
from guiderail.deployments.ingress.routing.arms import opening
from guiderail.errors import RequestError
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import Decoded
from guiderail.parsers.dialects.responses.decoder import decode_responses, read_responses_request

_NAMES = ("model", "user", "safety_identifier", "metadata", "prompt_cache_key")
_PROMPTS = ("system", "messages", "instructions", "input", "prompt")
_ANY_PROMPT = {"messages": [{"role": "user", "content": "."}], "input": ".", "prompt": "."}


def addressee(decode: Callable[[Json], Decoded], body: Body) -> Addressee | None:
    """Decodes ever less of it. Without a prompt that reads, it is a conversation of its own."""
    try:
        sent = body.json()
    except RequestError:
        return None
    for fields in ((*_NAMES, *_PROMPTS), _NAMES, _NAMES[:1]):
        has_prompt = "prompt" in fields
        kept = {name: sent[name] for name in fields if name in sent} | {"max_tokens": 1}
        with suppress(RequestError):
            asked = decode(kept if has_prompt else kept | _ANY_PROMPT).generation
            named = opening(asked.prompts[0]) if has_prompt else secrets.token_hex()
            return Addressee(short(asked.model), asked.user, asked.cache_key, named)
    return None


def without_history(sent: Json) -> Decoded:
    return decode_responses(read_responses_request(sent), [])
