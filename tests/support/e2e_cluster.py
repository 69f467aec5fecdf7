"""The cluster that the end-to-end tests share. As a program, it keeps one running."""

import contextlib
import signal
import sys

from tests.support.checkpoints import tiny_glm, tiny_k3
from tests.support.cluster import running_cluster

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def e2e_config():
    # A third of the default for the tiny models, and still 40,000 tokens; one context for SmolLM2.
    tiny = {"kv_cache_memory_bytes": 80 << 20}
    return {
        "ingress": {"replicas": {"min": 2}},
        "silent_engine_timeout_s": 10,
        "slow_reader_timeout_s": 5,
        "models": {
            "smollm2": {"source": SMOLLM2, "engine": {"kv_cache_memory_bytes": 384 << 20}},
            "tiny-glm": {"source": str(tiny_glm()), "replicas": {"min": 2}, "engine": tiny},
            "tiny-k3": {"source": str(tiny_k3()), "max_thinking_tokens": 200, "engine": tiny},
            "sleepy": {
                "source": str(tiny_glm()),
                "replicas": {"min": 0, "max": 1},
                "max_queued": 2,
                "wake_timeout_s": 2,
                "engine": tiny | {"max_num_seqs": 2},
            },
        },
        "routes": {"assistant": {"tiny-glm": 50, "tiny-k3": 50}},
    }


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with running_cluster(e2e_config(), sys.argv[1]) as cluster:
        print(f"ready at {cluster.url}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()
