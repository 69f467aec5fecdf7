"""What the objects, the Ray nodes and Serve's controller know each other by."""

import re
import zlib

NAME = "guiderail"
GROUP_LABEL = "guiderail-group"
"""On a pod and its Ray node: the worker group, which holds the engines of one pool."""
POD_GROUP_LABEL = "guiderail-pod-group"
"""On a Ray node: equal for the pods that KubeRay makes, and deletes, together."""


def group_name(pool: str) -> str:
    """A short DNS label that no other pool shares."""
    label = re.sub(r"[^a-z0-9]+", "-", pool.lower())[:16].strip("-")
    return f"gpu-{label}" if label == pool else f"gpu-{label}-{zlib.crc32(pool.encode()):08x}"
