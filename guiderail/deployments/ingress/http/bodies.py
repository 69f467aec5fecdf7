"""Takes in a request's body, and decodes it where that holds up no stream."""

import asyncio
import pickle
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy
from starlette.requests import Request

from guiderail import limits
from guiderail.deployments.ingress.contract import PackedPrompt
from guiderail.deployments.ingress.routing.arms import opening
from guiderail.deployments.messages import encode
from guiderail.deployments.preprocessor.child_process import in_child
from guiderail.deployments.preprocessor.preparation import terms_of
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Conversation, PlainPrompt
from guiderail.parsers.dialects.client_json import Json, parse_body
from guiderail.parsers.dialects.encoding import Decoded
from guiderail.parsers.dialects.tokenizing import decode_detokenize, decode_tokenize

T = TypeVar("T")
Packed = Decoded[PackedPrompt]
"""A request in which whatever may be large is bytes."""

_INLINE_BYTES = 1 << 17
# Stands for the number of values, those in a call's arguments included.
_HUGE_COMMAS = 200_000

# Each further thread would take the interpreter from the loop, and add no speed. Huge work has a
# thread of its own so that an agent's ordinary turn never queues behind it.
_large_lane = ThreadPoolExecutor(1, "large-bodies")
_huge_lane = ThreadPoolExecutor(1, "huge-bodies")


@dataclass(frozen=True)
class Body:
    pieces: list[bytes]
    size: int
    """With whatever stored responses it leans on."""
    many_values: bool

    @property
    def huge(self) -> bool:
        return self.many_values or self.size > limits.HUGE_BYTES

    def json(self) -> Json:
        return parse_body(b"".join(self.pieces))

    async def decode(self, work: Callable[["Body"], T]) -> T:
        """`work` must pickle, and give back nothing large but bytes."""
        job = partial(work, self)
        return await (in_child(job) if self.huge else by_size(self.size, job))


async def by_size(size: int, work: Callable[[], T]) -> T:
    """Does work whose cost goes with `size` bytes: at once if that is small, else on a thread."""
    if size <= _INLINE_BYTES:
        return work()
    lane = _huge_lane if size > limits.HUGE_BYTES else _large_lane
    return await asyncio.get_running_loop().run_in_executor(lane, work)


async def receive(request: Request) -> Body:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise RequestError("Content-Encoding is not supported: send plain JSON.", status=415)
    declared = request.headers.get("content-length", "")
    pieces, size, commas = [], 0, 0
    _enforce_size(int(declared[:20]) if declared.isdecimal() else 0)
    async for piece in request.stream():
        _enforce_size(size := size + len(piece))
        commas += _commas_in(piece) if size <= limits.HUGE_BYTES else 0
        pieces.append(piece)
    return Body(pieces, size, commas > _HUGE_COMMAS)


def packed(decode: Callable[[Json], Decoded], body: Body) -> Packed:
    return pack(decode(body.json()), body.huge)


def to_tokenize(served: list[str], body: Body) -> tuple[str, PackedPrompt, bool]:
    asked = decode_tokenize(body.json(), served)
    return short(asked.model), _pack_prompts([asked.prompt], body.huge)[0], asked.with_spellings


def to_detokenize(body: Body) -> tuple[str | None, Sequence[int]]:
    asked = decode_detokenize(body.json())
    return asked.model and short(asked.model), array("I", asked.tokens)


def pack(decoded: Decoded[Any], huge: bool) -> Packed:
    sent = decoded.generation
    prompts, user = _pack_prompts(sent.prompts, huge), sent.user and sent.user[: limits.HUGE_BYTES]
    generation = replace(sent, model=short(sent.model), prompts=prompts, user=user)
    # An encoder may echo the prompt, so a huge one is rebuilt only once that has fitted a context.
    encoder = partial(_unpickled, pickle.dumps(decoded.encoder)) if huge else decoded.encoder
    return replace(decoded, generation=generation, encoder=encoder)


def _pack_prompts(
    prompts: Sequence[Conversation | PlainPrompt], huge: bool
) -> tuple[PackedPrompt, ...]:
    terms = encode(terms_of(prompts[0]))  # They differ only in their content.
    done, size = [], 0
    for prompt in prompts:
        done.append(PackedPrompt(encode(prompt), terms, opening(prompt), huge))
        limits.enforce(size := size + done[-1].size, limits.BYTES_OF_ALL_CHOICES, "bytes", "prompt")
    return tuple(done)


def short(name: str) -> str:
    """Enough of a name to look it up, and to say that there is no such thing."""
    return name[: limits.NAME_CHARACTERS]


def _commas_in(piece: bytes) -> int:
    """`bytes.count` takes ten times as long."""
    return int(numpy.count_nonzero(numpy.frombuffer(piece, "B") == ord(",")))


def _unpickled(pickled: bytes, *arguments: object, **options: object) -> Any:
    return pickle.loads(pickled)(*arguments, **options)


def _enforce_size(size: int) -> None:
    limits.enforce(size, limits.BODY_BYTES, "bytes", None, status=413)
