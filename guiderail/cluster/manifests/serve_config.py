"""The one declarative Serve config behind `up`, `apply` and `render`.

Serve restarts a whole application when its `args` change, and applies `user_config` and replica
bounds in place. So `args` hold only what must reload a model, and the front has none.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qs, urlsplit

from guiderail.cluster.config.cluster_config import ALL_INTERFACES, Config
from guiderail.cluster.loopback import LOOPBACK
from guiderail.deployments.engine.config.placement import placement_options
from guiderail.deployments.engine.config.prefill import all_pools
from guiderail.deployments.engine.config.vllm_arguments import max_running
from guiderail.deployments.settings import (
    ENGINE_DEPLOYMENT,
    FRONT_APP,
    Device,
    EngineSettings,
    FrontSettings,
    ModelSettings,
    Replicas,
    ServingSettings,
    engine_app,
)

Json = dict[str, Any]

INGRESS = "Ingress"
PREPROCESSOR = "Preprocessor"
GRAMMAR_SERVICE = "GrammarService"
POOL_ROOT = "Pool"
BUILDERS = "guiderail.cluster.manifests.applications"
OUR_IMPORT_PATHS = (BUILDERS, "guiderail.cluster.applications")
"""The second is what an earlier release has applied."""
DEFAULT_PORT = 8000
ROLE_LABEL = "guiderail-role"
"""Front replicas avoid nodes where this is `engine`, so that an idle GPU node can be released."""

# Ray reads these at import, so every node needs them.
SERVE_ENVIRONMENT = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # HAProxy reloads when ingress replicas change, and then cuts streams that outlast this.
    # It already waits for a response without limit, and retries only a failed connection.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": str(4 * 3600),
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "2",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(512 << 20),
    # A buffered line would reach the log only a thousand requests later.
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "2",
    "RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "2",
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": (
        "guiderail.cluster.manifests.controller_hook.adjust_controller"
    ),
    # vLLM's processes must not keep their GPUs after their replica is killed.
    "RAY_process_group_cleanup_enabled": "1",
    # At Ray's default of 15, any busy process on the node starves the replicas.
    "RAY_worker_niceness": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}

_NO_LIMIT_IN_PRACTICE = 100_000
_FRONT_DRAIN_S = 1800
_LOOK_BACK_S = 12
# Serve replaces a replica after three of these in a row.
_HEALTH_CHECK_TIMEOUT_S = 10
_ROUTERS = "guiderail.deployments.ingress.routing.replica_router"
_SCALING_POLICY = "guiderail.deployments.pressure:replicas_needed"


@dataclass(frozen=True)
class Site:
    """What the place where a config runs adds to it."""

    device: Device
    host: str
    port: int
    redis_url: str | None
    """None makes each replica read the URL from its node's environment."""

    @classmethod
    def local(cls, config: Config, device: Device, port: int | None = None) -> "Site":
        port = port or config.http.port or DEFAULT_PORT
        return cls(device, config.http.host or LOOPBACK, port, redis_url=None)

    @classmethod
    def remote(cls, config: Config, device: Device) -> "Site":
        """Proxies call ingress replicas on other nodes, so the default host is not loopback."""
        return cls(
            device=config.device or device,
            host=config.http.host or ALL_INTERFACES,
            port=config.http.port or DEFAULT_PORT,
            redis_url=None if has_password(config.redis_url) else config.redis_url,
        )


def has_password(url: str | None) -> bool:
    # A password with an unescaped / or # ends up outside the part that urlsplit looks at.
    return "@" in (url or "") or "password" in parse_qs(urlsplit(url or "").query)


def keys_required(config: Config, site: Site) -> bool:
    return site.host != LOOPBACK and not config.auth.allow_anonymous


def front_replicas(config: Config) -> dict[str, Replicas]:
    """Each of them takes one CPU."""
    return {
        INGRESS: config.ingress.replicas,
        PREPROCESSOR: config.preprocessor.replicas,
        GRAMMAR_SERVICE: config.grammar_service.replicas,
    }


def longest_drain_s(config: Config) -> float:
    return max(_FRONT_DRAIN_S, *(model.drain_timeout_s for model in config.models.values()))


def serve_config(config: Config, site: Site) -> Json:
    return {
        "proxy_location": "EveryNode",
        "http_options": {"host": site.host, "port": site.port},
        "applications": [
            _front_app(config, site),
            *(_pool_app(*pool, config, site) for pool in all_pools(config.models).items()),
        ],
    }


def _front_app(config: Config, site: Site) -> Json:
    shared = {name: getattr(config, name) for name in ServingSettings.model_fields}
    responses_url = config.responses_redis_url
    decided = {
        "redis_url": site.redis_url,
        "responses_redis_url": None if has_password(responses_url) else responses_url,
        "keys_required": keys_required(config, site),
        "cors_origins": config.http.cors_origins,
        "applied": datetime.now(UTC).isoformat() if config.guards else "",
    }
    settings = FrontSettings.model_validate(shared | decided)
    user_config = settings.model_dump(mode="json", exclude_defaults=True)
    # An ingress holds a request for its whole stream; the others for as long as they compute.
    # docs/performance.md works these out, under "Sizing".
    targets = {INGRESS: 200, PREPROCESSOR: 2, GRAMMAR_SERVICE: 4}
    deployments: dict[str, Json] = {
        name: {
            "name": name,
            "user_config": user_config,
            "autoscaling_config": _autoscaling(replicas, targets[name], up_s=10, down_s=300),
            "max_ongoing_requests": _NO_LIMIT_IN_PRACTICE,
            "graceful_shutdown_timeout_s": longest_drain_s(config),
            "health_check_period_s": 2,
            "health_check_timeout_s": _HEALTH_CHECK_TIMEOUT_S,
            "ray_actor_options": {"num_cpus": 1, "label_selector": {ROLE_LABEL: "!engine"}},
            "logging_config": {"enable_access_log": False},
        }
        for name, replicas in front_replicas(config).items()
    }
    for name in (INGRESS, PREPROCESSOR):  # Each has work that Serve does not see as requests.
        deployments[name]["autoscaling_config"]["policy"] = {"policy_function": _SCALING_POLICY}
    linked = deployments[PREPROCESSOR]
    linked["request_router_config"] = {"request_router_class": f"{_ROUTERS}.PreprocessorRouter"}
    return {
        "name": FRONT_APP,
        "route_prefix": "/",
        "import_path": f"{BUILDERS}:front",
        "deployments": list(deployments.values()),
    }


def _pool_app(name: str, model: ModelSettings, config: Config, site: Site) -> Json:
    has_no_grammars = model.handoff and model.handoff.role == "prefill"
    reloading_keys = set(EngineSettings.model_fields)
    return {
        "name": engine_app(name),
        "route_prefix": None,
        "import_path": f"{BUILDERS}:engine_pool",
        "args": {
            "model": name,
            "settings": model.model_dump(
                mode="json", include=reloading_keys, exclude_defaults=True
            ),
            "device": site.device,
            "redis_url": site.redis_url,
            "warm_keys": 0 if has_no_grammars else config.grammars.warm_keys,
        },
        "deployments": [
            _engine_deployment(model, site.device),
            {
                "name": POOL_ROOT,
                "autoscaling_config": {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1},
                "ray_actor_options": {"num_cpus": 0},
            },
        ],
    }


def _engine_deployment(model: ModelSettings, device: Device) -> Json:
    running = max_running(model, device)
    capacity = running + model.max_queued
    # A big model takes minutes to load: grow before the batch is full, and shrink late.
    scaling = _autoscaling(model.replicas, max(1, running * 3 // 4), up_s=15, down_s=900)
    placement = placement_options(model, device)
    if model.env:
        placement["ray_actor_options"]["runtime_env"] = {"env_vars": model.env}
    return {
        "name": ENGINE_DEPLOYMENT,
        "user_config": {"max_queued": model.max_queued, "stall_timeout_s": model.stall_timeout_s},
        "autoscaling_config": scaling | {"policy": {"policy_function": _SCALING_POLICY}},
        # The engine declines a request itself, which lets the ingress answer 429 at once.
        "max_ongoing_requests": _NO_LIMIT_IN_PRACTICE + capacity,
        # Holds requests while no replica runs. Twice the pool, since resumed turns wait here too.
        "max_queued_requests": 2 * capacity * model.replicas.max,
        "request_router_config": {
            "request_router_class": f"{_ROUTERS}.AffinityRouter",
            # Serve fetches each replica's load this often, and pushes it to the ingresses.
            "request_routing_stats_period_s": 0.5,
        },
        "graceful_shutdown_timeout_s": model.drain_timeout_s,
        "health_check_period_s": 1,
        "health_check_timeout_s": _HEALTH_CHECK_TIMEOUT_S,
        "logging_config": {"enable_access_log": False},
        **placement,
    }


def _autoscaling(replicas: Replicas, target: int, *, up_s: float, down_s: float) -> Json:
    return {
        "min_replicas": replicas.min,
        "max_replicas": replicas.max,
        "target_ongoing_requests": replicas.target_requests or target,
        "upscale_delay_s": replicas.upscale_delay_s or up_s,
        "downscale_delay_s": replicas.downscale_delay_s or down_s,
        "look_back_period_s": _LOOK_BACK_S,
    }
