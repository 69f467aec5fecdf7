"""Tool calls that always parse, from a Ray Serve cluster of vLLM replicas."""

import sys
from functools import cache

from guiderail.aliases import AliasFinder

sys.meta_path.insert(0, AliasFinder())


@cache
def versions() -> dict[str, str | None]:
    """Ours, and those of the libraries that decide how we behave. None: not installed."""
    from importlib.metadata import distributions

    def version(*packages: str) -> str | None:
        return next(
            (found.version for name in packages for found in distributions(name=name)), None
        )

    return {name: version(name, f"{name}-cpu") for name in ("guiderail", "vllm", "ray", "xgrammar")}
