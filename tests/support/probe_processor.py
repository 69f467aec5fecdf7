"""A vLLM logits processor that shows what `custom_params` held by the time it reached a worker."""

import time

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Probe(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        extra = params.extra_args or {}
        if not extra.keys() & {"say", "crash", "spin_s", "compile_s"}:
            return None

        def say(output_ids, logits):
            if "spin_s" in extra or "compile_s" in extra:
                _repeat(time.time, extra.get("spin_s", 0))
                _repeat(_compile_a_kernel, extra.get("compile_s", 0))
                return logits
            if extra.get("crash"):
                if len(output_ids) < extra.get("after", 0):
                    return logits
                raise RuntimeError("a step failed on purpose")
            logits[extra["say"][len(output_ids)]] = 1e4
            return logits

        return say


def _repeat(work, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        work()


def _compile_a_kernel():
    """By LLVM, inside the worker's own process, where it is hardest to see."""
    import numba

    numba.njit("f8(f8[:])")(lambda values: (values * 2 + 1).std())
