"""What the server would do with a chat request and a model's raw text, without a cluster."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec

from guiderail.deployments.ingress.streams.choice import Choice
from guiderail.deployments.messages import Delta, unpack_ids
from guiderail.deployments.preprocessor.preparation import prepare
from guiderail.errors import RequestError
from guiderail.parsers.dialects.chat.decoder import decode_chat
from guiderail.parsers.dialects.chat.fold import fold_stream
from guiderail.parsers.dialects.client_json import Json, mend, parse_body
from guiderail.parsers.dialects.encoding import Decoded, to_json
from guiderail.parsers.dialects.error_shapes import openai_error
from guiderail.parsers.dialects.fields import read_body
from guiderail.parsers.dialects.generation import Step, Usage
from guiderail.parsers.family import Family
from guiderail.parsers.registry import load_family

_SHOWN = ("type", "syntax", "spec")


class _Line(msgspec.Struct):
    request: Json
    output: str | None = None
    finish: Literal["stop", "length"] = "stop"


class _Replayed(NamedTuple):
    model: str
    usage: Usage


def replay(family: str, model: str, chunk: int | None, lines: Iterable[str]) -> Iterator[str]:
    """One JSON line for each line that is not blank. With `chunk`, the response is streamed."""
    loaded = load_family(model, family)
    for line in lines:
        if not line.strip():
            continue
        try:
            result = _replay_line(loaded, model, chunk, line)
        except RequestError as error:
            result = dict(openai_error(error))
        except Exception as error:
            failure = RequestError(mend(f"{type(error).__name__}: {error}"), status=500)
            result = dict(openai_error(failure))
        yield to_json(result).decode()


def _replay_line(family: Family, model: str, chunk: int | None, text: str) -> Json:
    line = read_body(parse_body(mend(text).encode()), _Line, {})
    overrides: Json = {"model": line.request.get("model") or model}
    if chunk:
        overrides["stream_options"] = {"include_usage": True}
    decoded = decode_chat(line.request | overrides)
    prepared = prepare(family, decoded.generation.prompts[0])
    token_ids = unpack_ids(prepared.prompt)
    constraint = prepared.constraint
    return {
        "prompt": family.vocabulary.decode(token_ids),
        "token_ids": token_ids,
        "constraint": constraint and {name: getattr(constraint, name) for name in _SHOWN},
        "response": _response(family, decoded, len(token_ids), _deltas(family, line, chunk), chunk),
    }


def _deltas(family: Family, line: _Line, chunk: int | None) -> list[Delta]:
    """As an engine would send them: a turn that stops ends in a stop token."""
    token_ids = list(family.vocabulary.encode_markup(line.output or ""))
    stop_ids = family.vocabulary.table.stop_ids
    if line.finish == "stop" and not (token_ids and token_ids[-1] in stop_ids):
        token_ids.append(stop_ids[0])
    size = chunk or len(token_ids) or 1
    groups = [token_ids[start : start + size] for start in range(0, len(token_ids), size)] or [[]]
    return [*map(Delta, groups[:-1]), Delta(groups[-1], line.finish)]


def _response(
    family: Family, decoded: Decoded, prompt_tokens: int, deltas: list[Delta], chunk: int | None
) -> object:
    generation = decoded.generation
    # The output is already written, so no thinking budget can end its reasoning.
    choices = [
        Choice(family, generation.prompts[0], generation.stop, sampling=generation.sampling)
        for _ in range(generation.n)
    ]
    steps: list[Step] = []
    for index, choice in enumerate(choices):
        for delta in deltas:
            if not choice.finished:
                steps.append((index, choice.feed(delta)))
    usage = Usage(
        prompt_tokens=prompt_tokens,
        cached_tokens=0,
        completion_tokens=sum(choice.completion_tokens for choice in choices),
        reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
    )
    encoder = decoded.encoder(_Replayed(generation.model, usage))
    if chunk:
        return fold_stream(encoder.opening() + encoder.frames(steps) + encoder.closing())
    encoder.absorb(steps)
    return encoder.whole()
