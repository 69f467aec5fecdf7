"""A Guiderail plugin: guess that a token is followed by what followed it last time.

Select it with `speculative: {method: bigram, num_speculative_tokens: 4, window: 512}`.
"""

import numpy as np

from guiderail.deployments.engine.speculation import Algorithm


class Bigram(Algorithm):
    """Loaded wherever a config is read, so this module imports nothing heavy."""

    def speculative_config(self, options):
        if unknown := options.keys() - {"num_speculative_tokens", "window"}:
            raise ValueError(f"bigram has no option {', '.join(sorted(unknown))}")
        if int(options.get("window", 2)) < 2:
            raise ValueError("window must be at least 2")
        return {
            "method": "custom_class",
            "model": "bigram_drafts.Proposer",
            "num_speculative_tokens": int(options.get("num_speculative_tokens", 4)),
        }


class Proposer:
    """Runs in vLLM's workers, after each step."""

    def __init__(self, vllm_config):
        options = vllm_config.additional_config["guiderail"]["speculative"]
        self._window = int(options.get("window", 512))
        self._count = vllm_config.speculative_config.num_speculative_tokens

    def load_model(self, target_model):
        pass

    def propose(self, sampled, lengths, token_ids, **_):
        """One list of drafts for each row of the batch. A row still in prefill sampled nothing."""
        return [
            self._drafts(token_ids[row, : lengths[row]][-self._window :]) if new else []
            for row, new in enumerate(sampled)
        ]

    def _drafts(self, recent):
        earlier = np.flatnonzero(recent[:-1] == recent[-1])
        return recent[earlier[-1] + 1 :][: self._count].tolist() if earlier.size else []
