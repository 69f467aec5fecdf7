"""The mixed load. Each case is greedy, and returns all of its answer that must not change."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import NamedTuple

from benchmarks.chaos.client import BROKEN, Client, Failed
from benchmarks.load import Body, chat
from tests.support.traffic import function, numbered_list

_CHAT, _RESPONSES = "/v1/chat/completions", "/v1/responses"
_ROWS = numbered_list(50)
_TOKENS = 500
_ENDS = ("response.completed", "response.incomplete")


class Case(NamedTuple):
    name: str
    ask: Callable[[Client], Awaitable[object]]
    is_long: bool = True
    """A long one is under way when a fault strikes. The short ones come and go throughout."""
    needs_a_store: bool = False
    outlives_its_ingress: bool = False


async def _streamed(body: Body, client: Client) -> object:
    pieces, finish, tokens = [], None, None
    async for chunk in client.stream(_CHAT, body | {"stream_options": {"include_usage": True}}):
        tokens = (chunk.get("usage") or {}).get("completion_tokens")
        for choice in chunk["choices"]:
            delta, finish = choice["delta"], choice.get("finish_reason")
            pieces.append(delta.get("content"))
            for call in delta.get("tool_calls") or ():
                pieces += call["function"].get("name"), call["function"].get("arguments")
    if tokens is None:
        raise Failed("the stream ended early")
    return "".join(filter(None, pieces)), finish, tokens


async def _whole(body: Body, client: Client) -> object:
    (choice,) = (await client.whole(_CHAT, body))["choices"]
    return choice["message"]["content"], choice["finish_reason"]


def with_unseen_grammar(tokens: int) -> Body:
    """The same language each time, under a name that no cache holds."""
    rule = f"r{uuid.uuid4().hex}"
    grammar = f'root ::= "Tide: " {rule}\n{rule} ::= [a-z]{{12}}'
    return chat("Go.", structured_outputs={"grammar": grammar}, max_tokens=tokens)


async def _unseen_grammar(client: Client) -> object:
    return await _whole(with_unseen_grammar(30), client)


def _response(text: str, tokens: int, **fields: object) -> Body:
    return {"input": text, "temperature": 0, "max_output_tokens": tokens} | fields


def _output(response: Body) -> object:
    items = [
        (item["type"], item.get("arguments"), [part["text"] for part in item.get("content") or ()])
        for item in response["output"]
    ]
    return items, response["status"], response["usage"]["output_tokens"]


async def _stored(tokens: int, client: Client) -> object:
    """A response that is streamed, then fetched, then continued."""
    unstored_since = None
    while True:
        events = [one async for one in client.stream(_RESPONSES, _response("Tell.", tokens))]
        first = _ended(events)
        if first["store"]:
            break
        unstored_since = unstored_since or time.monotonic()
        await client.before_asking_again("store: false", unstored_since)
    fetched = await client.whole(f"{_RESPONSES}/{first['id']}")
    second = await client.whole(_RESPONSES, _response("More.", 8, previous_response_id=first["id"]))
    return _deltas(events), *map(_output, (first, fetched, second)), second["usage"]["input_tokens"]


async def _background(body: Body, client: Client) -> object:
    events = [one async for one in _followed(body | {"background": True}, client)]
    is_in_order = [event["sequence_number"] for event in events] == list(range(len(events)))
    fetched = await client.whole(f"{_RESPONSES}/{_ended(events)['id']}")
    return _deltas(events), is_in_order, _output(_ended(events)), _output(fetched)


async def _followed(body: Body, client: Client) -> AsyncIterator[Body]:
    """After a broken connection it asks for the rest."""
    path, asked, response_id = _RESPONSES, body, None
    for attempt in itertools.count():
        try:
            async for event in client.stream(path, asked):
                response_id = response_id or event["response"]["id"]
                rest = f"stream=true&starting_after={event['sequence_number']}"
                path, asked = f"{_RESPONSES}/{response_id}?{rest}", None
                yield event
                if event["type"] in _ENDS:
                    return
            raise Failed("the stream ended early")
        except BROKEN:
            if attempt == 3:
                raise
            client.asked_again = True


def _ended(events: list[Body]) -> Body:
    if not events or events[-1]["type"] not in _ENDS:
        raise Failed("the stream ended early")
    return dict(events[-1]["response"])


def _deltas(events: list[Body]) -> str:
    return "".join(event["delta"] for event in events if event["type"].endswith(".delta"))


def _cases() -> list[Case]:
    schema = {"type": "json_schema", "json_schema": {"name": "rows", "schema": _ROWS}}
    one_call = {"tool_choice": "required", "parallel_tool_calls": False}
    kinds = {
        "plain": {"ignore_eos": True},
        "call": {"tools": [function("log", _ROWS)], **one_call},
        "schema": {"response_format": schema},
    }
    tool = {"type": "function", "name": "log", "parameters": _ROWS}
    in_background = {
        "text": _response("Tell at length.", _TOKENS),
        "call": _response("Log the rows.", _TOKENS, tools=[tool], **one_call),
    }
    return [
        *(
            Case(f"{kind} {text}", partial(_streamed, chat(text, max_tokens=_TOKENS, **fields)))
            for kind, fields in kinds.items()
            for text in ("Ebb.", "Flow.")
        ),
        Case("stored", partial(_stored, _TOKENS), needs_a_store=True),
        *(
            Case(f"background {kind}", partial(_background, body), True, True, True)
            for kind, body in in_background.items()
        ),
        Case("short", partial(_whole, chat("Hello.", max_tokens=8)), is_long=False),
        Case("unseen grammar", _unseen_grammar, is_long=False),
        Case("short stored", partial(_stored, 8), is_long=False, needs_a_store=True),
    ]


CASES = _cases()
