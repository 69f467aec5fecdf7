"""The worker groups: one for the front and one for each pool, or one for a whole CPU trial."""

import math

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.manifests.kubernetes.names import GROUP_LABEL, group_name
from guiderail.cluster.manifests.kubernetes.pods import Pods, Size
from guiderail.cluster.manifests.serve_config import ROLE_LABEL, Json, front_replicas
from guiderail.deployments.engine.config.placement import logical_cpus, workers
from guiderail.deployments.engine.config.prefill import all_pools
from guiderail.deployments.settings import Device, ModelSettings

_NO_LIMIT_IN_PRACTICE = 100_000


def worker_groups(pods: Pods, config: Config, device: Device) -> list[Json]:
    if device == "cpu":
        return [_cpu_group(pods, config)]
    # A CPU for one replica of each front deployment, and one more for HAProxy and Ray.
    ray_cpus = len(front_replicas(config))
    front = _group("front", 1, ray_cpus, pods.front(Size(ray_cpus + 1, memory_gib=16)))
    return [front, *(_gpu_group(pods, *pool) for pool in all_pools(config.models).items())]


def pods_per_replica(model: ModelSettings) -> int:
    """It fills them. Ray's autoscaler would take GPUs left over in several groups for room."""
    if workers(model) <= model.gpus_per_node:
        return 1
    return workers(model) // math.gcd(workers(model), model.gpus_per_node)


def _gpu_group(pods: Pods, pool: str, model: ModelSettings) -> Json:
    hosts = pods_per_replica(model)
    gpus = workers(model) // hosts
    size = Size(cpus=4 + 4 * gpus, memory_gib=64 * gpus, shared_memory_gib=4 * gpus, gpus=gpus)
    name = group_name(pool)
    # KubeRay puts these on the Ray node and on the pod.
    labels = model.node_labels | {ROLE_LABEL: "engine", GROUP_LABEL: name}
    group = _group(name, 0, size.cpus, pods.engine(size, model, hosts))
    return {"numOfHosts": hosts, "labels": labels} | group


def _cpu_group(pods: Pods, config: Config) -> Json:
    """Each pod has room for the front and for one replica of every pool."""
    pools = all_pools(config.models).values()
    engine_cpus = sum(logical_cpus(pool, "cpu") for pool in pools)
    labels = {k: v for pool in pools for k, v in pool.node_labels.items()}
    template = pods.front(Size(1 + engine_cpus, memory_gib=4 + 6 * engine_cpus), pools)
    group = _group("cpu", 1, len(front_replicas(config)) + engine_cpus, template)
    return group | ({"labels": labels} if labels else {})


def _group(name: str, least: int, ray_cpus: int, template: Json) -> Json:
    """KubeRay ignores a change of these bounds, so only Serve's follow the config.

    Ray's autoscaler adds a pod for a replica that has none, and removes an idle one.
    """
    # `replicas` is the autoscaler's to write: giving it would undo its work at every apply.
    return {
        "groupName": name,
        "minReplicas": least,
        "maxReplicas": _NO_LIMIT_IN_PRACTICE,
        "rayStartParams": {"num-cpus": str(ray_cpus)},
        "template": template,
    }
