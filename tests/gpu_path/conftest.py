"""These tests need a GPU, or `scripts/on-gpu-path`."""

from tests.support.engines import ON_GPU_PATH

collect_ignore_glob = [] if ON_GPU_PATH else ["*"]
