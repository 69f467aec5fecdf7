"""Deploys models' placement options on a local Ray of three nodes with logical GPUs.

Takes JSON settings by model, and prints the nodes of each one's bundles. No engine is started:
these GPUs do not exist.
"""

import json
import sys

import ray
from ray import serve
from ray.cluster_utils import Cluster

from guiderail.deployments.engine.config.placement import placement_options
from guiderail.deployments.settings import EngineSettings

NODES = {
    "small": {"num_gpus": 2, "kind": "small"},
    "large-1": {"num_gpus": 4, "kind": "large"},
    "large-2": {"num_gpus": 4, "kind": "large"},
}


class Probe:
    def __call__(self):
        group = ray.util.placement_group_table(ray.util.get_current_placement_group())
        names = {node["NodeID"]: node["Labels"]["name"] for node in ray.nodes()}
        return {
            "actor": names[ray.get_runtime_context().get_node_id()],
            "actor_gpus": len(ray.get_gpu_ids()),
            "bundles": [names[node] for _, node in sorted(group["bundles_to_node_id"].items())],
        }


def deploy(name, given):
    options = placement_options(EngineSettings(source="unused", **given), "gpu")
    application = serve.deployment(Probe, **options).bind()
    target = serve.RunTarget(application, name=name, route_prefix=None)
    return serve.run_many([target], wait_for_applications_running=False)[0]


def pending_gpus():
    groups = ray.util.placement_group_table().values()
    waiting = [group for group in groups if group["state"] == "PENDING"]
    return [sum(bundle["GPU"] for bundle in group["bundles"].values()) for group in waiting]


def main(models, unplaceable):
    cluster = Cluster()
    try:
        for name, node in NODES.items():
            cluster.add_node(
                num_cpus=8,
                num_gpus=node["num_gpus"],
                labels={"name": name, "kind": node["kind"]},
                object_store_memory=80 << 20,
                include_dashboard=False,
                node_ip_address="127.0.0.1",
            )
        hook = "guiderail.cluster.loopback.bind_worker_to_loopback"
        ray.init(cluster.address, runtime_env={"worker_process_setup_hook": hook})
        serve.start(proxy_location="Disabled")
        deploy("unplaceable", unplaceable)
        placed = {
            name: deploy(name, given).remote().result(timeout_s=120)
            for name, given in models.items()
        }
        print("RESULT", json.dumps({"placed": placed, "pending_gpus": pending_gpus()}), flush=True)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
