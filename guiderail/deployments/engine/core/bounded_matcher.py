"""Keeps one request's grammar from holding up the batch.

Every stream waits while a matcher fills a mask or accepts a token. An ambiguous grammar compiles
at once, and then either of these grows dearer with each token, without bound. All times here are
the processor's, so that a busy host ends no request.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xgrammar

from guiderail.grammar_cache.constraint import Constraint, ConstraintType

logger = logging.getLogger(__name__)

ALLOWANCE_S = 0.025
MOST_OVERRUN_S = 2.0
MASK_TIMEOUT_S = 0.25
"""What a client's own rules may overrun, and what all such grammars may add to one step."""

# Only these let a client write rules of its own, so only these pay for a thread.
_FREE_FORM = (ConstraintType.EBNF, ConstraintType.STRUCTURAL_TAG)
_ALLOW_ALL = -1
# An ordinary grammar needs far less, and so outlives a step that others have spent.
_LEAST_S = 0.005


@dataclass
class StepCost:
    """Of all free-form grammars in an engine's step. The scheduler sets it back."""

    seconds: float = 0.0


class BoundedMatcher:
    """The part of xgrammar's matcher that vLLM and the drafter use.

    Once it has given up it accepts no token, which makes vLLM end the request with an error.
    """

    def __init__(
        self,
        matcher: xgrammar.GrammarMatcher,
        constraint: Constraint,
        timed_out: set[int],
        step: StepCost | None = None,
    ) -> None:
        """`timed_out` is shared by an engine's matchers: the grammars with a late thread."""
        self._matcher = matcher
        self._key = hash(constraint)
        self._timed_out = timed_out
        self._step = step
        self._free_form = constraint.type in _FREE_FORM
        self._overrun_s = 0.0
        self._has_given_up = False

    def fill_next_token_bitmask(self, bitmask: Any, index: int = 0) -> None:
        row = bitmask[[index]]  # a copy, which a late thread keeps
        self._call(self._matcher.fill_next_token_bitmask, row)
        bitmask[index] = _ALLOW_ALL if self._has_given_up else row[0]

    def accept_token(self, token_id: int) -> bool:
        accepted = self._call(self._matcher.accept_token, token_id)
        return bool(accepted) and not self._has_given_up

    def rollback(self, count: int) -> None:
        if not self._has_given_up:
            self._matcher.rollback(count)

    def is_terminated(self) -> bool:
        return not self._has_given_up and bool(self._matcher.is_terminated())

    def state(self) -> str | None:
        """Equal states after equal earlier tokens give equal masks. None where that is not known.

        A client's own rules may count tokens in ways that xgrammar's description leaves out.
        """
        if self._free_form or self._has_given_up:
            return None
        described: str = self._matcher._debug_print_internal_state()
        return f"{self._matcher.is_completed()}{described.partition('[')[2]}"

    def reads_bytes(self) -> bool:
        """False where the grammar goes on by whole tokens alone."""
        reads = any(self._matcher.accept_string(bytes([byte])) for byte in range(256))
        self._matcher.rollback(int(reads))
        return reads

    def _call(self, work: Callable[[Any], Any], argument: Any) -> Any:
        if self._has_given_up:
            return None
        if self._free_form:
            return self._in_a_thread(_Job(work, argument))
        start = time.thread_time()
        result = work(argument)
        if self._charge(time.thread_time() - start) > MOST_OVERRUN_S:
            self._give_up()
        return result

    def _in_a_thread(self, job: "_Job") -> Any:
        """xgrammar cannot be interrupted. A late thread is left with the matcher."""
        if self._key in self._timed_out:
            return self._give_up()
        step = self._step or StepCost()
        own_s = MASK_TIMEOUT_S + ALLOWANCE_S - self._overrun_s
        if not job.ends_within(min(own_s, max(_LEAST_S, MASK_TIMEOUT_S - step.seconds))):
            self._timed_out.add(self._key)
            job.leave_behind(lambda: self._timed_out.discard(self._key))
            self._give_up()
        step.seconds += job.spent_s
        self._charge(job.spent_s)
        return job.result

    def _charge(self, spent_s: float) -> float:
        """Cheap calls pay off an overrun, so a long turn is not ended for a few dear ones."""
        self._overrun_s = max(0.0, self._overrun_s + spent_s - ALLOWANCE_S)
        return self._overrun_s

    def _give_up(self) -> None:
        logger.warning("Ending a request whose grammar is too costly to follow")
        self._has_given_up = True


class _Job:
    def __init__(self, work: Callable[[Any], Any], argument: Any) -> None:
        self.result: Any = None
        self.spent_s = 0.0
        self._clock: int | None = None
        self._done: Future[None] = Future()
        self._thread = threading.Thread(None, self._run, "mask", (work, argument), daemon=True)

    def ends_within(self, most_s: float) -> bool:
        self._thread.start()
        while self.spent_s < most_s:
            self._thread.join(max(_LEAST_S, most_s - self.spent_s))
            with suppress(OSError):  # The clock goes with its thread.
                self.spent_s = time.clock_gettime(self._clock) if self._clock else 0.0
            if self._done.done():
                return True
        return False

    def leave_behind(self, when_done: Callable[[], object]) -> None:
        self._done.add_done_callback(lambda _: when_done())
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._thread.native_id or -1, 19)

    def _run(self, work: Callable[[Any], Any], argument: Any) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            self.result = work(argument)
            self.spent_s = time.thread_time()
        finally:  # An exception is logged by the thread, and leaves no result.
            self._done.set_result(None)
