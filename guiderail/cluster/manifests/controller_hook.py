"""Runs in Serve's controller as it starts. It uses private names of the pinned Ray."""

import time
from typing import Any

from guiderail.cluster.manifests.kubernetes.names import GROUP_LABEL, POD_GROUP_LABEL

# Time for a replica whose engine is dead or hung to stop vLLM's processes.
UNHEALTHY_GRACE_S = 10


def adjust_controller() -> None:
    stop_unplaced_replicas_at_once()
    kill_unhealthy_replicas_soon()
    drain_the_replicas_that_hold_least()
    start_our_proxies()
    place_a_replica_in_one_pod_group()
    drain_whole_pod_groups()


def start_our_proxies() -> None:
    import ray
    from ray.serve._private import controller

    from guiderail.cluster.manifests.proxy import HAProxyManager

    controller.HAProxyManager = ray.remote(num_cpus=0)(HAProxyManager)


def stop_unplaced_replicas_at_once() -> None:
    """Serve asks even a replica that never got a node to drain, and waits out the whole timeout.

    With timeouts as long as a stream, correcting a model that has no room would take half an hour.
    """
    from ray.serve._private.deployment_state import DeploymentReplica

    stop = DeploymentReplica.stop

    def stop_replica(replica: Any, graceful: bool = True) -> None:
        is_unplaced = replica.actor_details.state == "STARTING" and replica.actor_node_id is None
        stop(replica, graceful=graceful and not is_unplaced)

    DeploymentReplica.stop = stop_replica


def kill_unhealthy_replicas_soon() -> None:
    """Serve lets even a frozen replica drain, with its GPUs and its callers, for half an hour."""
    from ray.serve._private.deployment_state import DeploymentState

    stop = DeploymentState._stop_unhealthy_replica

    def stop_replica(state: Any, replica: Any) -> None:
        stop(state, replica)
        soon = time.time() + UNHEALTHY_GRACE_S
        replica._shutdown_deadline = min(replica._shutdown_deadline, soon)

    DeploymentState._stop_unhealthy_replica = stop_replica


def drain_the_replicas_that_hold_least() -> None:
    """Serve would choose by node and age, and might send the most conversations to a cold cache."""
    from ray.serve._private.common import ReplicaState
    from ray.serve._private.deployment_state import DeploymentState

    scale = DeploymentState.scale_deployment_replicas

    def scale_replicas(state: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        upscale, downscale = scale(state, *args, **kwargs)
        if downscale:
            serving = state._replicas.get([ReplicaState.RUNNING, ReplicaState.UPDATING])
            held = {one.replica_id: one.routing_stats.get("resident_tokens", 0) for one in serving}
            # Serve stops those that have not started first, and they hold nothing.
            unready = state._replicas.count(states=[ReplicaState.STARTING, ReplicaState.RECOVERING])
            if len(set(held.values())) > 1 and downscale.num_to_stop > unready:
                emptiest = sorted(held, key=held.__getitem__)[: downscale.num_to_stop - unready]
                state.stop_replicas(emptiest)
                downscale.num_to_stop = unready
        return upscale, downscale if downscale and downscale.num_to_stop else None

    DeploymentState.scale_deployment_replicas = scale_replicas


def place_a_replica_in_one_pod_group() -> None:
    """KubeRay deletes a group whole, so with a replica in two, one lost pod would stop two.

    Ray can hold a placement group to nodes that share a label, but Serve has no option for it.
    """
    from ray.serve._private import default_impl
    from ray.util import placement_group

    create = default_impl._default_create_placement_group

    def create_placement_group(request: Any) -> Any:
        selectors = request.bundle_label_selector or []
        if len(selectors) < 2 or GROUP_LABEL not in selectors[0]:
            return create(request)
        return placement_group(
            request.bundles,
            name=request.name,
            lifetime="detached",
            bundle_label_selector=selectors,
            topology_strategy={POD_GROUP_LABEL: "STRICT_PACK"},
        )

    default_impl._default_create_placement_group = create_placement_group


def drain_whole_pod_groups() -> None:
    """Serve moves a replica when its actor's node drains, and overlooks those of its workers."""
    from ray.serve._private.cluster_node_info_cache import ClusterNodeInfoCache

    get_draining_nodes = ClusterNodeInfoCache.get_draining_nodes

    def with_their_groups(nodes: Any) -> dict[str, int]:
        def group_of(node: str) -> str:
            return str(nodes.get_node_labels(node).get(POD_GROUP_LABEL) or node)

        if not (deadlines := get_draining_nodes(nodes)):
            return {}
        latest_first = sorted(deadlines, key=deadlines.__getitem__, reverse=True)
        earliest = {group_of(node): deadlines[node] for node in latest_first}
        groups = {node: group_of(node) for node in nodes.get_alive_node_ids()}
        return {node: earliest[group] for node, group in groups.items() if group in earliest}

    ClusterNodeInfoCache.get_draining_nodes = with_their_groups
