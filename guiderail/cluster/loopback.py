"""Keeps a local Ray and vLLM on loopback. None of this reaches a rendered config."""

import os
import site
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"


def loopback_environment(home: Path) -> dict[str, str]:
    """The variables to add to a process that starts Ray or vLLM. Creates `home`.

    Even with usage statistics off, Ray's dashboard asks the cloud metadata addresses who the
    provider is, unless ~/ray_bootstrap_config.yaml says so. The processes get a home of their own
    that holds one, and keep the user's caches.
    """
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": os.path.expanduser(os.environ.get("HF_HOME") or cache / "huggingface"),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this makes the node's address 127.0.0.1 on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
    }


def bind_worker_to_loopback() -> None:
    """Runs first in each Ray worker, for the two servers whose address Serve does not configure.

    They are a replica's gRPC port and HAProxy's metrics. Serve imports both names later.
    """
    from ray._common import tls_utils
    from ray._private.authentication import http_token_authentication as token_http

    add_port = tls_utils.add_port_to_grpc_server
    start_metrics = token_http.start_metrics_wsgi_server

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port(server, f"{LOOPBACK}:{address.rpartition(':')[2]}")

    def start_loopback_metrics(port: int, app: Any, addr: str = "", **options: Any) -> Any:
        return start_metrics(port, app, LOOPBACK, **options)

    tls_utils.add_port_to_grpc_server = add_loopback_port
    token_http.start_metrics_wsgi_server = start_loopback_metrics
