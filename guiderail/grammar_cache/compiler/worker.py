"""What a forked worker does: one job after another, each under its memory cap."""

import os
import resource
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import xgrammar

from guiderail.grammar_cache.compiler.protocol import (
    Export,
    ExportOrder,
    Job,
    Ready,
    Verdict,
    framed,
    receive,
)
from guiderail.grammar_cache.compiling import available_threads, compile_constraint, reason_of
from guiderail.grammar_cache.constraint import ConstraintType
from guiderail.grammar_cache.records import CompiledForm, pack, unpack
from guiderail.grammar_cache.slim import slim

# An engine compiles on several threads and loads on one, so a narrow win here is a loss there.
_MIN_GAIN = 3


def _time_a_small_export() -> float:
    vocabulary = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(128)], stop_token_ids=[0])
    grammar = xgrammar.GrammarCompiler(vocabulary, max_threads=1).compile_regex("[a-z]{0,100}")
    started = time.process_time()
    size = len(grammar.serialize_json())
    return (time.process_time() - started) / size


# Measured once, in the fork server, because it is weighed against this machine's compile times.
_EXPORT_S_PER_BYTE = min(_time_a_small_export() for _ in range(3))


def serve(channel: socket.socket, vocabularies: Mapping[str, xgrammar.TokenizerInfo]) -> None:
    # xgrammar's warnings quote the spec, which is a user's text.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel.sendall(framed(Ready(os.getpid())))
    while True:
        job = receive(channel, Job)
        grammar, verdict = _compile(vocabularies[job.table_digest], job)
        channel.sendall(framed(verdict))
        if receive(channel, ExportOrder).wanted:
            # The verdict has gone out, so running out of memory here costs only the stored form.
            _cap_memory(job.limits.memory_mb << 20)
            channel.sendall(framed(Export(_export(grammar, job.key, verdict.compile_s))))
            _cap_memory(None)
        del grammar


def _cap_memory(more_bytes: int | None) -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    cap = ceiling if more_bytes is None else psutil.Process().memory_info().data + more_bytes
    if ceiling != resource.RLIM_INFINITY:
        cap = min(cap, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, ceiling))


def _compile(
    vocabulary: xgrammar.TokenizerInfo, job: Job
) -> tuple[xgrammar.CompiledGrammar | None, Verdict]:
    # Our own tool grammars are bounded in cost. A client's may run for long, so it gets one core,
    # as does one that no request waits for.
    is_ours = job.constraint.type is ConstraintType.FULL_ASSISTANT_EBNF
    is_urgent = is_ours and not job.constraint.is_cheap(job.limits.timeout_s)
    _cap_memory(job.limits.memory_mb << 20)
    started = time.process_time()
    try:
        threads = available_threads() if is_urgent else 1
        grammar = compile_constraint(vocabulary, job.constraint, threads)
        compile_s = time.process_time() - started
        _check_first_step(grammar)
    except Exception as error:
        _cap_memory(None)
        reason = reason_of(error)
        if isinstance(error, MemoryError) or reason == "std::bad_alloc":
            refusal = f"The grammar needs more than {job.limits.memory_mb} MB of memory to compile"
        else:
            refusal = f"The grammar does not compile: {reason}"
        return None, Verdict(time.process_time() - started, refusal)
    _cap_memory(None)
    size = _export_bytes(grammar)
    return grammar, Verdict(compile_s, export_bytes=size, export_s=size * _EXPORT_S_PER_BYTE)


def _check_first_step(grammar: xgrammar.CompiledGrammar) -> None:
    """xgrammar compiles `root ::= root`, which would leave an engine with nothing to sample."""
    mask = xgrammar.allocate_token_bitmask(1, grammar.tokenizer_info.vocab_size)
    xgrammar.GrammarMatcher(grammar).fill_next_token_bitmask(mask)
    if not mask.numpy().any():
        raise ValueError("no text can match it")


def _export_bytes(grammar: xgrammar.CompiledGrammar) -> int:
    """Each rule repeats the automaton, which is some four times as long as the grammar's text."""
    try:
        text = str(grammar.grammar)
    except UnicodeDecodeError:
        return 1 << 62
    return 4 * text.count("\n") * len(text) + int(grammar.memory_size_bytes)


def _export(grammar: xgrammar.CompiledGrammar, key: str, compile_s: float) -> bytes | None:
    packed = pack(CompiledForm(key, slim(grammar.serialize_json())))
    started = time.process_time()
    if (form := unpack(CompiledForm, key, packed)) is None:
        return None
    xgrammar.CompiledGrammar.deserialize_json(form.json, grammar.tokenizer_info)
    load_s = time.process_time() - started
    return packed if load_s * _MIN_GAIN <= compile_s else None
