"""The KubeRay RayService for a config, and the Serve config that goes into it."""

from importlib.metadata import version

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.manifests.kubernetes.names import GROUP_LABEL, NAME, group_name
from guiderail.cluster.manifests.kubernetes.pods import API_PORT, Pods, from_secret, unprivileged
from guiderail.cluster.manifests.kubernetes.worker_groups import worker_groups
from guiderail.cluster.manifests.serve_config import Json, Site, serve_config
from guiderail.deployments.engine.config.prefill import all_pools
from guiderail.deployments.settings import ENGINE_DEPLOYMENT, FRONT_APP, engine_app


def ray_service(config: Config, site: Site, serve_yaml: str) -> Json:
    pods = Pods(config, site)
    # KubeRay's selector takes every worker. A target port by name leaves only the front pods.
    api = {"name": API_PORT, "port": site.port, "targetPort": API_PORT}
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": {"name": NAME},
        "spec": {
            "excludeHeadPodFromServeSvc": True,
            "serveService": {"spec": {"ports": [api]}},
            "upgradeStrategy": {"type": "NewCluster"},
            "rayClusterDeletionDelaySeconds": pods.drain_s,
            "serveConfigV2": serve_yaml,
            "rayClusterConfig": {
                "rayVersion": version("ray"),
                "authOptions": {"mode": "token", "secretName": f"{NAME}-ray-token"},
                "enableInTreeAutoscaling": True,
                "autoscalerOptions": {
                    "version": "v2",
                    "idleTimeoutSeconds": 300,
                    "securityContext": unprivileged(),
                },
                "gcsFaultToleranceOptions": {
                    "redisAddress": f"{NAME}-gcs-redis:6379",
                    "redisPassword": from_secret("gcs-redis-password"),
                },
                "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": pods.head()},
                "workerGroupSpecs": worker_groups(pods, config, site.device),
            },
        },
    }


def serve_config_for_pods(config: Config, site: Site) -> Json:
    """No pod holds two replicas of a front deployment, or an engine of another group's."""
    serve = serve_config(config, site)
    deployments = {app["name"]: app["deployments"] for app in serve["applications"]}
    for deployment in deployments[FRONT_APP]:
        deployment["max_replicas_per_node"] = 1
    for pool, model in all_pools(config.models).items() if site.device == "gpu" else ():
        [engine] = [d for d in deployments[engine_app(pool)] if d["name"] == ENGINE_DEPLOYMENT]
        engine["placement_group_bundle_label_selector"] = [
            model.node_labels | {GROUP_LABEL: group_name(pool)}
            for _ in engine["placement_group_bundles"]
        ]
    return serve
