"""The overlays as kustomize builds them, and the pods that KubeRay would make of them."""

import copy
import functools
import gzip
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
OVERLAYS = ["cpu-trial", "glm-4.7", "glm-4.7-prefill", "glm-and-k3", "kimi-k3-multi-node"]
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


def tool(name):
    return shutil.which(name) or shutil.which(name, path=ROOT / ".tools/bin")


def crd(name):
    text = gzip.decompress((ROOT / f"tests/cluster/crds/{name}.yaml.gz").read_bytes())
    return yaml.load(text, yaml.CSafeLoader)


@functools.cache
def kustomized(folder):
    assert tool("kustomize"), "kustomize is missing; `make test-tools` installs it"
    text = subprocess.check_output([tool("kustomize"), "build", ROOT / "k8s" / folder])
    return list(yaml.load_all(text, yaml.CSafeLoader))


def built(overlay):
    return kustomized(f"overlays/{overlay}")


def objects(overlay, kind):
    return {item["metadata"]["name"]: item for item in built(overlay) if item["kind"] == kind}


def ray_service(overlay):
    return objects(overlay, "RayService")["guiderail"]


def cluster_spec(overlay):
    return ray_service(overlay)["spec"]["rayClusterConfig"]


def worker_groups(overlay):
    return cluster_spec(overlay)["workerGroupSpecs"]


def pod_of(template, name, labels=None):
    pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(template)}
    pod["metadata"] = {"name": name, "labels": template["metadata"]["labels"] | (labels or {})}
    return pod


# These two add what decides admission and selection, after KubeRay's `common/pod.go`.
def head_pod(cluster):
    labels = {"ray.io/cluster": "one", "ray.io/serve": "false"}
    pod = pod_of(cluster["headGroupSpec"]["template"], "head", labels)
    security = cluster["autoscalerOptions"].get("securityContext")
    pod["spec"]["containers"] += [{"name": "autoscaler", "image": "x", "securityContext": security}]
    return pod


def worker_pod(group, number=0):
    labels = group.get("labels", {}) | {"ray.io/cluster": "one", "ray.io/serve": "true"}
    pod = pod_of(group["template"], f"{group['groupName']}-{number}", labels)
    [ray] = pod["spec"]["containers"]
    inherited = {key: ray[key] for key in ("image", "securityContext", "env", "volumeMounts")}
    pod["spec"]["initContainers"] = [{"name": "wait-gcs-ready", **inherited}]
    return pod
