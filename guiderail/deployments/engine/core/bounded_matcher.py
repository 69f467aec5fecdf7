"""Keeps one request's grammar from holding up the batch.

Every stream waits while a matcher fills a mask or accepts a token. An ambiguous grammar compiles
at once, and then either of these grows dearer with each token, without bound.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import Any

import xgrammar

from guiderail.grammar_cache.constraint import Constraint, ConstraintType

logger = logging.getLogger(__name__)

ALLOWANCE_S = 0.025
MOST_OVERRUN_S = 2.0
MASK_TIMEOUT_S = 5.0

# Only these let a client write rules of its own, so only these pay for a thread.
_FREE_FORM = (ConstraintType.EBNF, ConstraintType.STRUCTURAL_TAG)
_ALLOW_ALL = -1


class BoundedMatcher:
    """The part of xgrammar's matcher that vLLM and the drafter use.

    Once it has given up it accepts no token, which makes vLLM end the request with an error.
    """

    def __init__(
        self, matcher: xgrammar.GrammarMatcher, constraint: Constraint, timed_out: set[int]
    ) -> None:
        """`timed_out` is shared by an engine's matchers, so a grammar stalls it only once."""
        self._matcher = matcher
        self._key = hash(constraint)
        self._timed_out = timed_out
        self._free_form = constraint.type in _FREE_FORM
        self._overrun_s = 0.0

    def fill_next_token_bitmask(self, bitmask: Any, index: int = 0) -> None:
        if self._has_given_up():
            bitmask[index] = _ALLOW_ALL
            return
        if self._free_form:
            self._fill_in_a_thread(bitmask, index)
        else:
            self._fill(bitmask, index)

    def accept_token(self, token_id: int) -> bool:
        if self._has_given_up():
            logger.warning("Ending a request whose grammar is too costly to follow")
            return False
        start = time.thread_time()
        accepted: bool = self._matcher.accept_token(token_id)
        self._charge(time.thread_time() - start)
        return accepted

    def rollback(self, count: int) -> None:
        if not self._has_given_up():
            self._matcher.rollback(count)

    def is_terminated(self) -> bool:
        return not self._has_given_up() and bool(self._matcher.is_terminated())

    def state(self) -> str | None:
        """Equal states after equal earlier tokens give equal masks. None where that is not known.

        A client's own rules may count tokens in ways that xgrammar's description leaves out.
        """
        if self._free_form or self._has_given_up():
            return None
        described: str = self._matcher._debug_print_internal_state()
        return f"{self._matcher.is_completed()}{described.partition('[')[2]}"

    def reads_bytes(self) -> bool:
        """False where the grammar goes on by whole tokens alone."""
        reads = any(self._matcher.accept_string(bytes([byte])) for byte in range(256))
        self._matcher.rollback(int(reads))
        return reads

    def _has_given_up(self) -> bool:
        return self._overrun_s > MOST_OVERRUN_S or self._key in self._timed_out

    def _fill(self, bitmask: Any, index: int) -> None:
        start = time.thread_time()
        self._matcher.fill_next_token_bitmask(bitmask, index)
        self._charge(time.thread_time() - start)

    def _charge(self, spent_s: float) -> None:
        """Cheap calls pay off an overrun, so a long turn is not ended for a few dear ones."""
        self._overrun_s = max(0.0, self._overrun_s + spent_s - ALLOWANCE_S)

    def _fill_in_a_thread(self, bitmask: Any, index: int) -> None:
        """xgrammar cannot be interrupted. A late thread is left with the matcher and its row."""
        row = bitmask[[index]]  # a copy
        thread = threading.Thread(target=self._fill, args=(row, 0), name="mask", daemon=True)
        thread.start()
        thread.join(MASK_TIMEOUT_S)
        if not thread.is_alive():
            bitmask[index] = row[0]
            return
        self._timed_out.add(self._key)
        bitmask[index] = _ALLOW_ALL
        if thread.native_id is not None:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, thread.native_id, 19)
