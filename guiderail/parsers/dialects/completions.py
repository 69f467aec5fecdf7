"""OpenAI's text completions: a prompt with no chat format round it."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from guiderail import limits
from guiderail.parsers.conversation import PlainPrompt
from guiderail.parsers.dialects.answer_format import UNSUPPORTED as UNSUPPORTED_OPTIONS
from guiderail.parsers.dialects.answer_format import GenerationOptions, answer_format
from guiderail.parsers.dialects.assembly import ignore_eos_beside
from guiderail.parsers.dialects.chunks import (
    ChunkEncoder,
    CompletionHead,
    CompletionUsage,
    StreamOptions,
)
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.encoding import (
    Decoded,
    FinishDetails,
    FoldedChoice,
    Source,
    finish_details,
)
from guiderail.parsers.dialects.fields import (
    Neutral,
    invalid,
    read,
    read_body,
    unsupported,
)
from guiderail.parsers.dialects.generation import Finish, Generation, Logprob, Step
from guiderail.parsers.dialects.sampling_fields import INT32_MAX, settle

UNSUPPORTED: Neutral = {**UNSUPPORTED_OPTIONS, "suffix": ("",), "prompt_embeds": ()}

TokenId = Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)]

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerationOptions, kw_only=True):
    prompt: Annotated[
        str | list[Any], msgspec.Meta(description="Text or token ids, or a list of either.")
    ]
    echo: bool | None = None
    stream_options: StreamOptions | None = None


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(FinishDetails):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class Completion(CompletionHead):
    choices: list[CompletionChoice]
    usage: CompletionUsage


def decode_completion(body: Json) -> Decoded:
    request = read_body(body, CompletionRequest, UNSUPPORTED)
    sampling, stop = settle(request)
    answer = answer_format(request, {})
    if answer and sampling.ignore_eos:
        raise ignore_eos_beside(answer.param)
    if sampling.max_tokens is None:
        max_tokens = max(_DEFAULT_MAX_TOKENS, sampling.min_tokens)
        sampling = msgspec.structs.replace(sampling, max_tokens=max_tokens)
    n = request.n or 1
    contents = _prompt_contents(request.prompt, n)
    echoes = [content if request.echo and isinstance(content, str) else "" for content in contents]
    if request.echo and (sampling.logprobs is not None or not all(echoes)):
        raise unsupported("echo", "echoing token ids, or the logprobs of a prompt,")
    generation = Generation(
        model=request.model,
        prompts=tuple(PlainPrompt(content, answer) for content in contents),
        sampling=sampling,
        n=n,
        stop=stop,
        user=request.user,
        prompt_param="prompt",
    )
    encoder = partial(
        CompletionEncoder,
        options=request.stream_options,
        echoes=[echo for echo in echoes for _ in range(n)],
        logprobs=sampling.logprobs is not None,
    )
    return Decoded(generation, bool(request.stream), encoder)


def _prompt_contents(prompt: str | list[Any], n: int) -> list[str | tuple[int, ...]]:
    several = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    limits.enforce(len(prompts) * n, limits.CHOICES, "choices (prompts times n)", "prompt")
    contents: list[str | tuple[int, ...]] = []
    for index, content in enumerate(prompts):
        param = f"prompt[{index}]" if several else "prompt"
        if not content:
            raise invalid(param, "must not be empty")
        contents.append(
            content if isinstance(content, str) else read(content, tuple[TokenId, ...], param)
        )
    return contents


class CompletionEncoder(ChunkEncoder):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"

    def __init__(
        self, source: Source, *, options: StreamOptions | None, echoes: list[str], logprobs: bool
    ) -> None:
        """`echoes` has the text that each choice starts with."""
        super().__init__(source, options)
        self._echoes = echoes
        self._logprobs = logprobs
        self._offsets: Counter[int] = Counter()

    def opening(self) -> bytes:
        return b"".join(
            self._chunk(self._choice(index, echo, [], None))
            for index, echo in enumerate(self._echoes)
            if echo
        )

    def step_frames(self, step: Step) -> bytes:
        index, events = step
        piece = FoldedChoice()
        piece.add(events)
        if not (piece.text or piece.logprobs or piece.finish):
            return b""
        return self._chunk(self._choice(index, "".join(piece.text), piece.logprobs, piece.finish))

    def whole(self) -> Completion:
        choices = []
        for index, echo in enumerate(self._echoes):
            folded = self._folded[index]
            text = echo + "".join(folded.text)
            choices.append(self._choice(index, text, folded.logprobs, folded.finish))
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _choice(
        self, index: int, text: str, logprobs: Sequence[Logprob], finish: Finish | None
    ) -> CompletionChoice:
        choice: CompletionChoice = {
            "index": index,
            "text": text,
            "logprobs": self._logprobs_of(index, logprobs) if self._logprobs else None,
            "finish_reason": None,
        }
        if finish is None:
            return choice
        choice["finish_reason"] = "length" if finish.reason == "length" else "stop"
        return {**choice, **finish_details(finish)}

    def _logprobs_of(self, index: int, logprobs: Sequence[Logprob]) -> CompletionLogprobs:
        tokens = [entry.token.decode(errors="replace") for entry in logprobs]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [
                {token.decode(errors="replace"): logprob for token, logprob in entry.top}
                for entry in logprobs
            ],
            "text_offset": offsets,
        }
