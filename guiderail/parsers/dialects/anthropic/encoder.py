"""A run's events, as Anthropic's stream events or one message."""

import secrets
from typing import Any, Literal, TypedDict

from guiderail.errors import RequestError
from guiderail.parsers.dialects.blocks import Block, BlockEncoder
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import (
    FinishDetails,
    Source,
    event_frame,
    finish_details,
    parse_arguments,
)
from guiderail.parsers.dialects.error_shapes import anthropic_error
from guiderail.parsers.dialects.generation import Logprob
from guiderail.parsers.dialects.packed_reasoning import pack_reasoning

StopReason = Literal[
    "end_turn",
    "max_tokens",
    "stop_sequence",
    "tool_use",
    "model_context_window_exceeded",
    "schema_enforcement_failed",
]

# Some clients drop a thinking block whose signature is empty.
_NO_SIGNATURE = "unsigned"
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Ending(FinishDetails):
    stop_reason: StopReason | None


class AnswerMessage(Ending):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    usage: MessageUsage


class TokenCount(TypedDict):
    input_tokens: int


class MessagesEncoder(BlockEncoder):
    keep_alive = event_frame({"type": "ping"})

    def __init__(self, source: Source, *, hide_thinking: bool) -> None:
        super().__init__()
        self._source = source
        self._hide_thinking = hide_thinking
        self.response_id = self._id = "msg_" + secrets.token_hex(16)

    def opening(self) -> bytes:
        return event_frame({"type": "message_start", "message": self.whole()})

    def closing(self) -> bytes:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return event_frame(last) + event_frame({"type": "message_stop"})

    def failure(self, error: RequestError) -> bytes:
        return event_frame(dict(anthropic_error(error)))

    def whole(self) -> AnswerMessage:
        """A call that was cut off is left out: `input` has no way to say that it is partial."""
        blocks = [block for block in self._blocks if block.complete or block.kind != "call"]
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._source.model,
            "content": [self._content(block, filled=True) for block in blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _opened(self, block: Block) -> bytes:
        content = self._content(block, filled=False)
        return _block_event("content_block_start", block, content_block=content)

    def _grew(self, block: Block, text: str, logprobs: list[Logprob]) -> bytes:
        if self._hide_thinking and block.kind == "reasoning":
            return b""
        kind, name = _DELTAS[block.kind]
        return _block_event("content_block_delta", block, delta={"type": kind, name: text})

    def _closed(self, block: Block) -> bytes:
        stop = _block_event("content_block_stop", block)
        if block.kind != "reasoning":
            return stop
        delta = {"type": "signature_delta", "signature": self._signature(block)}
        return _block_event("content_block_delta", block, delta=delta) + stop

    def _content(self, block: Block, *, filled: bool) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {
                "type": "thinking",
                "thinking": "" if self._hide_thinking else block.text,
                "signature": self._signature(block) if filled else "",
            }
        arguments = parse_arguments(block.text) if filled else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _signature(self, block: Block) -> str:
        return pack_reasoning(block.text) if self._hide_thinking else _NO_SIGNATURE

    def _ending(self) -> Ending:
        finish = self._finish
        if finish is None:
            return {"stop_reason": None, "stop_sequence": None}
        reason: StopReason = "end_turn" if finish.stop_sequence is None else "stop_sequence"
        if finish.reason == "length":
            reason = "model_context_window_exceeded" if finish.context_full else "max_tokens"
        elif finish.misfits and finish.stop_sequence is None:
            reason = "schema_enforcement_failed"
        elif finish.reason == "tool_calls":
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": None, **finish_details(finish)}

    def _usage(self) -> MessageUsage:
        usage = self._source.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _block_event(kind: str, block: Block, **fields: Any) -> bytes:
    return event_frame({"type": kind, "index": block.index, **fields})
