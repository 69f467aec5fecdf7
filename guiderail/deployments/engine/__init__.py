"""Engine pools. The only package that imports vLLM, and only once an engine starts."""
