"""The request router of engine pools. Serve pickles this module by value, so it stays small."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from guiderail.deployments.ingress.routing.replica_order import order_replicas


class AffinityRouter(RequestRouter):
    """Reads the `affinity` and `avoid` keywords of the call that it routes."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        hints = {}
        if pending_request is not None:
            hints = pending_request.kwargs
            pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {
            name: self.replica_queue_len_cache.get(replica.replica_id) or 0
            for name, replica in replicas.items()
        }
        order = order_replicas(loads, hints.get("affinity"), hints.get("avoid", ()))
        return [[replicas[name]] for name in order]
