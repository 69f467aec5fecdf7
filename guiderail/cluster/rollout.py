"""Follows Serve's applications until they run, and says what they are waiting for."""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection

from guiderail.cluster.dashboard import Dashboard
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.serve_config import Json
from guiderail.deployments.engine.placement import describe_need
from guiderail.deployments.settings import EngineSettings

_POLL_S = 0.5
_REMIND_S = 30
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"^(?:\w+\.)*\w*(?:Error|Exception)(?:\(\w+\))?: (?=\S)", re.MULTILINE)


class StartFailure(ClusterError):
    def __init__(self, app: str, serve_message: str) -> None:
        super().__init__(f"{app} failed to start: {last_exception(serve_message)}")


def say(message: str) -> None:
    print(message, flush=True)


def last_exception(traceback: str) -> str:
    """The message that ends a traceback."""
    lines = _EXCEPTION.split(_COLOUR.sub("", traceback))[-1].strip().splitlines()
    return "\n".join(lines[:12])


def wait_for(
    dashboard: Dashboard,
    running: Collection[str],
    *,
    gone: Collection[str] = (),
    deadline: float = float("inf"),
    check: Callable[[], None] = lambda: None,
) -> None:
    """Raises StartFailure at a replica's first failure: Serve's retries take minutes each."""
    started = time.monotonic()
    said: dict[str, tuple[str, float]] = {}
    while True:
        check()
        apps = dashboard.serve_details()["applications"]
        now = time.monotonic()
        waiting = {name: "finishing its streams" for name in gone if name in apps}
        for name in running:
            if name not in apps:
                raise ClusterError(f"{name} was removed by another deployment.")
            _raise_if_failed(name, apps[name])
            if apps[name]["status"] != "RUNNING":
                waiting[name] = _describe_progress(apps[name], 0 if now > deadline else _REMIND_S)
        states = dict.fromkeys(running, "ready") | dict.fromkeys(gone, "removed") | waiting
        for name, state in states.items():
            before, said_at = said.get(name, ("", now))
            if state != before or (name in waiting and now - said_at > _REMIND_S):
                say(f"  {now - started:4.0f} s  {name}: {state}")
                said[name] = (state, now)
        if not waiting:
            return
        if now > deadline:
            states_left = "".join(f"\n  {name}: {state}" for name, state in waiting.items())
            raise ClusterError(f"Timed out. The cluster keeps trying.{states_left}")
        time.sleep(_POLL_S)


def _describe_progress(app: Json, patience_s: float) -> str:
    deployments = [d for d in app["deployments"].values() if d["status"] != "HEALTHY"]
    replicas = [replica for deployment in deployments for replica in deployment["replicas"]]
    starting = [replica for replica in replicas if replica["state"] == "STARTING"]
    # A replica has no node while its process starts either, hence the patience.
    if any(not r.get("node_id") and time.time() - r["start_time_s"] > patience_s for r in starting):
        return f"a replica is waiting for {_needs(app)}"
    if any(replica["state"] == "STOPPING" for replica in replicas):
        return "old replicas are finishing their streams"
    return "starting" if starting else "preparing"


def count_states(replicas: list[Json]) -> str:
    states = Counter(replica["state"].lower() for replica in replicas)
    return ", ".join(f"{count} {state}" for state, count in sorted(states.items()))


def _needs(app: Json) -> str:
    args = (app.get("deployed_app_config") or {}).get("args")
    if not args:
        return "1 CPU"
    return describe_need(EngineSettings.model_validate(args["settings"]), args["device"])


def _raise_if_failed(name: str, app: Json) -> None:
    for deployment in app["deployments"].values():
        # While the application is being built, its deployments still show the last attempt.
        is_retrying = deployment["message"].startswith("A replica failed to start")
        if (is_retrying and deployment["status"] == "UPDATING") or (
            app["status"] == deployment["status"] == "DEPLOY_FAILED"
        ):
            raise StartFailure(name, deployment["message"])
    if app["status"] == "DEPLOY_FAILED":
        raise StartFailure(name, app["message"])
