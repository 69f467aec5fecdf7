"""Kimi K3 and its XTML format."""
