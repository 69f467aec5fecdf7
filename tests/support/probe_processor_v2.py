"""The probe of `probe_processor.py`, for vLLM's V2 model runner."""

from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


class Probe(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self._states = req_states
        self._asked = {}

    def add_request(self, req_idx, sampling_params):
        self._asked[req_idx] = extra = sampling_params.extra_args or {}
        return bool(extra.keys() & {"say", "crash"})

    def apply(self, logits, ctx):
        rows = zip(ctx.expanded_idx_mapping.tolist(), ctx.pos.tolist(), strict=True)
        for row, (slot, position) in enumerate(rows):
            extra = self._asked.get(slot, {})
            # After a resume, what was written is part of the engine's prompt.
            written = position + 1 - extra.get("from", int(self._states.prompt_len.np[slot]))
            if extra.get("crash") and written >= extra.get("after", 0):
                raise RuntimeError("a step failed on purpose")
            if 0 <= written < len(extra.get("say", ())):
                # Added, so that a token which the grammar masks stays masked.
                logits[row, extra["say"][written]] += 1e4
        return logits
