"""Released names that today's code does not use, or calls otherwise. See `alias_table.py`."""

import json
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request

from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.client.preflight import review_on_cluster, setting_fault, source_fault
from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import SettingError
from guiderail.deployments.engine.speculation.selection import speculation
from guiderail.deployments.ingress.contract import Pipeline
from guiderail.deployments.ingress.http import app, bodies, stored_responses
from guiderail.deployments.ingress.http.response_store import ResponseStore
from guiderail.deployments.ingress.routing.replica_order import much_busier, tie_rank
from guiderail.deployments.messages import EngineRequest
from guiderail.deployments.settings import Device, EngineSettings, FrontSettings
from guiderail.parsers.conversation import Conversation
from guiderail.parsers.dialects.anthropic import decoder as anthropic
from guiderail.parsers.dialects.chat import decoder as chat
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import to_json
from guiderail.parsers.ebnf import Rules
from guiderail.parsers.schema.characters import Characters
from guiderail.parsers.schema.counted_strings import counted_rest
from guiderail.parsers.schema.json_strings import json_quoting

T = TypeVar("T")


def check_models(config: Config, device: Device) -> None:
    for name, model in config.models.items():
        if fault := setting_fault(model, device):
            raise SettingError(("models", name, *fault.key), fault.message)


def check_sources(config: Config, device: Device) -> None:
    for name, model in config.models.items():
        if fault := source_fault(model):
            raise SettingError(("models", name, "source"), fault)
    check_models(config, device)


def check_on_cluster(dashboard: Dashboard, config: Config) -> Device:
    review = review_on_cluster(dashboard, config)
    for key, message, _ in filter(lambda finding: finding.is_error, review.findings):
        raise SettingError(key, message)
    return review.device


async def engine_input(llm: Any, request: EngineRequest) -> dict[str, Any]:
    from guiderail.deployments.engine.vllm_request import packed_input  # It imports vLLM.

    prompt = await packed_input(llm, request)
    return prompt | {"prompt_token_ids": list(prompt["prompt_token_ids"])}


def declared_tools(conversation: Conversation) -> list[Json]:
    """The request's own and its first system messages', or else the first that come later."""
    tools = [tool for tool in conversation.tools if not tool.deferred]
    begun = False
    for message in conversation.messages:
        begun = begun or message.role != "system"
        if begun and tools:
            break
        tools += message.tools
    return [json.loads(tool.declaration) for tool in {tool.name: tool for tool in tools}.values()]


def xgrammar_misreads(subschema: dict[str, Any]) -> bool:
    """Whether xgrammar's own converter may get a subschema wrong."""
    return bool(subschema.keys() - {"type", "title", "description"})


def counted_string(
    rules: Rules, characters: Characters, least: int, most: int | None, before: str | None
) -> str | None:
    """A string with its quotes; None if none fits. `before` is what may come after it."""
    rest = counted_rest(rules, json_quoting(rules, before), characters, least, most)
    return rest and f'"\\"" {rest}'


# Nothing is sealed any more, so `seal` and `seals` have nothing to choose.


def create_app(
    pipeline: Pipeline,
    settings: Callable[[], FrontSettings],
    *,
    behind_serve: bool = True,
    seals: bool = False,
) -> FastAPI:
    return app.create_app(pipeline, settings, behind_serve=behind_serve)


async def decode_sized_body(
    request: Request, decode: Callable[[Json], T], seal: object = None
) -> tuple[T, int]:
    body = await bodies.receive(request)
    return await bodies.by_size(body.size, lambda: decode(body.json())), body.size


async def decode_body(request: Request, decode: Callable[[Json], T], seal: object = None) -> T:
    return (await decode_sized_body(request, decode))[0]


class StoredResponses(stored_responses.StoredResponses):
    def __init__(self, store: ResponseStore, owner: str, seals: bool = False) -> None:
        super().__init__(store, owner)

    async def decode(self, request: Any, body_size: int) -> bodies.Packed:  # type: ignore[override]
        return await super().decode(bodies.Body([to_json(request)], body_size, False))


class _InReleasedOrder(msgspec.StructMeta):
    """Stands for its base, whose fields now come in another order."""

    order: str

    def __call__(cls, *values: object, **named: object) -> Any:
        return cls.__bases__[0](**dict(zip(cls.order.split(), values, strict=False)), **named)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__bases__[0])


class ChatPart(chat.ChatPart, metaclass=_InReleasedOrder):
    order = "type text image_url refusal thinking reasoning signature"


class ContentBlock(anthropic.ContentBlock, metaclass=_InReleasedOrder):
    order = (
        "type text source title context thinking signature id name input tool_use_id content "
        "is_error tool_name"
    )


def order_replicas(
    loads: Mapping[str, int], affinity: str | None, avoid: Collection[str]
) -> list[str]:
    too_busy = much_busier(load for replica, load in loads.items() if replica not in avoid)

    def rank(replica: str) -> tuple[bool, int, bytes]:
        if affinity is None:
            return replica in avoid, loads[replica], random.randbytes(4)
        return replica in avoid, *tie_rank(replica, loads[replica], affinity, too_busy)

    return sorted(loads, key=rank)


def speculative_config(settings: EngineSettings, device: Device) -> dict[str, Any] | None:
    return speculation(settings, device).config


def start_at_zero(counter: Any, **tags: str) -> None:
    """For a counter of Ray's, whose `inc` refuses 0."""
    counter._record(0, tags=tags)
