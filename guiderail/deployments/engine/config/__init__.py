"""A model's settings, checked and put in vLLM's and Ray's terms."""
