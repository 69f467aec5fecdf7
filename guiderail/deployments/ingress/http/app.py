"""The ingress's routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, NoReturn, TypedDict

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from guiderail import versions
from guiderail.deployments.ingress.contract import Feedback, Pipeline, Troubles
from guiderail.deployments.ingress.http.addressee import addressee, without_history
from guiderail.deployments.ingress.http.background_responses import BackgroundResponses
from guiderail.deployments.ingress.http.bodies import (
    Body,
    Packed,
    by_size,
    packed,
    receive,
    to_detokenize,
    to_tokenize,
)
from guiderail.deployments.ingress.http.gate import Cors, Gate, json_response, visitor
from guiderail.deployments.ingress.http.intake import Intake
from guiderail.deployments.ingress.http.keys import KeyRing
from guiderail.deployments.ingress.http.openapi import Operation, openapi_page
from guiderail.deployments.ingress.http.reply import Reply
from guiderail.deployments.ingress.http.stored_responses import StoredResponses
from guiderail.deployments.ingress.http.token_replies import Spell, text_reply, tokens_reply
from guiderail.deployments.ingress.routing.arms import served_name
from guiderail.deployments.ingress.tenants.rights import readable, status_for
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import RequestError
from guiderail.parsers.dialects import tokenizing
from guiderail.parsers.dialects.anthropic.decoder import (
    MessagesRequest,
    decode_message_to_answer,
    decode_messages,
)
from guiderail.parsers.dialects.anthropic.encoder import AnswerMessage, TokenCount
from guiderail.parsers.dialects.chat.decoder import ChatRequest, decode_chat
from guiderail.parsers.dialects.chat.encoder import ChatCompletion
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.completions import Completion, CompletionRequest, decode_completion
from guiderail.parsers.dialects.encoding import Decoded
from guiderail.parsers.dialects.fields import invalid, read, read_body
from guiderail.parsers.dialects.models import ModelCard, ModelList, model_card
from guiderail.parsers.dialects.responses import side_routes
from guiderail.parsers.dialects.responses.background import RetrieveQuery
from guiderail.parsers.dialects.responses.decoder import ResponsesRequest
from guiderail.parsers.dialects.responses.encoder import ResponseObject

_operations: list[Operation] = []
_page = cache(partial(openapi_page, _operations))


class Health(Troubles):
    status: Literal["ok", "unavailable"]
    missing_models: list[str]


class Live(TypedDict):
    status: Literal["ok"]


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class Scored(TypedDict):
    object: Literal["feedback"]
    score: float


def create_app(
    pipeline: Pipeline,
    settings: Callable[[], FrontSettings],
    *,
    behind_serve: bool = True,
    background: BackgroundResponses | None = None,
) -> FastAPI:
    """Neither the pipeline nor the settings are touched before the first request.

    Routes read their own bodies, so that large ones are decoded off the event loop.
    """
    app = FastAPI(
        openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _to_the_gate}
    )
    background = background or BackgroundResponses(pipeline, settings)
    endpoints = _Endpoints(pipeline, settings, background)
    for operation in _operations:
        app.add_route(operation.path, partial(operation.endpoint, endpoints), [operation.method])
    app.add_route("/openapi.json", _openapi)
    app.add_middleware(Intake)
    app.add_middleware(Gate, KeyRing(settings), behind_serve, pipeline.release)
    app.add_middleware(Cors, settings)
    return app


async def _to_the_gate(request: Request, error: Exception) -> NoReturn:
    raise error


async def _openapi(request: Request) -> Response:
    return json_response(_page())


def _feedback(body: Body) -> Feedback:
    return read_body(body.json(), Feedback, {})


def _route(method: str, path: str, response: Any, body: Any = None, streams: bool = False) -> Any:
    """Serves a method of `_Endpoints`, and lists it on the OpenAPI page."""

    def register(endpoint: Callable[..., Any]) -> Any:
        _operations.append(Operation(method, path, endpoint, response, body, streams))
        return endpoint

    return register


@dataclass
class _Endpoints:
    _pipeline: Pipeline
    _settings: Callable[[], FrontSettings]
    _background: BackgroundResponses
    _created: int = field(default_factory=lambda: int(time.time()))

    @_route("POST", "/v1/chat/completions", ChatCompletion, ChatRequest, streams=True)
    async def chat(self, request: Request) -> Response:
        """The next turn of a conversation, in OpenAI's Chat Completions API."""
        return await self._generate(request, decode_chat)

    @_route("POST", "/v1/responses", ResponseObject, ResponsesRequest, streams=True)
    async def respond(self, request: Request) -> Response:
        """The next turn of a conversation, in OpenAI's Responses API."""
        stored = self._stored(request)
        async with self._decoding(request, without_history) as body:
            asked = await stored.read(body)
        if asked.in_background:
            return await self._background.begin(visitor(request.scope), asked, body)
        return self._reply(request, stored.saving(asked))

    @_route("POST", "/v1/responses/compact", side_routes.CompactedResponse, ResponsesRequest)
    async def compact(self, request: Request) -> Response:
        """A summary that takes the place of a conversation in later requests."""
        async with self._decoding(request, without_history) as body:
            asked = await self._stored(request).decode(body, side_routes.asking_to_compact)
        return self._reply(request, asked, side_routes.compacted)

    @_route("POST", "/v1/responses/input_tokens", side_routes.InputTokens, ResponsesRequest)
    async def input_tokens(self, request: Request) -> Response:
        """The length of the prompt that a Responses request gives."""
        named = partial(tokenizing.with_model, served=self._names(request))
        asked = await self._stored(request).decode(await receive(request), named)
        count = await self._count(request, asked)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    @_route("GET", "/v1/responses/{id}/input_items", side_routes.ItemList)
    async def input_items(self, request: Request) -> Response:
        """What a stored response was given, with earlier turns. Takes after, limit and order."""
        query = read(dict(request.query_params), side_routes.ItemQuery)
        page = await self._stored(request).input_items(request.path_params["id"], query)
        return Response(page, media_type="application/json")

    @_route("GET", "/v1/responses/{id}", ResponseObject, streams=True)
    async def get_response(self, request: Request) -> Response:
        """A response that this API key stored. A background one takes stream and starting_after."""
        response_id = request.path_params["id"]
        query = read(dict(request.query_params), RetrieveQuery)
        if query.stream:
            start = 0 if query.starting_after is None else query.starting_after + 1
            return await self._background.follow(visitor(request.scope), response_id, start)
        if query.starting_after is not None:
            raise invalid("starting_after", "needs stream=true")
        stored = await self._stored(request).fetch(response_id)
        return Response(stored, media_type="application/json")

    @_route("POST", "/v1/responses/{id}/cancel", ResponseObject)
    async def cancel_response(self, request: Request) -> Response:
        """Ends a background response. One that has ended is given as it is."""
        owner, response_id = visitor(request.scope).owner, request.path_params["id"]
        stored = await self._background.cancel(owner, response_id)
        return Response(stored, media_type="application/json")

    @_route("DELETE", "/v1/responses/{id}", Deleted)
    async def delete_response(self, request: Request) -> Response:
        """Forgets a response that this API key stored."""
        response_id = request.path_params["id"]
        await self._stored(request).delete(response_id)
        return json_response(Deleted(id=response_id, object="response", deleted=True))

    @_route("POST", "/v1/messages", AnswerMessage, MessagesRequest, streams=True)
    async def message(self, request: Request) -> Response:
        """The next turn of a conversation, in Anthropic's Messages API."""
        return await self._generate(request, decode_message_to_answer)

    @_route("POST", "/v1/messages/count_tokens", TokenCount, MessagesRequest)
    async def count_tokens(self, request: Request) -> Response:
        """The length of the prompt that a Messages request gives."""
        asked = await (await receive(request)).decode(partial(packed, decode_messages))
        return json_response(TokenCount(input_tokens=await self._count(request, asked)))

    @_route("POST", "/v1/completions", Completion, CompletionRequest, streams=True)
    async def complete(self, request: Request) -> Response:
        """Goes on from text or token ids."""
        return await self._generate(request, decode_completion)

    @_route("POST", "/tokenize", tokenizing.TokenizeResponse, tokenizing.TokenizeRequest)
    async def tokenize(self, request: Request) -> Response:
        """The token ids of a text, or of the prompt that a chat request gives."""
        served, caller = self._names(request), visitor(request.scope).caller
        body = await receive(request)
        model, prompt, spelled = await body.decode(partial(to_tokenize, served))
        tokenized = await self._pipeline.tokenize(model, prompt, caller)
        spell = self._spell(request, model) if spelled else None
        return await tokens_reply(tokenized, spell)

    @_route("POST", "/detokenize", tokenizing.DetokenizeResponse, tokenizing.DetokenizeRequest)
    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        model, token_ids = await (await receive(request)).decode(to_detokenize)
        model = tokenizing.model_or_only(model, self._names(request))
        return await text_reply(token_ids, self._spell(request, model))

    @_route("GET", "/v1/models", ModelList)
    async def list_models(self, request: Request) -> Response:
        """The models and routes that a request may name."""
        cards = [await self._card(name) for name in self._names(request)]
        return json_response(ModelList(object="list", data=cards, has_more=False))

    @_route("GET", "/v1/models/{model:path}", ModelCard)
    async def get_model(self, request: Request) -> Response:
        """One model, route or alias."""
        name, tenant = request.path_params["model"], visitor(request.scope).caller.tenant
        if tenant:
            served_name(self._settings(), name, tenant)
        return json_response(await self._card(name))

    @_route("GET", "/status", Json)
    async def status(self, request: Request) -> Response:
        """Load, arms and the grammar cache, over the whole cluster."""
        status, caller = await self._pipeline.status(), visitor(request.scope).caller
        return json_response(status_for(status, self._settings(), caller))

    @_route("GET", "/usage", Json)
    async def usage(self, request: Request) -> Response:
        """Requests and tokens by model, of each tenant that this API key may read."""
        usage, caller = await self._pipeline.usage(), visitor(request.scope).caller
        return json_response(usage | {"tenants": readable(usage["tenants"], caller)})

    @_route("POST", "/v1/feedback", Scored, Feedback)
    async def feedback(self, request: Request) -> Response:
        """Scores a request or a conversation of this API key's tenant, from 0 to 1."""
        given = await (await receive(request)).decode(_feedback)
        await self._pipeline.records.score(given, visitor(request.scope).caller)
        return json_response(Scored(object="feedback", score=given.score))

    @_route("GET", "/records/{id:path}", Json)
    async def explain(self, request: Request) -> Response:
        """A request's record, by its id or its response's. An admin may choose with tenant."""
        given_id, tenant = request.path_params["id"], request.query_params.get("tenant")
        caller = visitor(request.scope).caller
        return json_response(await self._pipeline.records.explain(given_id, caller, tenant))

    @_route("GET", "/compare/{route:path}", Json)
    async def compare(self, request: Request) -> Response:
        """A route's arms with intervals, and the winner if there is one."""
        route, caller = request.path_params["route"], visitor(request.scope).caller
        return json_response(await self._pipeline.records.compare(route, caller))

    @_route("GET", "/version", dict[str, str | None])
    async def version(self, request: Request) -> Response:
        """Guiderail's, vLLM's, Ray's and xgrammar's, on this node."""
        return json_response(await asyncio.to_thread(versions))

    @_route("GET", "/health", Health)
    async def health(self, request: Request) -> Response:
        """Whether every model has its least number of replicas, and what else is wrong."""
        missing = await self._pipeline.missing_models()
        health = Health(status="unavailable" if missing else "ok", missing_models=missing)
        return json_response({**health, **self._pipeline.troubles()}, 503 if missing else 200)

    @_route("GET", "/live", Live)
    async def live(self, request: Request) -> Response:
        """Whether this ingress answers, whatever the state of the engines."""
        return json_response(Live(status="ok"))

    async def _generate(self, request: Request, decode: Callable[[Json], Decoded]) -> Response:
        async with self._decoding(request, decode) as body:
            return self._reply(request, await body.decode(partial(packed, decode)))

    @asynccontextmanager
    async def _decoding(
        self, request: Request, decode: Callable[[Json], Decoded]
    ) -> AsyncIterator[Body]:
        """A body that is refused inside counts for its arm, unless it is huge."""
        body = await receive(request)
        try:
            yield body
        except RequestError:
            find = partial(addressee, decode, body)
            if not body.huge and (found := await by_size(body.size, find)):
                self._pipeline.address(found, visitor(request.scope).caller)
            raise

    def _names(self, request: Request) -> list[str]:
        tenant = self._settings().tenant(visitor(request.scope).caller.tenant)
        return tenant.among(self._pipeline.model_names())

    async def _card(self, name: str) -> ModelCard:
        return model_card(name, self._created, await self._pipeline.context(name))

    async def _count(self, request: Request, asked: Packed) -> int:
        model, (prompt,) = asked.generation.model, asked.generation.prompts
        tokenized = await self._pipeline.tokenize(model, prompt, visitor(request.scope).caller)
        return len(tokenized.token_ids)

    def _spell(self, request: Request, model: str) -> Spell:
        caller = visitor(request.scope).caller
        return lambda token_ids: self._pipeline.token_bytes(model, token_ids, caller)

    def _stored(self, request: Request) -> StoredResponses:
        return self._background.stored(visitor(request.scope).owner)

    def _reply(
        self, request: Request, asked: Packed, reshape: Callable[[Any], object] = dict
    ) -> Response:
        caller = visitor(request.scope).caller
        return Reply(self._pipeline, asked, caller, self._settings().slow_reader_timeout_s, reshape)
