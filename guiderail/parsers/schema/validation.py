"""Checks finished calls and answers against the full schema, which a grammar may have loosened."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Misfit:
    call_index: int | None
    """None for the answer."""
    path: str
    """A JSON pointer to the value at fault."""
    message: str
