"""Carries a turn's tokens from engines to a dialect's events."""
