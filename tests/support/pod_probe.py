"""What runs inside a cluster whose nodes stand for pods. Its GPUs do not exist, so no engine does.

As a program, it takes the GCS's address and a RayCluster's spec, and prints how many pods of each
group Ray's autoscaler would add now.
"""

import json
import sys

from guiderail.cluster.manifests.serve_config import POOL_ROOT


class Idle:
    pass


def application(_args):
    from ray import serve

    from guiderail.cluster.manifests.applications import PoolRoot

    return serve.deployment(name=POOL_ROOT)(PoolRoot).bind(serve.deployment(Idle).bind())


def pods_wanted(address, spec):
    from ray._raylet import GcsClient
    from ray.autoscaler._private.kuberay import autoscaling_config
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.schema import AutoscalerInstance
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

    def instance(node):
        record = Instance(
            instance_id=node.node_id.hex(),
            instance_type=node.ray_node_type_name or "headgroup",
            node_kind=NodeKind.WORKER if node.ray_node_type_name else NodeKind.HEAD,
            status=Instance.RAY_RUNNING,
        )
        return AutoscalerInstance(im_instance=record, ray_node=node)

    resource = {"metadata": {"name": "one", "namespace": "here"}, "spec": spec}
    derived = autoscaling_config._derive_autoscaling_config_from_ray_cr(resource)
    config = AutoscalingConfig(derived, skip_content_hash=True)
    state = get_cluster_resource_state(GcsClient(address=address))
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=config.get_node_type_configs(),
        max_num_nodes=config.get_max_num_nodes(),
        resource_requests=state.pending_resource_requests,
        gang_resource_requests=state.pending_gang_resource_requests,
        current_instances=[instance(node) for node in state.node_states],
    )
    launches = ResourceDemandScheduler().schedule(request).to_launch
    return {launch.instance_type: launch.count for launch in launches}


if __name__ == "__main__":
    print(json.dumps(pods_wanted(sys.argv[1], json.loads(sys.argv[2]))))
