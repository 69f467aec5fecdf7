"""What Ray's metrics lack."""

from typing import Any


def start_at_zero(counter: Any, **tags: str) -> None:
    """Prometheus misses a counter's first rise unless it has seen it at 0; `inc` refuses 0."""
    counter._record(0, tags=tags)
