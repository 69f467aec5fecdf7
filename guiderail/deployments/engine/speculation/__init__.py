"""Speculative decoding. A plugin subclasses `Algorithm`; `docs/speculation.md` shows how."""

from guiderail.deployments.engine.speculation.algorithms import Algorithm

__all__ = ["Algorithm"]
