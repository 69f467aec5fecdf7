"""Tool calls that always parse, from a Ray Serve cluster of vLLM replicas."""
