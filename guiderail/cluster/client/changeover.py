"""Takes our Serve applications from one config to another, in an order that keeps models serving.

New engines load first, beside the old ones. The rest of the change follows once they have.
"""

import copy
import time
from collections.abc import Callable
from contextlib import suppress

from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.client.rollout import (
    NoRoom,
    is_ready,
    is_unplaced,
    replicas_of,
    say,
    wait_for,
)
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.manifests.serve_config import Json
from guiderail.deployments.settings import ENGINE_DEPLOYMENT, FRONT_APP

Apps = dict[str, Json]
"""Applications of a Serve config, by name."""

# Serve waits for ever for room to surge, so this is set only while somebody watches.
_SURGE, _SURGE_PERCENT = "max_surge_percent", 20
_ROOM_PATIENCE_S = 10


class Changeover:
    def __init__(
        self, dashboard: Dashboard, deploy: Callable[[Apps], None], current: Apps, wanted: Apps
    ) -> None:
        self._dashboard, self._deploy = dashboard, deploy
        self._current, self._wanted, self._sent = current, wanted, current
        self.changed = [n for n, app in wanted.items() if _differences(app, current.get(n, {}))]
        self.removed = [name for name in current if name not in wanted]
        models = [name for name in self.changed if name != FRONT_APP]
        self._reloading = [n for n in models if n in current and _reloads(current[n], wanted[n])]
        self._loading = [n for n in models if n in self._reloading or n not in current]
        self._may_free_room = bool(self.removed) or models != self._loading
        self._surging = set(self._reloading)
        self._loaded: set[str] = set()
        self._rest = current
        self._moved_at = time.monotonic()

    @property
    def is_on_trial(self) -> bool:
        """Some model's new settings have yet to load, and the front still has its old ones."""
        return not self._loaded.issuperset(self._reloading)

    def describe(self) -> list[str]:
        """What `run` would do."""
        steps = {n: "starts" if n in self._loading else "changes in place" for n in self.changed}
        for name in self._reloading:
            keys = _differences(*map(_reloading_keys, (self._current[name], self._wanted[name])))
            steps[name] = f"reloads, for its {', '.join(keys) or 'unfinished change'}"
        is_front_updated = FRONT_APP in steps and FRONT_APP in self._current
        if is_front_updated and _front_settings(self._wanted)[0].get("applied"):
            differs = _differences(*map(_unstamped_front, (self._wanted, self._current)))
            besides = "changes in place, and " if differs else ""
            steps[FRONT_APP] = f"{besides}starts its guards afresh"
        steps |= dict.fromkeys(self.removed, "is removed")
        return [f"{name} {step}" for name, step in steps.items()]

    def run(self, deadline: float) -> None:
        if self._loading and FRONT_APP in self._current.keys() & self._wanted.keys():
            try:
                self._load(deadline, wait_for_room=not self._may_free_room)
            except NoRoom:
                self._rest = self._wanted
                self._load(deadline, wait_for_room=True)
        self._loaded.update(self._loading)
        if self.changed or self.removed:
            self._send(self._wanted)
            wait_for(self._dashboard, self.changed, gone=self.removed, deadline=deadline)

    def undo(self, deadline: float) -> bool:
        """Goes back in the same careful order, and says whether it got there."""
        with suppress(ClusterError, OSError, KeyboardInterrupt):
            Changeover(self._dashboard, self._deploy, self._sent, self._current).run(deadline)
            return True
        self._deploy(self._current)
        return False

    def _load(self, deadline: float, *, wait_for_room: bool) -> None:
        self._send(self._next_step())
        wait_for(
            self._dashboard,
            self._loading,
            deadline=deadline,
            check=self._steer,
            wait_for_room=wait_for_room,
        )

    def _steer(self) -> None:
        reported = self._dashboard.serve_details()["applications"]
        apps = {name: reported[name] for name in self._loading if name in reported}
        self._loaded |= {name for name, app in apps.items() if _has_loaded(app)}
        if self._loaded.issuperset(self._loading):
            self._rest = self._wanted
        for name in self._without_room(apps):
            say(f"{name} has no room for a second copy: its replicas drain first, then reload")
            self._surging.remove(name)
        self._send(self._next_step())

    def _without_room(self, apps: Apps) -> list[str]:
        """Those that draining can help. A replica that is loading or draining may yet free room."""
        moving = [r for app in apps.values() for r in replicas_of(app) if r["state"] != "RUNNING"]
        if not moving or not all(map(is_unplaced, moving)):
            self._moved_at = time.monotonic()
        if time.monotonic() - self._moved_at < _ROOM_PATIENCE_S:
            return []
        self._moved_at = time.monotonic()
        return [
            name
            for name in sorted(self._surging & apps.keys())
            if any(map(self._dashboard.waits_for_busy_nodes, replicas_of(apps[name])))
        ]

    def _next_step(self) -> Apps:
        apps = copy.deepcopy(self._rest | {name: self._wanted[name] for name in self._loading})
        for name in self._surging:
            _engine(apps[name])[_SURGE] = _SURGE_PERCENT
        # An engine declines prompts from another tokenizer, so the front follows each model's.
        for name in self._reloading:
            model = apps[name]["args"]["model"]
            followed = self._wanted if name in self._loaded else self._current
            if settings := _front_settings(followed)[0]["models"].get(model):
                for front in _front_settings(apps):
                    front["models"][model] = settings
        return apps

    def _send(self, apps: Apps) -> None:
        if apps != self._sent:
            self._sent = apps
            self._deploy(apps)


def _has_loaded(app: Json) -> bool:
    pool = app["deployments"].get(ENGINE_DEPLOYMENT, {})
    return bool(pool.get("num_running_replicas_at_target_version")) or is_ready(app)


def _reloads(deployed: Json, wanted: Json) -> bool:
    """A surge that is still set was left by an `apply` that did not finish."""
    return deployed["args"] != wanted["args"] or _SURGE in _engine(deployed)


def _reloading_keys(app: Json) -> Json:
    keys: Json = app["args"] | app["args"]["settings"] | {"settings": None}
    return {"files" if key == "pin" else key: value for key, value in keys.items()}


def _engine(app: Json) -> Json:
    pools: list[Json] = app["deployments"]
    return next(pool for pool in pools if pool["name"] == ENGINE_DEPLOYMENT)


def _front_settings(apps: Apps) -> list[Json]:
    return [pool["user_config"] for pool in apps[FRONT_APP]["deployments"]]


def _unstamped_front(apps: Apps) -> Json:
    front = copy.deepcopy(apps[FRONT_APP])
    for pool in front["deployments"]:
        pool["user_config"].pop("applied", None)
    return front


def _differences(one: Json, other: Json) -> list[str]:
    """The keys whose values differ. Null is the same as absent."""
    return sorted(key for key in one | other if one.get(key) != other.get(key))
