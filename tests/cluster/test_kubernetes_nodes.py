"""Ray and Serve on nodes that are set up as the rendered pods would be. The tests run in order.

The nodes are on this machine's loopback, and the replicas are idle ones with the rendered options.
"""

import json
import subprocess
import sys
from contextlib import ExitStack

import httpx
import psutil
import pytest

from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.local.ports import free_ports
from guiderail.cluster.manifests.kubernetes.ray_service import ray_service, serve_config_for_pods
from guiderail.cluster.manifests.serve_config import Site
from tests.support import pod_probe
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster
from tests.support.nodes import head_environment, joined_node
from tests.support.overlays import ROOT
from tests.support.traffic import wait_until

pytestmark = pytest.mark.slow

# The pods of both models have two GPUs, so only labels keep them apart.
MODELS = {
    "small": {"source": "org/small", "tensor_parallel": 2},
    "wide": {"source": "org/wide", "tensor_parallel": 4, "gpus_per_node": 2},
}
CONFIG = Config.model_validate({"models": MODELS})
SITE = Site.remote(CONFIG, "gpu")
SPEC = ray_service(CONFIG, SITE, "")["spec"]["rayClusterConfig"]
GROUPS = {group["groupName"]: group for group in SPEC["workerGroupSpecs"]}
FRONT, SMALL, WIDE = serve_config_for_pods(CONFIG, SITE)["applications"]
PLACING = ("placement_group", "ray_actor_options", "max_replicas_per_node", "graceful_shutdown")
PATIENCE_S = 180


def container_of(group):
    return GROUPS[group]["template"]["spec"]["containers"][0]


class Pods:
    """Does KubeRay's part, and the kubelets'."""

    def __init__(self, cluster, stack):
        self.nodes = {}
        self._cluster, self._stack, self._ports = cluster, stack, free_ports()
        self._groups = {}
        self._dashboard = Dashboard(cluster.local.dashboard_url, cluster.local.token, cluster.local)
        running = cluster.serve_details()["applications"].values()
        self._own = [app["deployed_app_config"] for app in running]

    def start(self, name, group):
        """Pods whose names start with the same letter are of one pod group."""
        container = container_of(group)
        env = {
            one["name"]: one["value"].replace("$(POD_GROUP)", f"{group}-{name[0]}")
            for one in container["env"]
            if "$(POD_GROUP)" in one.get("value", "")
        }
        node = joined_node(
            self._cluster,
            self._ports,
            env | {"RAY_NODE_TYPE_NAME": group},
            num_cpus=int(GROUPS[group]["rayStartParams"]["num-cpus"]),
            num_gpus=container["resources"]["limits"].get("nvidia.com/gpu", 0),
            labels=GROUPS[group].get("labels", {}),
        )
        self.nodes[name], self._groups[name] = self._stack.enter_context(node), group

    def is_ready(self, name):
        node, probe = self.nodes[name], container_of(self._groups[name])["readinessProbe"]
        url = {SITE.port: node.proxy_url, 52365: node.agent_url}[probe["httpGet"]["port"]]
        try:
            return httpx.get(url + probe["httpGet"]["path"], trust_env=False).is_success
        except httpx.TransportError:
            return False

    def delete(self, name):
        """Runs the hook, less its wait. Here it must be told which of the machine's nodes it is."""
        *_, hook = container_of(self._groups[name])["lifecycle"]["preStop"]["exec"]["command"]
        self._run("bash", "-c", f"{hook.partition('&&')[0]} --node-id {self.nodes[name].id}")

    def has_ended(self, name):
        raylets = [child for child in self.nodes[name].children() if child.name() == "raylet"]
        return all(raylet.status() == psutil.STATUS_ZOMBIE for raylet in raylets)

    def wanted(self):
        address = self._cluster.local.ray_address
        return json.loads(self._run(sys.executable, pod_probe.__file__, address, json.dumps(SPEC)))

    def deploy(self, **counts):
        apps = {"front": FRONT, "small": SMALL, "wide": WIDE}
        probes = []
        for name, count in counts.items():
            first = apps[name]["deployments"][0]
            options = {key: value for key, value in first.items() if key.startswith(PLACING)}
            idle = options | {"name": "Idle", "num_replicas": count}
            probes.append(
                {
                    "name": name,
                    "route_prefix": None,
                    "import_path": f"{pod_probe.__name__}:application",
                    "deployments": [idle, WIDE["deployments"][1]],
                }
            )
        self._dashboard.deploy({"applications": [*self._own, *probes]})

    def replicas(self, app):
        """The state of each, and the pod of its actor."""
        found = self._cluster.replicas(app, "Idle")
        return sorted((one["state"], self._name(one.get("node_id"))) for one in found)

    def reserved(self):
        """For each placement group that has its place, the pods that it takes."""
        url = f"{self._cluster.local.dashboard_url}/api/v0/placement_groups?detail=true"
        groups = self._cluster._get(url).json()["data"]["result"]["result"]
        return sorted(
            sorted({self._name(bundle["node_id"]) for bundle in group["bundles"]})
            for group in groups
            if group["state"] == "CREATED"
        )

    def _name(self, node_id):
        names = {node.id: name for name, node in self.nodes.items()}
        return names.get(node_id, "head") if node_id else ""

    def _run(self, *command):
        env = head_environment(self._cluster) | {"RAY_ADDRESS": self._cluster.local.ray_address}
        return subprocess.check_output(command, env=env, text=True)


def becomes(observe, expected):
    seen = []
    try:
        wait_until(lambda: seen.append(observe()) or seen[-1] == expected, PATIENCE_S)
    finally:
        print("last seen:", seen[-1:])


@pytest.fixture(scope="module")
def pods():
    asleep = {"models": {"tiny": {"source": str(tiny_glm()), "replicas": {"min": 0}}}}
    env = {"PYTHONPATH": str(ROOT), "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "5"}
    with running_cluster(asleep, env=env) as cluster, ExitStack() as stack:
        pods = Pods(cluster, stack)
        for name, group in {"front": "front", "a1": "gpu-wide", "b1": "gpu-wide"}.items():
            pods.start(name, group)
        yield pods


def test_replicas_beyond_the_rendered_max_ask_for_pods_of_their_own_groups(pods):
    pods.deploy(front=3, small=3, wide=2)
    running = [("RUNNING", "front"), ("RUNNING", "head")]
    becomes(lambda: pods.replicas("front"), [*running, ("STARTING", "")])
    becomes(pods.wanted, {"front": 1, "gpu-small": 3, "gpu-wide": 2})


def test_no_engine_takes_another_models_pod_or_pods_of_two_groups(pods):
    assert pods.replicas("small") == [("STARTING", "")] * 3
    assert pods.replicas("wide") == [("STARTING", "")] * 2
    assert pods.reserved() == []

    pods.deploy(front=2, wide=1)
    becomes(lambda: len(pods.replicas("wide")), 1)
    pods.start("a2", "gpu-wide")
    becomes(pods.reserved, [["a1", "a2"]])
    becomes(lambda: [state for state, _ in pods.replicas("wide")], ["RUNNING"])
    becomes(lambda: [pods.is_ready(name) for name in ("a1", "a2")], [True, True])


def test_a_replica_leaves_the_pod_of_its_workers_once_another_runs(pods):
    [(_, with_actor)] = pods.replicas("wide")
    [with_workers] = {"a1", "a2"} - {with_actor}
    pods.delete(with_workers)
    waiting = [("PENDING_MIGRATION", with_actor), ("STARTING", "")]
    becomes(lambda: pods.replicas("wide"), waiting)
    assert not pods.has_ended(with_workers)

    pods.start("b2", "gpu-wide")
    becomes(pods.reserved, [["b1", "b2"]])
    becomes(lambda: pods.has_ended(with_workers), True)


def test_a_draining_front_pod_sends_its_clients_away_and_ends(pods):
    becomes(lambda: pods.is_ready("front"), True)
    with httpx.Client(base_url=pods.nodes["front"].proxy_url, trust_env=False) as client:

        def is_sent_away():
            return client.get("/live").raise_for_status().headers.get("connection") == "close"

        assert not is_sent_away()
        pods.delete("front")
        becomes(lambda: pods.is_ready("front"), False)
        # The first may be on a connection to the process that HAProxy's reload replaced.
        assert [is_sent_away() for _ in range(3)][1:] == [True, True]

    pods.deploy(front=1, wide=1)
    becomes(lambda: pods.has_ended("front"), True)
