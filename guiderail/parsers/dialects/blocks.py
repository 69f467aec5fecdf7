"""A turn as a row of blocks, one open at a time, which is how Responses and Messages see it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from guiderail.parsers.dialects.encoding import Encoder
from guiderail.parsers.dialects.generation import Finish, Logprob, Logprobs, Step
from guiderail.parsers.events import CallArguments, CallEnd, CallStart, Reasoning, Text

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    complete: bool = False
    """False while it is open, and for good if the turn was cut inside it."""
    fits: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEncoder(Encoder):
    """A stream and a whole response build the same blocks; only a stream words each change."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._finish: Finish | None = None
        self._open: Block | None = None
        self._calls: dict[int, Block] = {}
        self._unplaced_logprobs: list[Logprob] = []
        self._held_text: list[str] = []
        self._streaming = False
        self._frames: list[bytes] = []

    @abstractmethod
    def _opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def _grew(self, block: Block, text: str, logprobs: list[Logprob]) -> bytes: ...

    @abstractmethod
    def _closed(self, block: Block) -> bytes: ...

    def frames(self, steps: Sequence[Step]) -> bytes:
        self._streaming = True
        self.absorb(steps)
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def absorb(self, steps: Sequence[Step]) -> None:
        for _, events in steps:
            for event in events:
                if isinstance(event, Logprobs):
                    self._unplaced_logprobs += event.tokens
            for event in events:
                if isinstance(event, Text) and self._open and self._open.kind == "call":
                    self._held_text.append(event.text)
                elif isinstance(event, Text):
                    self._grow(self._block_of("text"), event.text)
                elif isinstance(event, Reasoning):
                    self._grow(self._block_of("reasoning"), event.text)
                elif isinstance(event, CallArguments):
                    self._grow(self._calls[event.index], event.text)
                elif isinstance(event, CallStart):
                    self._calls[event.index] = self._begin("call", event.id, event.name)
                elif isinstance(event, CallEnd):
                    self._calls[event.index].fits = event.fits
                    self._end(complete=True)
                    self._release_text()
                elif isinstance(event, Finish):
                    self._finish = event
                    self._release_text()
                    self._end(complete=self._in_prose() and event.reason != "length")

    def _release_text(self) -> None:
        """Text between a call's arguments comes after the call, as a block cannot be reopened."""
        if self._held_text:
            self._grow(self._block_of("text"), "".join(self._held_text))
            self._held_text.clear()

    def _in_prose(self) -> bool:
        return self._open is not None and self._open.kind != "call"

    def _block_of(self, kind: BlockKind) -> Block:
        return self._open if self._open and self._open.kind == kind else self._begin(kind)

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> Block:
        self._end(complete=self._in_prose())
        self._open = block = Block(len(self._blocks), kind, call_id, name)
        self._blocks.append(block)
        if self._streaming:
            self._frames.append(self._opened(block))
        return block

    def _grow(self, block: Block, text: str) -> None:
        logprobs, self._unplaced_logprobs = self._unplaced_logprobs, []
        block.pieces.append(text)
        block.logprobs += logprobs
        if self._streaming:
            self._frames.append(self._grew(block, text, logprobs))

    def _end(self, *, complete: bool) -> None:
        block, self._open = self._open, None
        if block is not None:
            block.complete = complete
            if self._streaming:
                self._frames.append(self._closed(block))
