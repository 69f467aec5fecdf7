"""Runs in Serve's controller as it starts. It uses private names of the pinned Ray."""

from typing import Any


def adjust_controller() -> None:
    stop_unplaced_replicas_at_once()
    drain_the_replicas_that_hold_least()
    start_our_proxies()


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
