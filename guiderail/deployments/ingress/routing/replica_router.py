"""The request routers. Serve pickles this module by value, so it stays small."""

import time

from ray.serve._private.request_router import PowerOfTwoChoicesRequestRouter
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from guiderail.deployments import messages
from guiderail.deployments.ingress.routing.view import Report, view_of
from guiderail.deployments.linked import list_links

_SILENT_PREPROCESSOR_S = 10.0
# Its turns give up on an engine much sooner, by `silent_engine_timeout_s`.
_SILENT_ENGINE_S = 3600.0


class PreprocessorRouter(PowerOfTwoChoicesRequestRouter):
    """Serve's default, which also lists the links."""

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        list_links(self.app_name, replicas, _SILENT_PREPROCESSOR_S)


class AffinityRouter(RequestRouter):
    """Fills the pool's view, and sends a call to the replica that its `session_id` names."""

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        list_links(self.app_name, replicas, _SILENT_ENGINE_S)
        reports = {replica.replica_id.unique_id: _report(replica) for replica in replicas}
        view_of(self.app_name).update(reports, time.monotonic())

    def on_replica_actor_unavailable(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_unavailable(replica_id)
        if replica := view_of(self.app_name).replicas.get(replica_id.unique_id):
            replica.shun(time.monotonic())

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """A call for a replica that is gone waits here, until its turn sees that in the view."""
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True
        wanted = pending_request.metadata.session_id
        up = {replica.name for replica in view_of(self.app_name).up(time.monotonic())}
        names = up & {wanted} if wanted else up
        chosen = [one for one in candidate_replicas if one.replica_id.unique_id in names]
        for replica in chosen:
            # Or Serve first probes it, and a silent replica holds up the calls to the others.
            self.on_new_queue_len_info(replica.replica_id, 0)
        return [chosen]


def _report(replica: RunningReplica) -> Report | None:
    stats = replica.routing_stats
    return (stats["taken_at"], messages.engine_loads.decode(stats["load"])) if stats else None
