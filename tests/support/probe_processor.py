"""A vLLM logits processor that shows what `custom_params` held by the time it reached a worker."""

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Probe(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        extra = params.extra_args or {}
        if not extra.keys() & {"say", "crash"}:
            return None

        def say(output_ids, logits):
            if extra.get("crash"):
                if len(output_ids) < extra.get("after", 0):
                    return logits
                raise RuntimeError("a step failed on purpose")
            logits[extra["say"][len(output_ids)]] = 1e4
            return logits

        return say
