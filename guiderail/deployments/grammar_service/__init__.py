"""Compiles each grammar once for the whole cluster."""
