"""The pod templates. A change to one makes KubeRay build a second cluster."""

import json
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import PurePosixPath

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.manifests.kubernetes.names import NAME, POD_GROUP_LABEL
from guiderail.cluster.manifests.serve_config import (
    ROLE_LABEL,
    SERVE_ENVIRONMENT,
    Json,
    Site,
    longest_drain_s,
)
from guiderail.deployments.settings import API_KEYS_VARIABLE, REDIS_URL_VARIABLE, ModelSettings

API_PORT = "serve"
"""The Service and the network policy go by this name, so a pod without it gets no clients."""

_MODELS_PATH = "/models"
_USER_ID = 1000
_AGENT_PORT = 52365
_REPLACEMENT_S = 1800
_GRACE_MARGIN_S = 60


@dataclass(frozen=True)
class Size:
    cpus: int
    memory_gib: int
    shared_memory_gib: int = 1
    """Counts towards `memory_gib`."""
    gpus: int = 0

    def with_host_tiers(self, pools: Iterable[ModelSettings]) -> "Size":
        """Each pod of a replica that spans nodes needs room for the whole tier."""
        gib = math.ceil(sum(one.kv_tiers.host_bytes for one in pools if one.kv_tiers) / 2**30)
        shared = self.shared_memory_gib + gib
        return replace(self, memory_gib=self.memory_gib + gib, shared_memory_gib=shared)


class Pods:
    def __init__(self, config: Config, site: Site) -> None:
        self.drain_s = math.ceil(longest_drain_s(config))
        self._site = site
        self._keys_optional = config.auth.allow_anonymous or bool(config.auth.keys_file)

    def head(self) -> Json:
        size = Size(cpus=2, memory_gib=8) if self._site.device == "gpu" else Size(1, 4)
        template = self._template("head", size)
        template["spec"]["containers"][0]["ports"] += [
            # KubeRay takes the Service's ports from the head, though it leaves the head out.
            {"name": API_PORT, "containerPort": self._site.port},
            {"name": "gcs-server", "containerPort": 6379},
            {"name": "dashboard", "containerPort": 8265},
        ]
        return template

    def front(self, size: Size, pools: Collection[ModelSettings] = ()) -> Json:
        template = self._worker("front", size, pools)
        [container] = template["spec"]["containers"]
        container["ports"].append({"name": API_PORT, "containerPort": self._site.port})
        # Serve drains a proxy by failing this path alone, and then waits until it has no requests.
        container["readinessProbe"] = _probe("/-/healthz", self._site.port)
        template["spec"]["topologySpreadConstraints"] = [
            {
                "topologyKey": key,
                "maxSkew": 1,
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": {ROLE_LABEL: "front"}},
                "matchLabelKeys": ["ray.io/cluster"],
            }
            for key in ("kubernetes.io/hostname", "topology.kubernetes.io/zone")
        ]
        return template

    def engine(self, size: Size, model: ModelSettings, hosts: int) -> Json:
        template = self._worker("engine", size, [model])
        pod = template["spec"]
        [container] = pod["containers"]
        # KubeRay's own probe asks Serve's proxy, which only one pod of a replica has.
        container["readinessProbe"] = _probe("/api/healthz", _AGENT_PORT)
        pod["tolerations"] = [
            {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
        ]
        if hosts > 1:
            container["env"] += _pod_group_as_node_label()
        if model.rdma:
            for amounts in container["resources"].values():
                amounts |= model.rdma
            container["securityContext"]["capabilities"]["add"] = ["IPC_LOCK"]
        if selector := {k: v for k, v in model.node_labels.items() if not k.startswith("ray.io/")}:
            pod["nodeSelector"] = selector
        return template

    def _worker(self, role: str, size: Size, pools: Collection[ModelSettings]) -> Json:
        """KubeRay adds the liveness probe, on the raylet."""
        template = self._template(role, size.with_host_tiers(pools))
        _mount_kv(template["spec"], kv_directories(pools))
        # Serve stops a replica on a draining node once its replacement runs, or else when only its
        # own drain still fits before the deadline. The node ends when it is empty.
        deadline_s = _REPLACEMENT_S + self.drain_s
        drain = (
            'ray drain-node --address "$RAY_ADDRESS" --reason DRAIN_NODE_REASON_PREEMPTION'
            f" --reason-message pod-deleted --deadline-remaining-seconds {deadline_s}"
            " && while pgrep -x raylet >/dev/null; do sleep 2; done"
        )
        template["spec"]["terminationGracePeriodSeconds"] = deadline_s + _GRACE_MARGIN_S
        [container] = template["spec"]["containers"]
        container["lifecycle"] = {"preStop": {"exec": {"command": ["bash", "-c", drain]}}}
        return template

    def _template(self, role: str, size: Size) -> Json:
        limits: Json = {"memory": f"{size.memory_gib}Gi"}
        if size.gpus:
            limits["nvidia.com/gpu"] = size.gpus
        container = {
            "name": "ray",
            "image": f"{NAME}:{version(NAME)}-{self._site.device}",
            "env": self._environment(),
            "ports": [{"name": "metrics", "containerPort": 8080}],
            # A CPU limit would throttle the loop that feeds the GPUs.
            "resources": {"requests": {"cpu": size.cpus} | limits, "limits": limits},
            "securityContext": unprivileged(),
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
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "containers": [container],
                "volumes": [
                    {"name": "models", "persistentVolumeClaim": {"claimName": f"{NAME}-models"}},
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
            {"name": API_KEYS_VARIABLE, **from_secret("api-keys", optional=self._keys_optional)},
            {"name": REDIS_URL_VARIABLE, **from_secret("grammar-redis-url")},
            {"name": "HF_TOKEN", **from_secret("hf-token", optional=True)},
        ]


def kv_directories(pools: Iterable[ModelSettings]) -> list[str]:
    """Those that are not on the models' volume, which is shared already."""
    paths = {pool.kv_tiers.directory for pool in pools if pool.kv_tiers}
    return sorted(
        one for one in paths if one and not PurePosixPath(one).is_relative_to(_MODELS_PATH)
    )


def _mount_kv(pod: Json, directories: list[str]) -> None:
    if directories:
        pod["volumes"].append({"name": "kv", "persistentVolumeClaim": {"claimName": f"{NAME}-kv"}})
        pod["containers"][0]["volumeMounts"] += [
            {"name": "kv", "mountPath": path, "subPath": path.lstrip("/")} for path in directories
        ]


def from_secret(key: str, *, optional: bool = False) -> Json:
    reference: Json = {"name": NAME, "key": key}
    return {"valueFrom": {"secretKeyRef": reference | ({"optional": True} if optional else {})}}


def unprivileged() -> Json:
    """What Pod Security `restricted` asks of each container."""
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def _probe(path: str, port: int) -> Json:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": 5,
        "timeoutSeconds": 3,
        "failureThreshold": 2,
    }


def _pod_group_as_node_label() -> list[Json]:
    """KubeRay labels the pod with its group, and does not tell Ray."""
    field = {"fieldPath": "metadata.labels['ray.io/worker-group-replica-name']"}
    return [
        {"name": "POD_GROUP", "valueFrom": {"fieldRef": field}},
        {"name": "RAY_OVERRIDE_LABELS", "value": json.dumps({POD_GROUP_LABEL: "$(POD_GROUP)"})},
    ]
