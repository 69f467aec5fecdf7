"""Keeps one compiler ready that has already walked the vocabulary for the commonest rules.

A compiler remembers the masks of the rules that it has seen. xgrammar 0.2.8 tells the tokens in
those apart by their place in a grammar, not by their ids, so a compiler that has seen one grammar
with tokens would give the next wrong masks. Each therefore sees a primer without any, then one
grammar, and is dropped.
"""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xgrammar

_NICENESS = 10
# The request that took the last compiler has its first step ahead, on the same cores.
_PAUSE_S = 0.05


class PrimedCompiler:
    """Safe to share between threads. No compile waits for the priming."""

    def __init__(self, vocabulary: "xgrammar.TokenizerInfo", primer: str, threads: int) -> None:
        """`primer` is EBNF that names no token."""
        self._vocabulary = vocabulary
        self._primer = primer
        self._threads = threads
        self._lock = threading.Lock()
        # On Linux a priority is a thread's own, and passes to the threads that it starts.
        self._background = ThreadPoolExecutor(1, "grammar-primer", os.nice, (_NICENESS,))
        self._spare: Future[xgrammar.GrammarCompiler] | None = self._background.submit(self._primed)

    def compile(self, ebnf: str) -> "xgrammar.CompiledGrammar":
        with self._lock:
            spare = self._spare if self._spare and self._spare.done() else None
            if spare:
                self._spare = None
        if spare is None:
            return self._fresh().compile_grammar(ebnf)
        try:
            return spare.result().compile_grammar(ebnf)
        finally:
            self._background.submit(time.sleep, _PAUSE_S)
            self._spare = self._background.submit(self._primed)

    def close(self) -> None:
        self._background.shutdown()

    def _fresh(self) -> "xgrammar.GrammarCompiler":
        import xgrammar

        return xgrammar.GrammarCompiler(self._vocabulary, max_threads=self._threads)

    def _primed(self) -> "xgrammar.GrammarCompiler":
        compiler = self._fresh()
        compiler.compile_grammar(self._primer)
        return compiler
