"""`guiderail up`: a cluster on this machine, in the foreground."""

import json
import os
import secrets
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from guiderail.cluster.client import preflight
from guiderail.cluster.client.apply import checked_here
from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.client.local_state import LocalCluster, claim_state_dir, write_private
from guiderail.cluster.client.rollout import StartFailure, say, wait_for
from guiderail.cluster.config.cluster_config import Config, errors_located_in, load_config
from guiderail.cluster.errors import ClusterError, SettingError
from guiderail.cluster.local.node import NodePlan
from guiderail.cluster.local.node_process import NodeProcess
from guiderail.cluster.local.ports import bind_error, free_ports
from guiderail.cluster.local.private_redis import prepare_redis, redis_error
from guiderail.cluster.loopback import LOOPBACK, bind_worker_to_loopback, loopback_environment
from guiderail.cluster.manifests.serve_config import (
    SERVE_ENVIRONMENT,
    Site,
    front_replicas,
    has_password,
    serve_config,
)
from guiderail.deployments.engine.config.placement import logical_cpus, workers
from guiderail.deployments.engine.config.prefill import all_pools, pools_of
from guiderail.deployments.redis_urls import check_redis_url
from guiderail.deployments.settings import (
    API_KEYS_VARIABLE,
    OPERATOR_KEY_VARIABLE,
    REDIS_URL_VARIABLE,
    RESPONSES_REDIS_URL_VARIABLE,
    Device,
    redis_url_on_node,
)

_DASHBOARD_PORT = 8265
_SPARE_CPUS = 64
"""Logical CPUs cost nothing, and a later `apply` cannot add any."""
_HEALTH_TIMEOUT_S = 120
_LAST_WRITES_S = 1
"""Ingresses write usage and records in batches."""

# One node that shares its cores with the engines: no idle workers, and slower housekeeping.
_QUIET_NODE = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_SERVE_HAPROXY_NBTHREAD": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "3",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "500",
    "RAY_metrics_report_interval_ms": "2000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_event_stats": "0",
}


def run_local_cluster(config_path: Path, port: int | None) -> None:
    # Until there is something to clean up, Ctrl-C need not wait for a download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    config = load_config(config_path)
    _check_redis_variables()
    with claim_state_dir() as state, errors_located_in(config_path):
        site = Site.local(config, preflight.installed_device(config), port)
        _check_port(site)
        say(f"Fetching {', '.join(config.models)}")
        config = checked_here(config_path, config, site, download=True)
        _check_port(site)
        with suppress(KeyboardInterrupt):
            _run(config, config_path.expanduser().absolute(), site, state)
    say("Stopped.")


def _check_redis_variables() -> None:
    for variable in filter(os.environ.get, (REDIS_URL_VARIABLE, RESPONSES_REDIS_URL_VARIABLE)):
        try:
            check_redis_url(os.environ[variable], variable)
        except ValueError as error:
            raise ClusterError(str(error)) from None


def _check_port(site: Site) -> None:
    if error := bind_error(site.host, site.port):
        raise ClusterError(
            f"Cannot listen on port {site.port}: {error}. Choose another with --port or http.port."
        )


def _run(config: Config, config_path: Path, site: Site, state: Path) -> None:
    ports = free_ports(besides=site.port)
    redis_url = redis_url_on_node(config.redis_url)
    redis = None if redis_url else prepare_redis(state / "redis", next(ports))
    if redis:
        redis_url = redis.url
        say("Starting Ray, and a private Redis")
    elif redis_url:
        say("Starting Ray")
    else:
        say("Starting Ray. No redis-server is on PATH, so grammars are cached in memory only")

    dashboard_is_free = site.port != _DASHBOARD_PORT and not bind_error(LOOPBACK, _DASHBOARD_PORT)
    plan = NodePlan(
        run_dir=tempfile.mkdtemp(prefix="guiderail-", dir="/tmp"),
        logs_dir=str(state / "logs"),
        cpus=_cpus_at_full_scale(config, site.device) + _SPARE_CPUS,
        dashboard_port=_DASHBOARD_PORT if dashboard_is_free else next(ports),
        metrics_port=next(ports),
        redis_command=redis.command if redis else None,
    )
    token = secrets.token_hex(32)
    write_private(state / "token", token)

    environment = _node_environment(state, plan, ports, redis_url)
    environment[OPERATOR_KEY_VARIABLE] = operator_key = secrets.token_hex(32)
    if has_password(config.responses_redis_url):
        environment[RESPONSES_REDIS_URL_VARIABLE] = config.responses_redis_url or ""
    with NodeProcess(plan, environment).running() as node:
        started = node.wait_until_started()
        _check_gpus(config, site, started["gpus"])
        if redis_url and (error := redis_error(redis_url)):
            say(f"Going on without Redis until it answers: {error}")
        cluster = LocalCluster(
            pid=os.getpid(),
            url=f"http://{LOOPBACK}:{site.port}",
            dashboard_url=f"http://{LOOPBACK}:{plan.dashboard_port}",
            metrics_url=f"http://{LOOPBACK}:{plan.metrics_port}/metrics",
            ray_address=started["address"],
            config_path=config_path,
            token=token,
            redis_url=redis_url,
            api_keys=os.environ.get(API_KEYS_VARIABLE, ""),
            operator_key=operator_key,
        )
        cluster.save()
        _deploy(cluster, serve_config(config, site), node)
        say(_welcome(cluster, config, state))
        with suppress(KeyboardInterrupt):
            while True:
                node.check()
                time.sleep(1)
        time.sleep(_LAST_WRITES_S)


def _cpus_at_full_scale(config: Config, device: Device) -> int:
    front = sum(replicas.max for replicas in front_replicas(config).values())
    pools = all_pools(config.models).values()
    return front + sum(logical_cpus(pool, device) * pool.replicas.max for pool in pools)


def _check_gpus(config: Config, site: Site, gpus: float) -> None:
    needed = 0
    for name, model in config.models.items() if site.device == "gpu" else ():
        needed += sum(workers(pool) * pool.replicas.min for pool in pools_of(name, model).values())
        if needed > gpus:
            message = f"brings the GPUs needed to {needed}, and this machine has {gpus:g}"
            raise SettingError(("models", name), message)


def _node_environment(
    state: Path, plan: NodePlan, ports: Iterator[int], redis_url: str | None
) -> dict[str, str]:
    haproxy = Path(plan.run_dir, "haproxy")
    haproxy.mkdir()
    hook = bind_worker_to_loopback
    own = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(state / "token"),
        "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{hook.__module__}.{hook.__name__}",
        # Ray jobs call `python`, and vLLM calls tools that are installed beside it.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        REDIS_URL_VARIABLE: redis_url or "",
        # Serve's defaults for these are shared by every cluster on the machine.
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(next(ports)),
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(next(ports)),
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(haproxy / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(haproxy / "a.sock"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(haproxy / "e.sock"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(haproxy / "m.sock"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(haproxy),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(haproxy / "server-state"),
        # For a UDP target, HAProxy opens a socket on all interfaces.
        "RAY_SERVE_HAPROXY_LOG_TARGET": str(haproxy / "log.sock"),
    }
    of_another_cluster = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_SKIP_METRICS")
    inherited = {k: v for k, v in os.environ.items() if k not in of_another_cluster}
    return SERVE_ENVIRONMENT | _QUIET_NODE | inherited | loopback_environment(state / "home") | own


def _deploy(cluster: LocalCluster, serve: dict[str, Any], node: NodeProcess) -> None:
    dashboard = Dashboard(cluster.dashboard_url, cluster.token, cluster)
    say("Loading")
    dashboard.deploy(serve)
    try:
        wait_for(dashboard, [app["name"] for app in serve["applications"]], check=node.check)
    except StartFailure as failure:
        raise ClusterError(f"{failure}\nLogs: {node.plan.logs_dir}") from None
    deadline = time.monotonic() + _HEALTH_TIMEOUT_S
    with httpx.Client(trust_env=False) as client:
        while time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if client.get(f"{cluster.url}/health").is_success:
                    return
            node.check()
            time.sleep(0.25)
    raise ClusterError(f"{cluster.url}/health does not answer 200. Logs: {node.plan.logs_dir}")


def _welcome(cluster: LocalCluster, config: Config, state: Path) -> str:
    body = {"model": next(iter(config.models)), "messages": [{"role": "user", "content": "Hello"}]}
    has_keys = cluster.api_keys or config.auth.keys_file
    key_header = ' -H "Authorization: Bearer $API_KEY"' if has_keys else ""
    return f"""
Guiderail is ready. Ctrl-C stops it.

  API        {cluster.url}/v1
  Dashboard  {cluster.dashboard_url}  (log in with: cat {shlex.quote(str(state / "token"))})
  Metrics    {cluster.metrics_url}  (takes the same token)
  Logs       {state / "logs"}

  curl {cluster.url}/v1/chat/completions -H 'Content-Type: application/json'{key_header} \\
    -d '{json.dumps(body)}'
"""
