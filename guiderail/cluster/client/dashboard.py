"""A running Ray cluster, reached through its dashboard's REST API."""

import os
import time
from pathlib import Path
from typing import Any

import httpx

from guiderail.cluster.client.local_state import LocalCluster, find_local_cluster
from guiderail.cluster.errors import ClusterError

_APPLICATIONS = "/api/serve/applications/"


class Dashboard:
    def __init__(self, url: str, token: str | None, local: LocalCluster | None = None) -> None:
        self.url = url
        self.local = local
        """Set when this is the cluster that `up` runs here."""
        self._client = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(180, connect=10),
            trust_env=not is_on_this_machine(url),
        )

    def serve_details(self) -> dict[str, Any]:
        details: dict[str, Any] = self._json("GET", _APPLICATIONS)
        return details

    def deploy(self, serve_config: dict[str, Any]) -> None:
        """Serve deletes each application that came from a config and is not in this one."""
        self._call("PUT", _APPLICATIONS, serve_config)

    def output_of(self, replica: dict[str, Any]) -> str:
        """The end of what a replica and its child processes printed, also after its death."""
        query = httpx.QueryParams(actor_id=replica["actor_id"], suffix="out", lines=500)
        return self._call("GET", f"/api/v0/logs/file?{query}").text

    def waits_for_busy_nodes(self, replica: dict[str, Any]) -> bool:
        """Unlike a replica that has its place, and one that no node could hold even if empty."""
        named = {"filter_keys": "name", "filter_values": replica["actor_name"]}
        query = httpx.QueryParams(named | {"filter_predicates": "=", "detail": "true"})
        groups = self._json("GET", f"/api/v0/placement_groups?{query}")["data"]["result"]["result"]
        return any(group["stats"]["scheduling_state"] == "NO_RESOURCES" for group in groups)

    def run_on_head(self, command: str, timeout_s: float) -> str:
        """Runs a shell command as a Ray job, and returns what it printed."""
        job = self._json("POST", "/api/jobs/", {"entrypoint": command})["submission_id"]
        deadline = time.monotonic() + timeout_s
        while self._json("GET", f"/api/jobs/{job}")["status"] in ("PENDING", "RUNNING"):
            if time.monotonic() > deadline:
                self._call("POST", f"/api/jobs/{job}/stop")
                raise ClusterError(f"Ray job {job} did not finish within {timeout_s:.0f} s.")
            time.sleep(0.5)
        return str(self._json("GET", f"/api/jobs/{job}/logs")["logs"])

    def _json(self, method: str, path: str, body: Any = None) -> Any:
        try:
            return self._call(method, path, body).json()
        except ValueError:
            raise ClusterError(f"{self.url} is not a Ray dashboard.") from None

    def _call(self, method: str, path: str, body: Any = None) -> httpx.Response:
        try:
            response = self._client.request(method, path, json=body)
        except httpx.HTTPError as error:
            raise ClusterError(f"Cannot reach the Ray dashboard at {self.url}: {error}") from None
        if response.status_code in (401, 403):
            raise ClusterError(
                f"The Ray dashboard at {self.url} refused the token. "
                "Set RAY_AUTH_TOKEN, or give --token."
            )
        if not response.is_success:
            raise ClusterError(
                f"{method} {self.url}{path} gave {response.status_code}: {response.text[-1000:]}"
            )
        return response


def is_on_this_machine(url: str) -> bool:
    """Such a URL is never sent through an HTTP proxy."""
    return httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")


def connect(address: str | None, token: str | None) -> Dashboard:
    if address:
        url = address.rstrip("/") if "://" in address else f"http://{address}"
        try:
            return Dashboard(url, token or _saved_token())
        except httpx.InvalidURL as error:
            raise ClusterError(f"--address is not a URL: {error}") from None
    if local := find_local_cluster():
        return Dashboard(local.dashboard_url, local.token, local)
    raise ClusterError("No local cluster is running. Run `guiderail up`, or give --address.")


def _saved_token() -> str | None:
    """Where Ray's own commands look for it."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
    return path.read_text().strip() if path.is_file() else None
