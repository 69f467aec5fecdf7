"""JSON Schema: resolving it, turning it into grammar rules, and validating against it."""
