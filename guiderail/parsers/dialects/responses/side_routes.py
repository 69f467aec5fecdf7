"""The routes beside `POST /v1/responses`: compacting, counting, and listing a response's input."""

from typing import Annotated, Literal, TypedDict

import msgspec

from guiderail.errors import RequestError
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.fields import invalid, quoted, required, unsupported
from guiderail.parsers.dialects.responses.encoder import ResponseObject, ResponseUsage


class CompactedResponse(TypedDict):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: list[Json]
    usage: ResponseUsage


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class ItemQuery(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ItemList(TypedDict):
    object: Literal["list"]
    data: list[Json]
    first_id: str | None
    last_id: str | None
    has_more: bool


def asking_to_compact(body: Json) -> Json:
    """The request whose one output item stands for this one's whole conversation."""
    if body.get("background"):
        raise unsupported("background")
    items = body.get("input")
    if not body.get("previous_response_id"):
        required(items or None, "input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if isinstance(items, list | None):
        items = [*(items or ()), {"type": "compaction_trigger"}]
    return body | {"input": items, "stream": False, "store": False}


def compacted(response: ResponseObject) -> CompactedResponse:
    if not response["output"]:
        message = "The model wrote no summary, so the conversation is not compacted."
        raise RequestError(message, code="no_summary", status=422)
    return {
        "id": response["id"],
        "object": "response.compaction",
        "created_at": response["created_at"],
        "output": response["output"],
        "usage": response["usage"],
    }


def item_page(items: list[Json], query: ItemQuery) -> ItemList:
    """An item with no id, or with one that is taken, is named by its place."""
    named: dict[str, Json] = {}
    for place, item in enumerate(items):
        own = item.get("id")
        named[own if own and own not in named else f"item_{place}"] = item
    ids = list(named) if query.order == "asc" else list(reversed(named))
    if query.after and query.after not in named:
        raise invalid("after", f"names {quoted(query.after)}, which is not among the items")
    rest = ids[ids.index(query.after) + 1 :] if query.after else ids
    page = rest[: query.limit]
    return {
        "object": "list",
        "data": [_in_full(named[item_id]) | {"id": item_id} for item_id in page],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": len(rest) > len(page),
    }


def _in_full(item: Json) -> Json:
    """With what a request may leave out and a response may not."""
    item = {"type": "message", "status": "completed"} | item
    if item["type"] == "message":
        content = item.get("content") or []
        parts = [{"text": content}] if isinstance(content, str) else content
        written = {"type": "output_text", "annotations": [], "logprobs": []}
        usual = written if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [usual | part for part in parts]
    return item
