"""Follows Serve's applications until they run, and says what they are waiting for."""

import time
from collections import Counter
from collections.abc import Callable, Collection

from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.client.failures import is_updating, why_it_failed
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.manifests.serve_config import Json
from guiderail.deployments.engine.config.placement import describe_need
from guiderail.deployments.settings import EngineSettings

_POLL_S = 0.5
_REMIND_S = 30


class StartFailure(ClusterError):
    pass


class TimedOut(ClusterError):
    def __init__(self, waiting: dict[str, str]) -> None:
        self.states = "".join(f"\n  {name}: {state}" for name, state in waiting.items())
        super().__init__(f"Timed out. The cluster keeps trying.{self.states}")


class NoRoom(Exception):
    """A replica has had no node for a while."""


def say(message: str) -> None:
    print(message, flush=True)


def wait_for(
    dashboard: Dashboard,
    running: Collection[str],
    *,
    gone: Collection[str] = (),
    deadline: float = float("inf"),
    check: Callable[[], None] = lambda: None,
    wait_for_room: bool = True,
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
            if reason := why_it_failed(apps[name], dashboard):
                raise StartFailure(f"{name} failed to start: {reason}")
            if not wait_for_room and _lacks_room(apps[name], _REMIND_S):
                raise NoRoom
            if not is_ready(apps[name]):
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
            raise TimedOut(waiting)
        time.sleep(_POLL_S)


def is_ready(app: Json) -> bool:
    return app["status"] == "RUNNING" and not any(map(is_updating, app["deployments"].values()))


def is_unplaced(replica: Json) -> bool:
    return replica["state"] == "STARTING" and not replica.get("node_id")


def _describe_progress(app: Json, patience_s: float) -> str:
    if _lacks_room(app, patience_s):
        return f"a replica is waiting for {_needs(app)}"
    states = {replica["state"] for replica in replicas_of(app)}
    if "STOPPING" in states:
        return "old replicas are finishing their streams"
    return "starting" if "STARTING" in states else "preparing"


def _lacks_room(app: Json, patience_s: float) -> bool:
    """A replica has no node while its process starts either, hence the patience."""
    unplaced = filter(is_unplaced, replicas_of(app))
    return any(time.time() - replica["start_time_s"] > patience_s for replica in unplaced)


def replicas_of(app: Json) -> list[Json]:
    return [replica for pool in app["deployments"].values() for replica in pool["replicas"]]


def count_states(replicas: list[Json]) -> str:
    states = Counter(replica["state"].lower() for replica in replicas)
    return ", ".join(f"{count} {state}" for state, count in sorted(states.items()))


def _needs(app: Json) -> str:
    args = (app.get("deployed_app_config") or {}).get("args")
    if not args:
        return "1 CPU"
    return describe_need(EngineSettings.model_validate(args["settings"]), args["device"])
