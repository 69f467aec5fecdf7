"""The stream of chunks that chat and text completions share."""

import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

import msgspec

from guiderail.errors import RequestError
from guiderail.parsers.dialects.encoding import Encoder, FoldedChoice, Source, data_frame
from guiderail.parsers.dialects.error_shapes import openai_error
from guiderail.parsers.dialects.generation import Step

DONE = b"data: [DONE]\n\n"


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class CompletionHead(TypedDict):
    id: str
    object: str
    created: int
    model: str


@dataclass
class ChunkEncoder(Encoder):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    source: Source
    options: StreamOptions | None = None

    def __post_init__(self) -> None:
        options = self.options or StreamOptions()
        self._usage_at_end = bool(options.include_usage)
        self._usage_throughout = bool(options.include_usage and options.continuous_usage_stats)
        self.response_id = self.id_prefix + secrets.token_hex(16)
        self._head: CompletionHead = {
            "id": self.response_id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": self.source.model,
        }
        self._folded: defaultdict[int, FoldedChoice] = defaultdict(FoldedChoice)

    @abstractmethod
    def step_frames(self, step: Step) -> bytes: ...

    def frames(self, steps: Sequence[Step]) -> bytes:
        return b"".join(map(self.step_frames, steps))

    def closing(self) -> bytes:
        if not self._usage_at_end:
            return DONE
        return data_frame({**self._head, "choices": [], "usage": self._usage()}) + DONE

    def failure(self, error: RequestError) -> bytes:
        return data_frame(openai_error(error)) + DONE

    def absorb(self, steps: Sequence[Step]) -> None:
        for index, events in steps:
            self._folded[index].add(events)

    def _chunk(self, choice: Any, **fields: Any) -> bytes:
        chunk = {**self._head, "choices": [choice], **fields}
        if self._usage_throughout:
            chunk["usage"] = self._usage()
        return data_frame(chunk)

    def _usage(self) -> CompletionUsage:
        usage = self.source.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
