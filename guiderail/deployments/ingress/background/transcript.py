"""Words a run as stream events, so that the same replies of engines always give the same events."""

import zlib
from collections.abc import Iterable

from guiderail.errors import RequestError
from guiderail.parsers.dialects.generation import ChoiceEvent, Finish, Logprobs
from guiderail.parsers.dialects.responses.encoder import ResponsesEncoder

FRAME_END = b"\n\n"


class Transcript:
    def __init__(
        self, encoder: ResponsesEncoder, *, has_logprobs: bool, stored: tuple[int, int] = (0, 0)
    ) -> None:
        """`stored` is the `events` and `checksum` of earlier writers. Those are skipped."""
        self.encoder = encoder
        self.events = self.checksum = 0
        self.has_begun = False
        self._has_logprobs = has_logprobs
        self._stored = stored
        self._group: list[ChoiceEvent] = []
        self._frames: list[bytes] = []
        self._add(encoder.opening())

    @property
    def has_caught_up(self) -> bool:
        return self.events >= self._stored[0]

    def begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._add(self.encoder.beginning())

    def feed(self, events: Iterable[ChoiceEvent]) -> None:
        """How events come grouped depends on timing, and would decide where logprobs go."""
        for event in events:
            self._group.append(event)
            if not self._has_logprobs or isinstance(event, Logprobs | Finish):
                group, self._group = self._group, []
                text = "".join(getattr(one, "text", "") for one in group)
                self._add(self.encoder.frames([(0, group)]), text)

    def end(self) -> None:
        if not self.has_caught_up:
            raise _diverged()

    def take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def _add(self, frames: bytes, text: str = "") -> None:
        if not frames:
            return
        is_new = self.has_caught_up
        self.events += frames.count(FRAME_END)
        self.checksum = zlib.crc32(text.encode(), self.checksum)
        if is_new:
            self._frames.append(frames)
        elif self.has_caught_up and (self.events, self.checksum) != self._stored:
            raise _diverged()


def _diverged() -> RequestError:
    message = "The ingress that took this response over reads its tokens otherwise than the last."
    return RequestError(message, code="internal_error", status=500)
