"""`guiderail status`: Serve's view of the replicas, joined with the ingress's view of the load."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import httpx
from rich.console import Console
from rich.table import Table
from rich.text import Text

from guiderail.cluster.client.dashboard import Dashboard, connect, is_on_this_machine
from guiderail.cluster.client.failures import last_exception
from guiderail.cluster.client.rollout import count_states
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.manifests.serve_config import INGRESS, OUR_IMPORT_PATHS, Json
from guiderail.deployments.ingress.http.keys import read_keys
from guiderail.deployments.messages import PROMPT_SOURCES
from guiderail.deployments.settings import (
    API_KEYS_VARIABLE,
    ENGINE_DEPLOYMENT,
    FRONT_APP,
    AuthSettings,
)

_TROUBLES = {
    "missing_models": "Below their least replicas",
    "missing_prefill_pools": "Below their least prefillers",
    "missing_deployments": "Below their least replicas",
    "stalled_models": "A replica is in a long step, and takes no new turn",
    "silent_models": "A replica, or Serve's controller, has stopped reporting",
    "redis_is_down": "Redis does not answer: no response is stored, and no grammar is shared.",
}


def collect_status(dashboard: Dashboard, url: str | None) -> Json:
    apps, url = _apps_and_url(dashboard, url)
    key, warning = api_key(dashboard, apps[FRONT_APP]), None
    try:
        live = ask_api(url, "/status", key, API_KEYS_VARIABLE)
    except ClusterError as error:  # Serve's half matters most when the ingress is down.
        live, warning = {}, f"No load, arms or cache: {error}"
    troubles = live.get("troubles") or {"redis_is_down": live.get("redis_is_down")}
    troubles = {kind: names for kind, names in troubles.items() if names}
    warning = warning or "\n".join(map(_in_words, troubles.items())) or None
    models = {}
    for app in apps.values():
        deployed = app.get("deployed_app_config") or {}
        engines = app["deployments"].get(ENGINE_DEPLOYMENT)
        if deployed.get("import_path") in [f"{path}:engine_pool" for path in OUR_IMPORT_PATHS]:
            name = deployed["args"]["model"]
            pool = live.get("models", {}).get(name, {})
            load, moves = pool.get("replicas", []), pool.get("moves", {})
            models[name] = _deployment(engines or app) | {"load": load, "moves": moves}
            models[name]["prompt_tokens"] = _by_source(load)
    return {
        "url": url,
        "dashboard_url": dashboard.url,
        "models": models,
        "front": {name: _deployment(d) for name, d in apps[FRONT_APP]["deployments"].items()},
        "arms": live.get("arms", []),
        "guards": live.get("guards", {}),
        "cache": live.get("cache") or {},
        "troubles": troubles,
        "warning": warning,
    }


def _in_words(trouble: tuple[str, Any]) -> str:
    kind, names = trouble
    words = _TROUBLES.get(kind, kind)
    return f"{words}: {', '.join(names)}" if isinstance(names, list) else words


def ask_cluster(address: str | None, token: str | None, url: str | None, path: str) -> Any:
    dashboard = connect(address, token)
    apps, url = _apps_and_url(dashboard, url)
    return ask_api(url, path, api_key(dashboard, apps[FRONT_APP]), API_KEYS_VARIABLE)


def _apps_and_url(dashboard: Dashboard, url: str | None) -> tuple[Json, str]:
    details = dashboard.serve_details()
    if FRONT_APP not in details["applications"]:
        raise ClusterError("Guiderail is not deployed on this cluster. Run `guiderail apply`.")
    url = url or str(httpx.URL(dashboard.url).copy_with(port=details["http_options"]["port"]))
    return details["applications"], url


def _deployment(details: Json) -> Json:
    """Also takes an application whose deployments do not exist yet."""
    bounds = details.get("deployment_config", {}).get("autoscaling_config") or {}
    return {
        "status": details["status"],
        "message": details["message"],
        "min": bounds.get("min_replicas"),
        "max": bounds.get("max_replicas"),
        "target": details.get("target_num_replicas"),
        "replicas": [
            {"id": replica["replica_id"]} | {k: replica.get(k) for k in ("state", "node_ip", "pid")}
            for replica in details.get("replicas", [])
        ],
    }


def _by_source(load: list[Json]) -> dict[str, int]:
    """A replica of an earlier release does not count them."""
    counts = [replica.get("prompt_tokens", {}) for replica in load]
    return {source: sum(one.get(source, 0) for one in counts) for source in PROMPT_SOURCES}


def api_key(dashboard: Dashboard, front: Json | None) -> str | None:
    auth = AuthSettings()
    if dashboard.local and front and INGRESS in front["deployments"]:
        dashboard.local.share_api_keys()
        settings = front["deployments"][INGRESS]["deployment_config"]["user_config"]
        auth = AuthSettings(**settings.get("auth", {}))
        if auth.keys_file and dashboard.local.operator_key:
            return dashboard.local.operator_key
    try:
        return next(iter(read_keys(auth)), None)
    except OSError:
        return None


def ask_api(url: str, path: str, key: str | None, key_variable: str) -> Any:
    try:
        response = httpx.get(
            url.rstrip("/").removesuffix("/v1") + path,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=20,
            trust_env=not is_on_this_machine(url),
        )
        if response.status_code == 401:
            raise ClusterError(f"set {key_variable} to a key of the API.")
        # This header tells the API's own refusal from that of a proxy or another server.
        if response.is_error and "request-id" in response.headers:
            raise ClusterError(response.json()["error"]["message"])
        return response.raise_for_status().json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
        raise ClusterError(f"{url} failed (see --url): {error}") from None


def print_status(status: Json, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(status, indent=2))
        return
    console, models = plain_console(), status["models"].items()

    def show(headers: Iterable[str], rows: list[list[Any]]) -> None:
        if rows:
            console.print("", table_of(headers, rows))

    console.print(f"API {status['url']}/v1   Dashboard {status['dashboard_url']}")
    show(
        ["Model", "Status", "Replicas", "Bounds", "Running", "Queued", "KV held", "Moves"],
        [[name, *_replica_cells(model), *_load_cells(model)] for name, model in models],
    )
    sources = [[name, *model.get("prompt_tokens", {}).values()] for name, model in models]
    used = [row for row in sources if any(row[1:])]
    show(["Prompt tokens", "GPU", *map(str.title, PROMPT_SOURCES[1:])], used)
    front = [[name, *_replica_cells(details)] for name, details in status["front"].items()]
    show(["Deployment", "Status", "Replicas", "Bounds"], front)
    show(_ARM_COLUMNS.values(), [[*map(arm.get, _ARM_COLUMNS)] for arm in status["arms"]])
    cache = [[kind, *map(counts.get, _CACHE_COLUMNS)] for kind, counts in status["cache"].items()]
    show(["Grammar cache", *_CACHE_COLUMNS.values()], cache)
    for route, guard in status.get("guards", {}).items():
        console.print(f"\n{guard_state(route, guard)}")
    for name, details in (status["models"] | status["front"]).items():
        if details["message"]:
            console.print(f"\n{name}: {last_exception(details['message'])}")
    if status["warning"]:
        console.print(f"\n{status['warning']}")


def guard_state(route: str, guard: Json) -> str:
    canary, reason = guard["canary"], guard["reason"]
    if guard["tripped"]:
        at = datetime.fromtimestamp(guard["tripped_at"], UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        held = "Its weight is 0 until the next apply."
        return f"The guard of {route} stopped {canary} at {at}: {reason}. {held}"
    seen = f"{guard['conversations']:,} conversations, and needs {guard['min_conversations']:,}"
    doubt = f" It holds back: {reason}." if reason else ""
    return f"The guard of {route} watches {canary}. It has seen {seen}.{doubt}"


_ARM_COLUMNS = {
    "route": "Route",
    "model": "Arm",
    "weight": "Weight",
    "requests": "Requests",
    "errors": "Errors",
    "refusals": "Refusals",
    "fallbacks": "Fallbacks",
    "first_token_s": "First token, s",
    "tokens_per_s": "Tokens/s",
    "calls": "Calls",
    "fitting_share": "Share that fit",
}

_CACHE_COLUMNS = {
    "hits": "Hits",
    "misses": "Misses",
    "compiles": "Compiles",
    "refusals": "Refusals",
    "compile_seconds": "Compiling, s",
    "engine_loads": "Engine loads",
    "engine_compiles": "Engine compiles",
}


def _replica_cells(details: Json) -> list[Any]:
    replicas = count_states(details["replicas"])
    bounds = None if details["max"] is None else f"{details['min']} to {details['max']}"
    return [details["status"].lower(), replicas or "none", bounds]


def _load_cells(model: Json) -> list[Any]:
    running, queued, held, size = (
        sum(replica.get(key, 0) for replica in model["load"]) if model["load"] else None
        for key in ("running", "queued", "resident_tokens", "kv_tokens")
    )
    moves = ", ".join(f"{count} {why}" for why, count in model.get("moves", {}).items() if count)
    return [running, queued, f"{(held or 0) / size:.0%}" if size else None, moves or None]


def plain_console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def table_of(headers: Iterable[str], rows: Iterable[list[Any]]) -> Table:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    return table


def print_figures(names: list[str], figures: Iterable[str], rows: Iterable[list[Any]]) -> None:
    table = table_of([*names, *figures], rows)
    for column in table.columns[len(names) :]:
        column.justify = "right"
    Console(width=1000).print(table)  # At a narrow terminal's own width, a figure would be cut.


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{round(value, 2):g}"
    return "-" if value is None else str(value)
