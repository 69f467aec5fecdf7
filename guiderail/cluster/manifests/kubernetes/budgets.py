"""Disruption budgets: of the pods that a config's `replicas.min` need, one may go at a time."""

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.manifests.kubernetes.names import GROUP_LABEL, NAME, group_name
from guiderail.cluster.manifests.kubernetes.worker_groups import pods_per_replica
from guiderail.cluster.manifests.serve_config import ROLE_LABEL, Json, front_replicas
from guiderail.deployments.engine.config.prefill import all_pools
from guiderail.deployments.settings import Device


def disruption_budgets(config: Config, device: Device) -> Json:
    front_pods = max(replicas.min for replicas in front_replicas(config).values())
    budgets = [_budget(ROLE_LABEL, "front", front_pods)]
    if device == "gpu":
        budgets += [
            _budget(GROUP_LABEL, group_name(pool), model.replicas.min * pods_per_replica(model))
            for pool, model in all_pools(config.models).items()
        ]
    return {"apiVersion": "v1", "kind": "List", "items": budgets}


def _budget(label: str, value: str, pods: int) -> Json:
    """One that guards nothing is written too: `kubectl apply` would leave the last in force."""
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": f"{NAME}-{value}"},
        "spec": {
            "selector": {"matchLabels": {label: value}},
            # `maxUnavailable` needs an owner with a scale subresource, and a RayCluster has none.
            "minAvailable": max(pods - 1, 0),
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }
