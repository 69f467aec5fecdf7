"""A run's events, as the Responses API's stream events or one response."""

import itertools
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from guiderail.errors import RequestError
from guiderail.parsers.dialects.blocks import Block, BlockEncoder, BlockKind
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.custom_input import CustomInput, custom_input
from guiderail.parsers.dialects.encoding import (
    FinishDetails,
    Source,
    event_frame,
    finish_details,
    token_logprobs,
)
from guiderail.parsers.dialects.error_shapes import openai_error
from guiderail.parsers.dialects.generation import Finish, Logprob, Step
from guiderail.parsers.dialects.packed_reasoning import pack_reasoning
from guiderail.parsers.dialects.responses.client_calls import call_fields
from guiderail.parsers.dialects.responses.codex import as_full_context
from guiderail.parsers.dialects.responses.toolbox import Toolbox

Status = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]

_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


class Echo(TypedDict):
    """What a response repeats from its request."""

    instructions: str | None
    previous_response_id: str | None
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    text: Json
    reasoning: Json
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    truncation: Literal["disabled"]
    metadata: Json


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class _OwnFields(FinishDetails):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Status
    error: Json | None
    incomplete_details: Json | None
    output: list[Json]
    store: bool
    usage: NotRequired[ResponseUsage]
    background: NotRequired[bool]


class ResponseObject(_OwnFields, Echo):
    pass


Save = Callable[[ResponseObject], Awaitable[bool]]
"""Stores a finished response, and says whether it could."""


class Identity(NamedTuple):
    """All of a response that neither its request nor its tokens decide."""

    token: str
    created_at: int

    @classmethod
    def new(cls) -> "Identity":
        return cls(secrets.token_hex(16), int(time.time()))

    @property
    def response_id(self) -> str:
        return f"resp_{self.token}"


def error_fields(error: RequestError) -> Json:
    """The `error` member is what makes OpenAI's SDK raise; other clients read the rest."""
    flat = {"code": error.code, "message": error.message, "param": error.param}
    return {**flat, **openai_error(error)}


def response_holding(item_id: str) -> str | None:
    """An item's id contains its response's, so a reference to it needs no index."""
    match = _ITEM_ID.fullmatch(item_id)
    return f"resp_{match[1]}" if match else None


@dataclass
class ResponsesEncoder(BlockEncoder):
    source: Source
    _: KW_ONLY
    echo: Echo
    toolbox: Toolbox
    packs_reasoning: bool
    save: Save | None
    codex_compacts: bool = False
    background: Identity | None = None

    def __post_init__(self) -> None:
        super().__init__()
        self._token, self._created_at = self.background or Identity.new()
        self.response_id = f"resp_{self._token}"
        self._final: ResponseObject | None = None
        self._sequence = itertools.count()
        self._custom_input: CustomInput | None = None

    def opening(self) -> bytes:
        response = self._response("queued" if self.background else "in_progress")
        created = self._event("response.created", response=response)
        return created + self._event(f"response.{response['status']}", response=response)

    def queued(self) -> ResponseObject:
        return self._response("queued")

    def beginning(self) -> bytes:
        """Follows the opening of a background response, once an engine has admitted it."""
        return self._event("response.in_progress", response=self._response("in_progress"))

    async def commit(self) -> None:
        if self.save and not await self.save(self.whole()):
            self.whole()["store"] = False

    def closing(self) -> bytes:
        response: Json = dict(self.whole())
        if self.codex_compacts and self._finish and self._finish.context_full:
            response = as_full_context(response)
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: RequestError) -> bytes:
        response = self._response("failed")
        response["error"] = {"code": "server_error", "message": error.message}
        response["store"] = False
        first = self._event("error", **error_fields(error))
        return first + self._event("response.failed", response=response)

    def whole(self) -> ResponseObject:
        if self._final is None:
            assert self._finish is not None
            cut = self._finish.reason == "length"
            self._final = {
                **self._response("incomplete" if cut else "completed"),
                "completed_at": None if cut else int(time.time()),
                "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
                "usage": self._usage(),
                **finish_details(self._finish),
            }
        return self._final

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> Block:
        if call_id and self.background:  # The parser of each ingress would draw another.
            call_id = f"call_{self._token[:18]}{len(self._blocks):06x}"
        return super()._begin(kind, call_id, name)

    def _opened(self, block: Block) -> bytes:
        is_custom = block.kind == "call" and self.toolbox[block.name].custom
        self._custom_input = CustomInput() if is_custom else None
        item = self._item(block, "in_progress")
        added = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return added
        return added + self._about(block, "content_part.added", content_index=0, part=_part(block))

    def _grew(self, block: Block, text: str, logprobs: list[Logprob]) -> bytes:
        if block.kind == "text":
            odds = token_logprobs(logprobs)
            return self._about(
                block, "output_text.delta", content_index=0, delta=text, logprobs=odds
            )
        if block.kind == "reasoning":
            return self._about(block, "reasoning_text.delta", content_index=0, delta=text)
        if self._custom_input:
            return self._input_delta(block, self._custom_input.feed(text))
        if self.toolbox[block.name].own_item:
            return b""
        return self._about(block, "function_call_arguments.delta", delta=text)

    def _closed(self, block: Block) -> bytes:
        item = self._item(block, _status(block))
        if self._custom_input:
            frames = self._input_delta(block, self._custom_input.finish(complete=block.complete))
            frames += self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call" and self.toolbox[block.name].own_item:
            frames = b""
        elif block.kind == "call":
            frames = self._about(
                block, "function_call_arguments.done", name=item["name"], arguments=block.text
            )
        else:
            part = item["content"][0]
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            frames = self._about(block, f"{part['type']}.done", content_index=0, **said)
            frames += self._about(block, "content_part.done", content_index=0, part=part)
        done = self._event("response.output_item.done", output_index=block.index, item=item)
        return frames + done

    def _input_delta(self, block: Block, text: str) -> bytes:
        return self._about(block, "custom_tool_call_input.delta", delta=text) if text else b""

    def _about(self, block: Block, what: str, **fields: Any) -> bytes:
        return self._event(
            f"response.{what}", item_id=self._item_id(block), output_index=block.index, **fields
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        return event_frame({"type": kind, "sequence_number": next(self._sequence), **fields})

    def _item_id(self, block: Block) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._token}_{block.index}"

    def _item(self, block: Block, status: Status) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        content = [] if status == "in_progress" or block.kind == "call" else [_part(block)]
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        if block.kind == "reasoning":
            if self.packs_reasoning and content:
                item["encrypted_content"] = pack_reasoning(block.text)
            return {"type": "reasoning", **item, "summary": [], "content": content}
        tool = self.toolbox[block.name]
        item["call_id"] = block.call_id
        if tool.own_item:
            fields = call_fields(tool.name, block.text, complete=block.complete)
            if tool.name == "apply_patch" and status != "completed":
                item["status"] = "in_progress"  # Its item has no `incomplete`.
            return {"type": f"{tool.name}_call", **item, **fields}
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.custom:
            text = custom_input(block.text, complete=block.complete)
            return {"type": "custom_tool_call", **item, "input": text}
        return {"type": "function_call", **item, "arguments": block.text}

    def _output(self) -> list[Json]:
        return [self._item(block, _status(block)) for block in self._blocks]

    def _response(self, status: Status) -> ResponseObject:
        own: _OwnFields = {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "model": self.source.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._output(),
            "store": bool(self.background or self.save),
        }
        if self.background:
            own["background"] = True
        return {**own, **self.echo}

    def _usage(self) -> ResponseUsage:
        usage = self.source.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


class CompactionEncoder(ResponsesEncoder):
    """The model's answer is a summary, which goes out as one `compaction` item once it is whole."""

    def frames(self, steps: Sequence[Step]) -> bytes:
        self.absorb(steps)
        if not any(isinstance(event, Finish) for _, events in steps for event in events):
            return b""
        return b"".join(
            self._event(f"response.output_item.{what}", output_index=0, item=item)
            for item in self._output()
            for what in ("added", "done")
        )

    def _output(self) -> list[Json]:
        """Nothing without a summary, for the client would give up its history for it."""
        summary = "".join(block.text for block in self._blocks if block.kind == "text")
        if not (summary and self._finish):
            return []
        packed = pack_reasoning(summary)
        return [{"type": "compaction", "id": f"cmp_{self._token}_0", "encrypted_content": packed}]


def _status(block: Block) -> Status:
    """The API has no other way to say that a call should not be run."""
    return "completed" if block.complete and block.fits else "incomplete"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = token_logprobs(block.logprobs)
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
