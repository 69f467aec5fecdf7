"""Work on the directory, which the scheduler gives up when the file system stalls."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

logger = logging.getLogger(__name__)

STALL_S = 5.0
_THREADS = 8
_LEAST_PART = 32

Work = Callable[["Errand", Sequence[bytes]], None]


class _GivenUp(Exception):
    pass


class Crew:
    """Threads for one kind of work. While one of them hangs, new errands fail at once."""

    def __init__(self, kind: str, *, is_patient: bool) -> None:
        """A patient crew's errands wait in its queue for as long as it gets on with others."""
        self.kind, self.is_patient = kind, is_patient
        self.stepped_at = 0.0
        self.stalled: list[Errand] = []
        self._threads = ThreadPoolExecutor(_THREADS, f"kv-{kind}")

    def start(self, work: Work, keys: Sequence[bytes], *, in_parts: bool = True) -> "Errand":
        errand = Errand(self)
        self.stalled = [one for one in self.stalled if one.is_working()]
        if self.stalled:
            errand.give_up()
            return errand
        size = max(_LEAST_PART, -(-len(keys) // (_THREADS if in_parts else 1)))
        parts = (keys[start : start + size] for start in range(0, len(keys), size))
        errand.parts = [self._threads.submit(errand.run, work, part) for part in parts]
        return errand


class Errand:
    def __init__(self, crew: Crew) -> None:
        self.parts: list[Future[None]] = []
        self.results: dict[bytes, bool] = {}
        self.is_given_up = False
        self._crew = crew
        self._lock = threading.Lock()
        self._stepped_at = time.monotonic()

    def run(self, work: Work, keys: Sequence[bytes]) -> None:
        try:
            with self.step():
                pass
            work(self, keys)
        except _GivenUp:
            pass
        except Exception as error:
            if not self.is_given_up:
                logger.warning("Cannot %s the KV directory: %r", self._crew.kind, error)
            self.give_up()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Work touches `results` and host memory only in here, and so never after `is_over`."""
        with self._lock:
            if self.is_given_up:
                raise _GivenUp
            self._stepped_at = self._crew.stepped_at = time.monotonic()
            yield

    def is_over(self) -> bool:
        if not self.is_given_up and self.is_working() and self._has_stalled():
            logger.warning("Gave up an attempt to %s the KV directory: too slow", self._crew.kind)
            self.give_up()
            self._crew.stalled.append(self)
        return self.is_given_up or not self.is_working()

    def is_working(self) -> bool:
        return not all(part.done() for part in self.parts)

    def give_up(self) -> None:
        with self._lock:
            self.is_given_up = True
        for part in self.parts:
            part.cancel()

    def _has_stalled(self) -> bool:
        if self._crew.is_patient and not any(part.running() for part in self.parts):
            self._stepped_at = max(self._stepped_at, self._crew.stepped_at)
        return time.monotonic() - self._stepped_at > STALL_S
