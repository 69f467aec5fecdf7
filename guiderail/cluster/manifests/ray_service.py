"""The KubeRay RayService for a config. It refers to the objects in k8s/base by name."""

import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import PurePosixPath

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import Finding, Key
from guiderail.cluster.loopback import LOOPBACK
from guiderail.cluster.manifests.serve_config import (
    ROLE_LABEL,
    SERVE_ENVIRONMENT,
    Json,
    Site,
    front_replicas,
    longest_drain_s,
)
from guiderail.deployments.engine.config.placement import logical_cpus, workers
from guiderail.deployments.engine.config.prefill import all_pools
from guiderail.deployments.settings import API_KEYS_VARIABLE, REDIS_URL_VARIABLE, ModelSettings

_NAME = "guiderail"
_MODELS_PATH = "/models"
_PODS_OWN_FOLDERS = {"", "bin", "dev", "etc", "lib", "proc", "sys", "usr"}
_USER_ID = 1000
_GRACE_MARGIN_S = 60
_FRONT_POD_CPUS = 4
_RAY_PORTS = {6379: "state", 8080: "metrics", 8265: "dashboard", 10001: "clients", 52365: "agent"}
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"


@dataclass(frozen=True)
class _Size:
    cpus: int
    memory_gib: int
    shared_memory_gib: int = 1
    """Counts towards `memory_gib`."""
    gpus: int = 0

    def with_host_tiers(self, pools: Iterable[ModelSettings]) -> "_Size":
        """Each pod of a replica that spans nodes needs room for the whole tier."""
        gib = math.ceil(sum(one.kv_tiers.host_bytes for one in pools if one.kv_tiers) / 2**30)
        shared = self.shared_memory_gib + gib
        return replace(self, memory_gib=self.memory_gib + gib, shared_memory_gib=shared)


def kubernetes_faults(config: Config) -> Iterator[Finding]:
    if config.http.host == LOOPBACK:
        yield Finding(("http", "host"), "nothing reaches a pod's loopback; leave it out")
    if use := _RAY_PORTS.get(config.http.port or 0):
        yield Finding(("http", "port"), f"on Kubernetes, Ray has this port for its {use}")
    for name, model in config.models.items():
        for resource in model.rdma:
            if not re.fullmatch(rf"(?!nvidia\.com/gpu$)[a-z0-9.-]+/{_LABEL}", resource):
                message = "on Kubernetes, this names a device plugin's resource, such as rdma/ib"
                yield Finding(("models", name, "rdma", resource), message)
        if any(f"{path}/".split("/")[1] in _PODS_OWN_FOLDERS for path in _kv_directories([model])):
            message = "on Kubernetes, a volume is mounted here: give a new folder, such as /kv"
            yield Finding(("models", name, "kv_tiers", "directory"), message)
        yield from _label_faults(("models", name), model.node_labels)
        if model.prefill:
            yield from _label_faults(("models", name, "prefill"), model.prefill.node_labels or {})


def _label_faults(parent: Key, labels: dict[str, str]) -> Iterator[Finding]:
    for label, value in labels.items():
        if not re.fullmatch(rf"([a-z0-9.-]{{1,253}}/)?{_LABEL}=({_LABEL})?", f"{label}={value}"):
            rule = "up to 63 letters, digits and . _ - with a letter or digit at each end"
            message = f"on Kubernetes, a label's name and its value are each {rule}"
            yield Finding((*parent, "node_labels", label), message)


def ray_service(config: Config, site: Site, serve_yaml: str) -> Json:
    pods = _Pods(config, site)
    if site.device == "gpu":
        engines = (_gpu_group(pods, *pool) for pool in all_pools(config.models).items())
        groups = [_front_group(pods, config), *engines]
    else:
        groups = [_cpu_group(pods, config)]
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": {"name": _NAME},
        "spec": {
            "excludeHeadPodFromServeSvc": True,
            "upgradeStrategy": {"type": "NewCluster"},
            "rayClusterDeletionDelaySeconds": pods.drain_s,
            "serveConfigV2": serve_yaml,
            "rayClusterConfig": {
                "rayVersion": version("ray"),
                "authOptions": {"mode": "token", "secretName": f"{_NAME}-ray-token"},
                "enableInTreeAutoscaling": True,
                "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": 300},
                "gcsFaultToleranceOptions": {
                    "redisAddress": f"{_NAME}-gcs-redis:6379",
                    "redisPassword": _from_secret("gcs-redis-password"),
                },
                "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": pods.head()},
                "workerGroupSpecs": groups,
            },
        },
    }


class _Pods:
    def __init__(self, config: Config, site: Site) -> None:
        self.drain_s = math.ceil(longest_drain_s(config))
        self._site = site
        self._keys_optional = config.auth.allow_anonymous or bool(config.auth.keys_file)

    def head(self) -> Json:
        size = _Size(cpus=2, memory_gib=8) if self._site.device == "gpu" else _Size(1, 4)
        template = self._template("head", size)
        template["spec"]["containers"][0]["ports"] += [
            {"name": "gcs-server", "containerPort": 6379},
            {"name": "dashboard", "containerPort": 8265},
        ]
        return template

    def worker(self, role: str, size: _Size, pools: Collection[ModelSettings] = ()) -> Json:
        template = self._template(role, size.with_host_tiers(pools))
        _mount_kv(template["spec"], _kv_directories(pools))
        # Serve moves replicas off a draining node, and the node ends once their streams have.
        drain = (
            'ray drain-node --address "$RAY_ADDRESS" --reason DRAIN_NODE_REASON_PREEMPTION'
            f" --reason-message pod-deleted --deadline-remaining-seconds {self.drain_s}"
            " && while pgrep -x raylet >/dev/null; do sleep 2; done"
        )
        template["spec"]["terminationGracePeriodSeconds"] = self.drain_s + _GRACE_MARGIN_S
        # KubeRay adds the liveness probe, on the raylet: a lost ingress must not restart an engine.
        template["spec"]["containers"][0] |= {
            "readinessProbe": {
                "httpGet": {"path": "/live", "port": self._site.port},
                "periodSeconds": 5,
                "timeoutSeconds": 3,
                "failureThreshold": 2,
            },
            "lifecycle": {"preStop": {"exec": {"command": ["bash", "-c", drain]}}},
        }
        if size.gpus:
            template["spec"]["tolerations"] = [
                {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
            ]
        return template

    def _template(self, role: str, size: _Size) -> Json:
        limits: Json = {"memory": f"{size.memory_gib}Gi"}
        if size.gpus:
            limits["nvidia.com/gpu"] = size.gpus
        container = {
            "name": "ray",
            "image": f"{_NAME}:{version(_NAME)}-{self._site.device}",
            "env": self._environment(),
            "ports": [
                {"name": "serve", "containerPort": self._site.port},
                {"name": "metrics", "containerPort": 8080},
            ],
            # A CPU limit would throttle the loop that feeds the GPUs.
            "resources": {"requests": {"cpu": size.cpus} | limits, "limits": limits},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [
                {"name": "models", "mountPath": _MODELS_PATH},
                {"name": "shared-memory", "mountPath": "/dev/shm"},
            ],
        }
        shared_memory = {"medium": "Memory", "sizeLimit": f"{size.shared_memory_gib}Gi"}
        return {
            "metadata": {"labels": {ROLE_LABEL: role}},
            "spec": {
                "securityContext": {
                    "runAsNonRoot": True,
                    "runAsUser": _USER_ID,
                    "fsGroup": _USER_ID,
                    "fsGroupChangePolicy": "OnRootMismatch",
                },
                "containers": [container],
                "volumes": [
                    {"name": "models", "persistentVolumeClaim": {"claimName": f"{_NAME}-models"}},
                    {"name": "shared-memory", "emptyDir": shared_memory},
                ],
            },
        }

    def _environment(self) -> list[Json]:
        plain = SERVE_ENVIRONMENT | {
            "HF_HOME": f"{_MODELS_PATH}/.huggingface",
            "VLLM_CACHE_ROOT": f"{_MODELS_PATH}/.vllm",
            # Ray would otherwise claim the shared memory that vLLM's workers talk through.
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(512 << 20),
        }
        return [
            *({"name": name, "value": value} for name, value in plain.items()),
            {"name": API_KEYS_VARIABLE, **_from_secret("api-keys", optional=self._keys_optional)},
            {"name": REDIS_URL_VARIABLE, **_from_secret("grammar-redis-url")},
            {"name": "HF_TOKEN", **_from_secret("hf-token", optional=True)},
        ]


def _kv_directories(pools: Iterable[ModelSettings]) -> list[str]:
    """Those that are not on the models' volume, which is shared already."""
    paths = {pool.kv_tiers.directory for pool in pools if pool.kv_tiers}
    return sorted(
        one for one in paths if one and not PurePosixPath(one).is_relative_to(_MODELS_PATH)
    )


def _mount_kv(pod: Json, directories: list[str]) -> None:
    if directories:
        pod["volumes"].append({"name": "kv", "persistentVolumeClaim": {"claimName": f"{_NAME}-kv"}})
        pod["containers"][0]["volumeMounts"] += [
            {"name": "kv", "mountPath": path, "subPath": path.lstrip("/")} for path in directories
        ]


def _from_secret(key: str, *, optional: bool = False) -> Json:
    reference: Json = {"name": _NAME, "key": key}
    return {"valueFrom": {"secretKeyRef": reference | ({"optional": True} if optional else {})}}


def _front_group(pods: _Pods, config: Config) -> Json:
    bounds = front_replicas(config).values()
    return _group(
        "front",
        least=math.ceil(sum(replicas.min for replicas in bounds) / _FRONT_POD_CPUS),
        # One more, for the replicas that leave a draining pod.
        most=math.ceil(sum(replicas.max for replicas in bounds) / _FRONT_POD_CPUS) + 1,
        ray_cpus=_FRONT_POD_CPUS,
        template=pods.worker("front", _Size(_FRONT_POD_CPUS, memory_gib=16)),
    )


def _gpu_group(pods: _Pods, name: str, model: ModelSettings) -> Json:
    gpus = min(workers(model), model.gpus_per_node)
    size = _Size(cpus=4 + 4 * gpus, memory_gib=64 * gpus, shared_memory_gib=4 * gpus, gpus=gpus)
    template = pods.worker("engine", size, [model])
    if model.rdma:
        [container] = template["spec"]["containers"]
        for amounts in container["resources"].values():
            amounts |= model.rdma
        container["securityContext"]["capabilities"]["add"] = ["IPC_LOCK"]
    if selector := {k: v for k, v in model.node_labels.items() if not k.startswith("ray.io/")}:
        template["spec"]["nodeSelector"] = selector
    group = _group(_group_name(name), model.replicas.min, model.replicas.max, size.cpus, template)
    labels = model.node_labels | {ROLE_LABEL: "engine"}
    return {"numOfHosts": math.ceil(workers(model) / gpus), "labels": labels} | group


def _cpu_group(pods: _Pods, config: Config) -> Json:
    """A trial: each pod has room for the front and for one replica of every pool."""
    pools = all_pools(config.models).values()
    engine_cpus = sum(logical_cpus(pool, "cpu") for pool in pools)
    front = front_replicas(config).values()
    bounds = [*front, *(pool.replicas for pool in pools)]
    labels = {k: v for pool in pools for k, v in pool.node_labels.items()}
    group = _group(
        "cpu",
        least=1,
        most=max(replicas.max for replicas in bounds) + 1,
        ray_cpus=len(front) + engine_cpus,
        template=pods.worker(
            "front", _Size(1 + engine_cpus, memory_gib=4 + 6 * engine_cpus), pools
        ),
    )
    return group | ({"labels": labels} if labels else {})


def _group(name: str, least: int, most: int, ray_cpus: int, template: Json) -> Json:
    # `replicas` is the autoscaler's to write: giving it would undo its work at every apply.
    return {
        "groupName": name,
        "minReplicas": least,
        "maxReplicas": most,
        "rayStartParams": {"num-cpus": str(ray_cpus)},
        "template": template,
    }


def _group_name(model: str) -> str:
    """A short DNS label that no other model shares."""
    label = re.sub(r"[^a-z0-9]+", "-", model.lower())[:16].strip("-")
    return f"gpu-{label}" if label == model else f"gpu-{label}-{zlib.crc32(model.encode()):08x}"
