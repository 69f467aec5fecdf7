"""Reads and changes a running cluster from outside."""
