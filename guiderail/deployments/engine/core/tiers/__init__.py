"""A model's `kv_tiers`, as parts of vLLM's offloading connector."""
