"""Which model of a route serves a caller."""

import hashlib
import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

from guiderail.deployments import messages
from guiderail.deployments.ingress.contract import Addressee, Caller, PackedPrompt
from guiderail.deployments.settings import ServingSettings
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.fields import quoted

_PLAIN_OPENING = 256


def served_name(settings: ServingSettings, name: str, tenant: str | None = None) -> str:
    """A model or route that is not the tenant's is answered as one that does not exist."""
    served = settings.names_for(tenant)
    if (found := _named(settings, name)) is None or found not in served:
        message = f"No model is named {quoted(name)}. Served: {', '.join(served)}"
        raise RequestError(message, param="model", code="model_not_found", status=404)
    return found


def _named(settings: ServingSettings, name: str) -> str | None:
    """A model or route of that name, else the model whose alias has most of it spelled out."""
    if name in settings.models or name in settings.routes:
        return name
    matches = [
        (alias == name, len(alias.replace("*", "")), model)
        for model, one in settings.models.items()
        for alias in one.aliases
        if fnmatchcase(name, alias)
    ]
    return max(matches)[-1] if matches else None


def order_arms(route: str, weights: Mapping[str, float], caller: str) -> list[str]:
    """The caller's arm, then the arms to fall back to. An arm of weight 0 is in neither.

    Each arm draws a time from a hash, at a rate equal to its weight, and the earliest wins
    (weighted rendezvous hashing). That needs no state, and a change to one arm's weight moves
    callers only to or from that arm. The hash must never change: it keeps callers on their arms.
    """

    def drawn_time(arm: str) -> float:
        digest = hashlib.sha256(f"{route}\n{arm}\n{caller}".encode()).digest()
        uniform = (int.from_bytes(digest[:6]) + 0.5) / (1 << 48)
        return -math.log(uniform) / weights[arm]

    return sorted((arm for arm, weight in weights.items() if weight > 0), key=drawn_time)


def conversation_name(
    caller: Caller, prompt: PackedPrompt | Addressee, cache_key: str | None = None
) -> str:
    """The one name by which a conversation gets its arm, its replica and its rank there."""
    return caller.session or caller.agent_session or cache_key or prompt.opening


def opening(prompt: Conversation | PlainPrompt) -> str:
    """Names a conversation by what its later turns repeat: all up to the first user message."""
    digest = hashlib.sha256()
    if isinstance(prompt, PlainPrompt):
        digest.update(messages.encode(prompt.content[:_PLAIN_OPENING]))
        return digest.hexdigest()
    for message in prompt.messages:
        digest.update(message.role.encode())
        for part in message.content:
            digest.update(part.encode() if isinstance(part, str) else part.data)
        if message.role == "user":
            break
    return digest.hexdigest()
