"""Runs in Serve's controller as it starts. It uses private names of the pinned Ray."""

from typing import Any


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
