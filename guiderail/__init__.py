"""Tool calls that always parse, from a Ray Serve cluster of vLLM replicas."""

import sys

from guiderail.aliases import AliasFinder

sys.meta_path.insert(0, AliasFinder())
