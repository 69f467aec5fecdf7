"""Ports for a local cluster."""

import random
import socket
from collections.abc import Iterator

from guiderail.cluster.loopback import LOOPBACK

# Below the kernel's range for outgoing connections and Serve's for ingress replicas, so that
# neither takes a port between our choice and its use.
_SPARE = range(20_000, 30_000)


def bind_error(host: str, port: int) -> str | None:
    """HAProxy would quietly share a port with another HAProxy, so this is asked beforehand."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            return str(error.strerror).lower()
    return None


def free_ports(*, besides: int | None = None) -> Iterator[int]:
    for port in random.SystemRandom().sample(_SPARE, len(_SPARE)):
        if port != besides and bind_error(LOOPBACK, port) is None:
            yield port
