"""OpenAI's text completions: a prompt with no chat format round it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, Literal, NotRequired, TypedDict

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
from guiderail.parsers.dialects.encoding import Decoded, FinishDetails, FoldedChoice, finish_details
from guiderail.parsers.dialects.fields import Neutral, invalid, read, read_body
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
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(FinishDetails):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    prompt_token_ids: NotRequired[list[int]]
    token_ids: NotRequired[list[int]]


class Completion(CompletionHead):
    choices: list[CompletionChoice]
    usage: CompletionUsage


def decode_completion(body: Json) -> Decoded:
    request = read_body(body, CompletionRequest, UNSUPPORTED)
    # An engine must sample a token to score a prompt. It is not shown.
    prompt_only = bool(request.echo) and request.max_tokens == 0
    if prompt_only:
        request.max_tokens = 1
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
    echoes_tokens = bool(request.echo) and (sampling.logprobs is not None or not all(echoes))
    if echoes_tokens:
        sampling = msgspec.structs.replace(sampling, prompt_logprobs=sampling.logprobs)
    generation = Generation(
        model=request.model,
        prompts=tuple(PlainPrompt(content, answer) for content in contents),
        sampling=sampling,
        n=n,
        stop=stop,
        is_flex=request.service_tier == "flex",
        user=request.user,
        prompt_param="prompt",
        with_tokens=echoes_tokens or bool(request.return_token_ids),
    )
    encoder = partial(
        CompletionEncoder,
        options=request.stream_options,
        echoes=[None if echoes_tokens else echo for echo in echoes for _ in range(n)],
        logprobs=sampling.logprobs is not None,
        token_ids=bool(request.return_token_ids),
        prompt_only=prompt_only,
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


@dataclass(kw_only=True)
class CompletionEncoder(ChunkEncoder):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"
    echoes: Sequence[str | None]
    """The text that each choice starts with, or None for its prompt's tokens."""
    logprobs: bool
    token_ids: bool = False
    prompt_only: bool = False
    _offsets: Counter[int] = field(default_factory=Counter, init=False)

    def opening(self) -> bytes:
        return b"".join(
            self._chunk(self._choice(index, FoldedChoice(), echo))
            for index, echo in enumerate(self.echoes)
            if echo
        )

    def step_frames(self, step: Step) -> bytes:
        index, events = step
        piece = FoldedChoice()
        piece.add(events)
        if not (piece.text or piece.logprobs or piece.finish or piece.token_ids):
            return b""
        return self._chunk(self._choice(index, piece, ""))

    def whole(self) -> Completion:
        choices = [
            self._choice(index, self._folded[index], echo or "")
            for index, echo in enumerate(self.echoes)
        ]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _choice(self, index: int, piece: FoldedChoice, echo: str) -> CompletionChoice:
        if self.prompt_only:
            piece = FoldedChoice(prompt=piece.prompt, finish=piece.finish and Finish("length"))
        unscored, logprobs = list[bytes](), piece.logprobs
        if piece.prompt and self.echoes[index] is None:
            echo = b"".join(piece.prompt.spellings).decode(errors="replace")
            unscored, logprobs = [piece.prompt.spellings[0]], [*piece.prompt.logprobs, *logprobs]
        choice: CompletionChoice = {
            "index": index,
            "text": echo + "".join(piece.text),
            "logprobs": self._logprobs_of(index, unscored, logprobs) if self.logprobs else None,
            "finish_reason": None,
        }
        if self.token_ids:
            choice["token_ids"] = piece.token_ids
            if piece.prompt:
                choice["prompt_token_ids"] = list(piece.prompt.token_ids)
        if piece.finish is None:
            return choice
        choice["finish_reason"] = "length" if piece.finish.reason == "length" else "stop"
        return {**choice, **finish_details(piece.finish)}

    def _logprobs_of(
        self, index: int, unscored: list[bytes], logprobs: Sequence[Logprob]
    ) -> CompletionLogprobs:
        """A prompt's first token is `unscored`, as nothing came before it."""
        spellings = (*unscored, *(entry.token for entry in logprobs))
        tokens = [spelling.decode(errors="replace") for spelling in spellings]
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        nothing = [None] * len(unscored)
        return {
            "tokens": tokens,
            "token_logprobs": [*nothing, *(entry.logprob for entry in logprobs)],
            "top_logprobs": [*nothing, *map(_by_text, logprobs)],
            "text_offset": offsets,
        }


def _by_text(entry: Logprob) -> dict[str, float]:
    """Parts of characters all read alike, and the likeliest of them stands."""
    top: dict[str, float] = {}
    for token, logprob in entry.top:
        top.setdefault(token.decode(errors="replace"), logprob)
    return top
