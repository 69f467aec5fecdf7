"""How long a bystander's streams wait while another client sends a huge request.

`python -m benchmarks.huge` measures this alone, without the peer server.
"""

import asyncio
import base64
import io
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import orjson
from PIL import Image

from benchmarks.figures import Row, alternate
from benchmarks.load import Body, Endpoint, chat, session
from benchmarks.servers import Pair, endpoint
from guiderail import limits
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster

_CHAT = "/v1/chat/completions"
_NEARLY_ALL = limits.BODY_BYTES - limits.MIB
_VALUES = limits.JSON_VALUES - 100
_SENTENCE = "the tide turns at noon, and a boat that waits for it leaves the harbour first."
_IDLE_S = 2
_WORK = "Longest wait for a chunk while another sends"


def prose(characters: int) -> str:
    """New each time, so that no cache holds it."""
    page = " ".join(random.choices(_SENTENCE.split(), k=min(characters, limits.MIB) // 4))
    return (page * (characters // len(page) + 1))[:characters]


def _conversation(count: int, characters: int) -> Body:
    roles = ("user", "assistant")
    texts = (f"{index} {prose(characters)}" for index in range(count - 1))
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]}


MILLION_TOKENS = "a conversation of 5 MiB"
SHAPES: dict[str, tuple[str, Callable[[], Body]]] = {
    MILLION_TOKENS: (_CHAT, partial(_conversation, 2500, 2100)),
    "127 MiB in one string": (_CHAT, lambda: chat(prose(_NEARLY_ALL) + "🌊")),
    "50,000 messages": (_CHAT, partial(_conversation, limits.MESSAGES, 100)),
    "4 million strings": (
        _CHAT,
        lambda: {"messages": [{"role": "user", "content": ["ebb "] * _VALUES}]},
    ),
    "4 million ids to spell": ("/detokenize", lambda: {"tokens": [300] * _VALUES}),
    "127 MiB in a tool": (
        _CHAT,
        lambda: chat(tools=[{"name": "tide", "description": prose(_NEARLY_ALL)}]),
    ),
    "127 MiB that a response echoes": (
        "/v1/responses",
        lambda: {"input": "Hi", "instructions": prose(_NEARLY_ALL)},
    ),
    "24 MiB to count": ("/v1/messages/count_tokens", lambda: chat(prose(24 * limits.MIB))),
}


def _images(mib: int) -> Body:
    """Noise does not compress, so each file takes 3 MiB."""
    parts = []
    for _ in range(mib // 3):
        noise = Image.frombytes("RGB", (1024, 1024), random.randbytes(3 * limits.MIB))
        noise.save(file := io.BytesIO(), "PNG", compress_level=0)
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return {"messages": [{"role": "user", "content": parts}]}


IMAGES = {f"{mib} MiB of images": (_CHAT, partial(_images, mib)) for mib in (21, 93)}
_BODIES = SHAPES | IMAGES


def _write(shape: str, model: str, file: Path) -> None:
    file.write_bytes(orjson.dumps(_BODIES[shape][1]() | {"model": model, "max_tokens": 1}))


def _send(shape: str, to: Endpoint, file: Path) -> None:
    """The request must be served, or read to the point where this model cannot take it."""
    headers = {"Authorization": f"Bearer {to.key}", "Content-Type": "application/json"}
    url = f"http://127.0.0.1:{to.port}{_BODIES[shape][0]}"
    with file.open("rb") as body:
        reply = httpx.post(url, content=body, headers=headers, timeout=600, trust_env=False)
    refusal = "does not take images" if shape in IMAGES else "maximum context length"
    if not (reply.is_success or refusal in reply.text):
        raise RuntimeError(f"{shape} got {reply.status_code}: {reply.text[:500]}")


async def _longest_wait_ms(to: Endpoint, over: Callable[[], bool]) -> float:
    """Over streams sent one after another. The wait for a stream's first chunk counts too."""
    url = f"http://127.0.0.1:{to.port}{_CHAT}"
    headers = {"Authorization": f"Bearer {to.key}"}
    longest = 0.0
    async with session() as http:
        while not over():
            body = chat(model=to.model, stream=True, max_tokens=100, ignore_eos=True, logprobs=True)
            last = time.perf_counter()
            async with http.post(url, json=body, headers=headers, raise_for_status=True) as stream:
                async for _ in stream.content.iter_any():
                    now = time.perf_counter()
                    longest, last = max(longest, now - last), now
    return 1000 * longest


def wait_ms(sender: Executor, shape: str | None, to: Endpoint) -> float:
    """`sender` is another process, so that its work never holds up the reading here."""
    with TemporaryDirectory() as folder:
        if shape is None:
            sending = sender.submit(time.sleep, _IDLE_S)
        else:
            file = Path(folder) / "body.json"
            sender.submit(_write, shape, to.model, file).result()
            sending = sender.submit(_send, shape, to, file)
        longest = asyncio.run(_longest_wait_ms(to, sending.done))
        sending.result()
    return longest


def beside_idle(sender: Executor, shapes: list[str], to: Endpoint, rounds: int) -> Iterator[Row]:
    sides = (partial(wait_ms, sender, shape, to) for shape in (None, *shapes))
    idle, *waits = alternate(rounds, *sides)
    for shape, ours in zip(shapes, waits, strict=True):
        yield Row(f"{_WORK} {shape}", "ms", ours, idle, "idle")


def bystander(pair: Pair) -> Iterator[Row]:
    """The peer states no limits, so it is sent only what a real agent would send."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender:
        sides = (partial(wait_ms, sender, MILLION_TOKENS, to) for to in (pair.ours, pair.peer))
        yield Row(f"{_WORK} {MILLION_TOKENS}", "ms", *alternate(min(pair.rounds, 3), *sides))
        shapes = [shape for shape in SHAPES if shape != MILLION_TOKENS]
        yield from beside_idle(sender, shapes, pair.ours, min(pair.rounds, 3))


def main() -> None:
    config = {"models": {"glm": {"source": str(tiny_glm())}}, "device": "cpu"}
    spawn = multiprocessing.get_context("spawn")
    with running_cluster(config) as cluster, ProcessPoolExecutor(1, spawn) as sender:
        to = endpoint(cluster, "glm")
        wait_ms(sender, None, to)  # An engine's first steps are slow.
        for shape in (None, *SHAPES):
            print(f"{wait_ms(sender, shape, to):6.0f} ms  {shape or 'idle'}", flush=True)


if __name__ == "__main__":
    main()
