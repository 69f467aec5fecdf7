"""The overlays on Kubernetes' API server, its scheduler, and the controllers that matter here.

The tests stand in for KubeRay, which makes the pods and the Service, and for the kubelets.
"""

import json
import subprocess

import pytest
import yaml

from tests.support.control_plane import Refused, control_plane
from tests.support.overlays import (
    ROOT,
    built,
    cluster_spec,
    crd,
    each_overlay,
    head_pod,
    kustomized,
    objects,
    pod_of,
    ray_service,
    worker_groups,
    worker_pod,
)
from tests.support.traffic import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        kubectl.send("create", crd("rayservices"), crd("podmonitors"))
        wait_until(lambda: json.dumps(kubectl.get("crd")).count("InitialNamesAccepted") == 2)
        yield kubectl


@pytest.fixture
def kubectl(server):
    return server.in_new_namespace("restricted")


def every_pod(overlay):
    yield head_pod(cluster_spec(overlay))
    yield from map(worker_pod, worker_groups(overlay))
    for name, redis in objects(overlay, "StatefulSet").items():
        pod = pod_of(redis["spec"]["template"], name)
        pod["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
        yield pod


def run(kubectl, *pods):
    """Records them as ready. Their addresses are from the range for examples, and never called."""
    kubectl.send("create", *pods)
    for number, pod in enumerate(pods, 1):
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIP": f"192.0.2.{number}", "conditions": ready}
        patch = json.dumps({"status": status})
        kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)


@each_overlay
def test_the_overlay_applies_with_its_secrets_and_the_monitor(kubectl, overlay):
    secrets = yaml.safe_load_all(subprocess.check_output([ROOT / "k8s/new-secrets"]))
    kubectl.send("create", *secrets)
    kubectl.send("apply", *built(overlay), *kustomized("monitoring"))
    stored = kubectl.get("rayservices")["guiderail"]["spec"]
    assert stored["serveConfigV2"] == ray_service(overlay)["spec"]["serveConfigV2"]
    assert list(kubectl.get("podmonitors")) == ["guiderail"]


def test_a_misspelt_field_is_refused(kubectl):
    service = ray_service("glm-4.7")
    with pytest.raises(Refused, match=r'unknown field "spec\.serveConfig2"'):
        kubectl.send("apply", service | {"spec": service["spec"] | {"serveConfig2": ""}})


@each_overlay
def test_pods_pass_pod_security_restricted_unless_they_ask_for_rdma(server, kubectl, overlay):
    pods = list(every_pod(overlay))
    with_rdma = [pod for pod in pods if "rdma/" in json.dumps(pod)]
    assert len(with_rdma) == (2 if overlay == "glm-4.7-prefill" else 0)
    kubectl.send("create", *(pod for pod in pods if pod not in with_rdma))
    for pod in with_rdma:
        only_fault = r'latest": unrestricted capabilities \([^)]*"IPC_LOCK"[^)]*\)$'
        with pytest.raises(Refused, match=only_fault):
            kubectl.send("create", pod)
        server.in_new_namespace("privileged").send("create", pod)


def test_pod_security_refuses_a_pod_or_a_sidecar_that_lacks_a_setting(kubectl):
    worker = worker_pod(worker_groups("glm-4.7")[1])
    del worker["spec"]["securityContext"]["seccompProfile"]
    with pytest.raises(Refused, match=r"violates PodSecurity.*seccompProfile"):
        kubectl.send("create", worker)
    with pytest.raises(Refused, match=r'violates PodSecurity.*container "autoscaler"'):
        kubectl.send("create", head_pod(cluster_spec("glm-4.7") | {"autoscalerOptions": {}}))


def test_the_service_leads_to_front_pods_alone(kubectl):
    given = ray_service("glm-and-k3")["spec"]["serveService"]["spec"]
    spec = given | {"selector": {"ray.io/cluster": "one", "ray.io/serve": "true"}}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "api"}, "spec": spec}
    kubectl.send("create", service, node("any", cpus=0))
    pods = [head_pod(cluster_spec("glm-and-k3")), *map(worker_pod, worker_groups("glm-and-k3"))]
    run(kubectl, *(pod | {"spec": pod["spec"] | {"nodeName": "any"}} for pod in pods))

    def ports_by_pod():
        found = {
            endpoint["targetRef"]["name"]: [port["port"] for port in part["ports"] or []]
            for part in kubectl.get("endpointslices").values()
            for endpoint in part["endpoints"] or []
        }
        return len(found) == 3 and found

    assert {pod: ports for pod, ports in wait_until(ports_by_pod, 60).items() if ports} == {
        "front-0": [8000]
    }


@pytest.mark.parametrize("group", [0, 1], ids=["front", "engine"])
def test_one_pod_is_evicted_at_a_time(kubectl, group):
    overlay = "kimi-k3-multi-node"
    first, second = (worker_pod(worker_groups(overlay)[group], number) for number in range(2))
    run(kubectl, first, second)
    kubectl.send("apply", *objects(overlay, "PodDisruptionBudget").values())
    wait_until(lambda: any(b["status"]["disruptionsAllowed"] for b in kubectl.get("pdb").values()))

    def evict(pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{kubectl.namespace}/pods/{name}/eviction"
        kubectl("create", "--raw", path, "-f", "-", documents=[eviction])

    evict(first)
    with pytest.raises(Refused, match="disruption budget"):
        evict(second)


def node(name, cpus):
    room = {"cpu": cpus, "memory": f"{cpus * 8}Gi", "pods": 100}
    labels = {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": "only"}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": room}}


def test_front_pods_spread_where_they_would_share_the_emptiest_node(server):
    server.send("create", node("large", cpus=400), node("small", cpus=16))

    def nodes_of_two_pods(**changes):
        kubectl = server.in_new_namespace("restricted")
        for number in range(2):
            pod = worker_pod(worker_groups("glm-4.7")[0], number)
            # No claim is ever bound here.
            volumes = [{"name": one["name"], "emptyDir": {}} for one in pod["spec"]["volumes"]]
            kubectl.send("create", pod | {"spec": pod["spec"] | {"volumes": volumes} | changes})
        kubectl("wait", "pods", "--all", "--for=condition=PodScheduled")
        return {pod["spec"]["nodeName"] for pod in kubectl.get("pods").values()}

    assert nodes_of_two_pods(topologySpreadConstraints=[]) == {"large"}
    assert nodes_of_two_pods() == {"large", "small"}
