"""`guiderail apply`: moves a running cluster to a config."""

import time
from dataclasses import replace
from pathlib import Path

from guiderail.cluster.client import preflight
from guiderail.cluster.client.changeover import Apps, Changeover
from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.client.rollout import StartFailure, TimedOut, say, wait_for
from guiderail.cluster.client.weights import fetch_weights
from guiderail.cluster.config.cluster_config import (
    ALL_INTERFACES,
    Config,
    errors_located_in,
    load_config,
    report,
)
from guiderail.cluster.errors import ClusterError, SettingError
from guiderail.cluster.manifests.serve_config import OUR_IMPORT_PATHS, Json, Site, serve_config

_NEEDS_RESTART = "and changing it needs a restart"


def apply_config(path: Path, dashboard: Dashboard, timeout_s: float) -> None:
    serve = checked_serve_config(path, dashboard, download=True)
    roll_out(dashboard, serve, time.monotonic() + timeout_s)
    if dashboard.local:
        replace(dashboard.local, config_path=path.expanduser().absolute()).save()


def checked_serve_config(path: Path, dashboard: Dashboard, *, download: bool) -> Json:
    config = load_config(path)
    with errors_located_in(path):
        config = _with_running_http(config, dashboard.serve_details().get("http_options"))
        if local := dashboard.local:
            if config.redis_url not in (None, local.redis_url):
                raise SettingError(("redis_url",), f"the cluster has another, {_NEEDS_RESTART}")
            local.share_api_keys()
            site = Site.local(config, preflight.installed_device(config))
            return serve_config(checked_here(path, config, site, download=download), site)
    say("Checking the config on the cluster")
    review = preflight.review_on_cluster(dashboard, config)
    report(path, review.findings, elsewhere=True)
    return serve_config(review.pinned(config), Site.remote(config, review.device))


def checked_here(path: Path, config: Config, site: Site, *, download: bool) -> Config:
    """For a cluster on this machine. Returns the config with its models' files pinned."""
    review = preflight.review(config, site)
    report(path, review.findings)
    fetch_weights(config := review.pinned(config), download=download)
    return config


def _with_running_http(config: Config, running: Json | None) -> Config:
    """Serve ignores a change of its HTTP options."""
    if not running:
        return config
    for key in ("host", "port"):
        if getattr(config.http, key) not in (None, running[key]):
            raise SettingError(("http", key), f"the cluster has {running[key]}, {_NEEDS_RESTART}")
    address = {"host": running["host"] or ALL_INTERFACES, "port": running["port"]}
    return config.model_copy(update={"http": config.http.model_copy(update=address)})


def roll_out(dashboard: Dashboard, serve: Json, deadline: float) -> None:
    details = dashboard.serve_details()
    wanted: Apps = {app["name"]: app for app in serve["applications"]}
    current, others = split_applications(details, wanted)
    if others:
        say(f"Leaving other applications as they are: {', '.join(others)}")

    def deploy(apps: Apps) -> None:
        dashboard.deploy(serve | {"applications": [*apps.values(), *others.values()]})

    change = Changeover(dashboard, deploy, current, wanted)
    patience_s = deadline - time.monotonic()
    try:
        change.run(deadline)
    except (ClusterError, OSError, KeyboardInterrupt) as stop:
        if isinstance(stop, StartFailure):
            say(f"{str(stop).splitlines()[0]}\nGoing back to the last config")
        elif not change.is_on_trial:
            raise
        # Left alone, new engines could take over from old ones that the front is still set up for.
        why = f"Timed out.{stop.states}" if isinstance(stop, TimedOut) else str(stop)
        outcome = _take_back(change, time.monotonic() + patience_s)
        raise ClusterError(f"{why or 'Interrupted.'}\n{outcome}") from None

    # A model that was in trouble already must not undo a change, such as moving traffic off it.
    apps = details["applications"]
    unchanged = {name: apps[name]["status"] for name in wanted if name not in change.changed}
    if under_way := [name for name, state in unchanged.items() if state == "DEPLOYING"]:
        wait_for(dashboard, under_way, deadline=deadline)
    for name, state in unchanged.items():
        if state not in ("RUNNING", "DEPLOYING"):
            say(f"{name} is unchanged, and is {state}; see `guiderail status`")
    say("Applied." if change.changed or change.removed else "Nothing to change.")


def _take_back(change: Changeover, deadline: float) -> str:
    try:
        state = "is back at" if change.undo(deadline) else "is going back to"
    except ClusterError as error:
        return f"The change is half made, so apply a config again. Going back failed: {error}"
    return f"The cluster {state} its last config."


def split_applications(details: Json, wanted: Apps) -> tuple[Apps, Apps]:
    """Ours, and those of other people that Serve would delete unless they were sent again."""
    ours: Apps = {}
    others: Apps = {}
    for name, app in details["applications"].items():
        if app["status"] == "DELETING":
            continue
        deployed = app.get("deployed_app_config")
        if deployed and deployed["import_path"].startswith(OUR_IMPORT_PATHS):
            ours[name] = deployed
        elif name in wanted or app["route_prefix"] == "/":
            taken = "name" if name in wanted else "route /"
            raise ClusterError(f"The Serve application `{name}` has the {taken} that we need.")
        elif deployed:
            others[name] = deployed
    return ours, others
