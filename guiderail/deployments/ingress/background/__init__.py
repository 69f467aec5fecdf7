"""Responses that run with no client waiting, and outlive the ingress that began them."""
