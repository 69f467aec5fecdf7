"""The one way from a constraint to xgrammar, for the service and for engines."""

import os
import re
from typing import TYPE_CHECKING

from guiderail.grammar_cache.constraint import Constraint, Syntax

if TYPE_CHECKING:
    import xgrammar

_LOG_PREFIX = re.compile(r"\[\d\d:\d\d:\d\d\] \S+:\d+: (Check failed: .*? is false: ?)?")
_MAX_REASON = 500
_MOST_THREADS = 8


def available_threads() -> int:
    return min(_MOST_THREADS, len(os.sched_getaffinity(0)))


def compile_constraint(
    vocabulary: "xgrammar.TokenizerInfo", constraint: Constraint, threads: int = 1
) -> "xgrammar.CompiledGrammar":
    import xgrammar

    # A compiler is never reused: `primed.py` says why.
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=threads)
    compile_spec = {
        Syntax.JSON_SCHEMA: compiler.compile_json_schema,
        Syntax.REGEX: compiler.compile_regex,
        Syntax.EBNF: compiler.compile_grammar,
        Syntax.STRUCTURAL_TAG: compiler.compile_structural_tag,
    }[constraint.syntax]
    return compile_spec(constraint.spec)


def reason_of(error: Exception) -> str:
    """xgrammar's words, without its clock, its source line or a whole spec quoted back."""
    reason = _LOG_PREFIX.sub("", str(error)).strip() or "xgrammar gave no reason"
    return reason if len(reason) <= _MAX_REASON else reason[:_MAX_REASON] + "..."
