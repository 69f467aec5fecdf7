"""Turns what Serve and vLLM say about a failed start into one message."""

import re
from contextlib import suppress

from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.manifests.serve_config import Json

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NAME = r"(?:\w+\.)*\w*(?:Error|Exception)(?:\(\w+\))?: (?=\S)"
_EXCEPTION = re.compile(rf"^{_NAME}", re.MULTILINE)
_LOGGED_EXCEPTION = re.compile(rf"\bERROR .*?\] {_NAME}(.*)")
# vLLM's words for a failure in another of its processes.
_ELSEWHERE = "root cause"
_MOST_LINES = 12


def is_updating(deployment: Json) -> bool:
    """Serve stops calling it UPDATING when it autoscales in the middle of an update."""
    versions = {replica.get("version") for replica in deployment["replicas"]}
    return deployment["status"] == "UPDATING" or bool(versions - {deployment.get("target_version")})


def why_it_failed(app: Json, dashboard: Dashboard) -> str | None:
    """None while an application may still start at the first attempt."""
    for deployment in app["deployments"].values():
        state, message = deployment["status"], deployment["message"]
        is_retrying = is_updating(deployment) and message.startswith("A replica failed to start")
        # While an application is being built, its deployments still show the last attempt.
        if is_retrying or app["status"] == state == "DEPLOY_FAILED":
            reason = last_exception(message)
            return (_ELSEWHERE in reason and _cause_in_logs(deployment, dashboard)) or reason
    return last_exception(app["message"]) if app["status"] == "DEPLOY_FAILED" else None


def last_exception(traceback: str) -> str:
    """The message that ends a traceback."""
    lines = _EXCEPTION.split(_COLOUR.sub("", traceback))[-1].strip().splitlines()
    return "\n".join(lines[:_MOST_LINES])


def root_cause(vllm_log: str) -> str | None:
    logged = _LOGGED_EXCEPTION.findall(_COLOUR.sub("", vllm_log))
    return next((message for message in reversed(logged) if _ELSEWHERE not in message), None)


def _cause_in_logs(deployment: Json, dashboard: Dashboard) -> str | None:
    replicas = [*deployment["replicas"], *reversed(deployment.get("recent_dead_replicas", []))]
    for replica in replicas:
        with suppress(ClusterError):
            if replica.get("actor_id") and (cause := root_cause(dashboard.output_of(replica))):
                return cause
    return None
