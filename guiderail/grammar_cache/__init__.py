"""Constraints, their cache keys, and the cache that shares compiled grammars."""
