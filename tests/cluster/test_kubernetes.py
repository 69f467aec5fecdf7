"""The overlays, built by kustomize. No Kubernetes cluster is involved."""

import functools
import gzip
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.serve.schema import DeploymentSchema, ServeDeploySchema

from guiderail.cluster.commands.render import render_config
from guiderail.cluster.manifests.serve_config import ROLE_LABEL, SERVE_ENVIRONMENT
from tests.support.cluster import write_config
from tests.support.shared import shared_path

ROOT = Path(__file__).parents[2]
OVERLAYS = ["cpu-trial", "glm-4.7", "glm-4.7-prefill", "glm-and-k3", "kimi-k3-multi-node"]
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@functools.cache
def built(overlay):
    kustomize = shutil.which("kustomize") or shutil.which("kustomize", path=ROOT / ".tools/bin")
    assert kustomize, "kustomize is missing; `make test-tools` installs it"
    text = subprocess.check_output([kustomize, "build", ROOT / "k8s/overlays" / overlay])
    return list(yaml.load_all(text, yaml.CSafeLoader))


def objects(overlay, kind):
    return {item["metadata"]["name"]: item for item in built(overlay) if item["kind"] == kind}


def ray_service(overlay):
    return objects(overlay, "RayService")["guiderail"]


def worker_groups(overlay):
    return ray_service(overlay)["spec"]["rayClusterConfig"]["workerGroupSpecs"]


def ray_pods(overlay):
    head = ray_service(overlay)["spec"]["rayClusterConfig"]["headGroupSpec"]
    return [group["template"] for group in [head, *worker_groups(overlay)]]


def deployments(overlay):
    serve = yaml.safe_load(ray_service(overlay)["spec"]["serveConfigV2"])
    return [deployment for app in serve["applications"] for deployment in app["deployments"]]


def values_of(key, tree):
    children = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else []
    if isinstance(tree, dict) and key in tree:
        yield tree[key]
    for child in children:
        yield from values_of(key, child)


def closed(schema):
    """Kubernetes refuses a misspelt field; JSON Schema does only when it is told to."""
    result = dict(schema)
    if "properties" in schema:
        result["properties"] = {name: closed(part) for name, part in schema["properties"].items()}
        result.setdefault("additionalProperties", False)
    if "items" in schema:
        result["items"] = closed(schema["items"])
    return result


@pytest.fixture(scope="module")
def kuberay_schema():
    text = gzip.decompress(shared_path("specs/ray.io_rayservices.yaml.gz").read_bytes())
    versions = yaml.load(text, yaml.CSafeLoader)["spec"]["versions"]
    return closed(next(v for v in versions if v["name"] == "v1")["schema"]["openAPIV3Schema"])


def test_every_overlay_is_tested():
    assert sorted(path.name for path in (ROOT / "k8s/overlays").iterdir()) == OVERLAYS


@each_overlay
def test_the_overlay_is_what_its_config_renders(overlay):
    rendered = render_config(ROOT / "configs" / f"{overlay}.yaml", as_ray_service=True)
    kept = (ROOT / "k8s/overlays" / overlay / "rayservice.yaml").read_text()
    assert kept == rendered, "run `make overlays`"


@each_overlay
def test_kuberay_accepts_it(overlay, kuberay_schema):
    validator = jsonschema.Draft4Validator(kuberay_schema)
    validator.validate(ray_service(overlay))
    assert not validator.is_valid(ray_service(overlay) | {"spec": {"serveConfig2": ""}})

    cluster = kuberay_schema["properties"]["spec"]["properties"]["rayClusterConfig"]
    pod_schema = cluster["properties"]["headGroupSpec"]["properties"]["template"]
    for redis in objects(overlay, "StatefulSet").values():
        jsonschema.Draft4Validator(pod_schema).validate(redis["spec"]["template"])


@each_overlay
def test_serve_accepts_it(overlay):
    serve = yaml.safe_load(ray_service(overlay)["spec"]["serveConfigV2"])
    assert ServeDeploySchema.model_validate(serve).http_options.host == "0.0.0.0"
    for deployment in deployments(overlay):
        assert set(deployment) <= set(DeploymentSchema.model_fields)


@each_overlay
def test_everything_that_it_names_exists(overlay):
    output = subprocess.check_output([ROOT / "k8s/new-secrets"])
    secrets = {s["metadata"]["name"]: s["stringData"] for s in yaml.safe_load_all(output)}
    for reference in values_of("secretKeyRef", built(overlay)):
        assert reference.get("optional") or reference["key"] in secrets[reference["name"]]
    cluster = ray_service(overlay)["spec"]["rayClusterConfig"]
    assert "auth_token" in secrets[cluster["authOptions"]["secretName"]]
    assert set(values_of("claimName", cluster)) == set(objects(overlay, "PersistentVolumeClaim"))

    gcs_redis = cluster["gcsFaultToleranceOptions"]["redisAddress"].partition(":")[0]
    grammar_redis = secrets["guiderail"]["grammar-redis-url"].partition("@")[2].partition(":")[0]
    assert sorted([gcs_redis, grammar_redis]) == sorted(objects(overlay, "Service"))
    [arguments] = values_of("args", objects(overlay, "StatefulSet")[gcs_redis])
    assert "noeviction" in arguments


@each_overlay
def test_every_ray_pod_is_set_up_alike(overlay):
    [selected] = objects(overlay, "NetworkPolicy")["guiderail-ray"]["spec"]["podSelector"][
        "matchExpressions"
    ]
    for pod in ray_pods(overlay):
        [container] = pod["spec"]["containers"]
        environment = {entry["name"]: entry.get("value") for entry in container["env"]}
        assert SERVE_ENVIRONMENT.items() <= environment.items()
        assert container["image"].startswith("registry.example.com/guiderail:")
        has_tiers = "prefill" in overlay and pod["metadata"]["labels"][ROLE_LABEL] == "engine"
        assert list(values_of("mountPath", container)) == [
            "/models",
            "/dev/shm",
            *["/kv"] * has_tiers,
        ]
        assert selected["key"] in pod["metadata"]["labels"]


@each_overlay
def test_a_stream_outlasts_no_pod(overlay):
    longest = max(d.get("graceful_shutdown_timeout_s", 0) for d in deployments(overlay))
    assert ray_service(overlay)["spec"]["rayClusterDeletionDelaySeconds"] >= longest
    for pod in ray_pods(overlay)[1:]:
        assert pod["spec"]["terminationGracePeriodSeconds"] > longest
        assert pod["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"] == "/live"


@pytest.mark.parametrize(
    ("overlay", "shapes"),
    [
        ("glm-4.7", [(1, 4)]),
        ("glm-4.7-prefill", [(1, 4), (1, 4)]),
        ("glm-and-k3", [(1, 4), (1, 8)]),
        ("kimi-k3-multi-node", [(2, 8)]),
    ],
)
def test_a_gpu_group_holds_exactly_its_models_replicas(overlay, shapes):
    engines = [d for d in deployments(overlay) if d["name"] == "Engine"]
    groups = [g for g in worker_groups(overlay) if g.get("labels", {}).get(ROLE_LABEL) == "engine"]
    for engine, group, (hosts, gpus) in zip(engines, groups, shapes, strict=True):
        [limits] = values_of("limits", group)
        assert (group["numOfHosts"], limits["nvidia.com/gpu"]) == (hosts, gpus)
        assert sum(bundle["GPU"] for bundle in engine["placement_group_bundles"]) == hosts * gpus
        assert group["maxReplicas"] == engine["autoscaling_config"]["max_replicas"]
        for selector in engine.get("placement_group_bundle_label_selector", []):
            assert selector.items() <= group["labels"].items()


def rendered_with(tmp_path, **settings):
    """The multi-node config's RayService, with its engines' worker group and deployment."""
    config = yaml.safe_load((ROOT / "configs/kimi-k3-multi-node.yaml").read_text())
    config["models"]["kimi-k3"] |= settings
    service = yaml.safe_load(render_config(write_config(tmp_path, config), as_ray_service=True))
    pool = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"][1]
    return (
        service,
        service["spec"]["rayClusterConfig"]["workerGroupSpecs"][1],
        pool["deployments"][0],
    )


def test_only_the_pods_of_a_model_with_rdma_get_its_device_and_may_lock_memory(
    tmp_path, kuberay_schema
):
    service, group, _ = rendered_with(tmp_path, rdma={"rdma/ib": 2})
    jsonschema.Draft4Validator(kuberay_schema).validate(service)
    assert list(values_of("rdma/ib", service)) == list(values_of("rdma/ib", group)) == [2, 2]
    assert list(values_of("add", service)) == list(values_of("add", group)) == [["IPC_LOCK"]]
    assert list(values_of("add", built("kimi-k3-multi-node"))) == []


@pytest.mark.parametrize(
    ("settings", "hosts", "gpus"),
    [
        ({"tensor_parallel": 2, "data_parallel": 2, "expert_parallel": True}, 1, 4),
        ({"tensor_parallel": 4, "engine": {"prefill_context_parallel_size": 2}}, 1, 8),
        ({"tensor_parallel": 8, "gpus_per_node": 4}, 2, 4),
    ],
)
def test_pods_hold_every_worker_and_the_replica_gets_its_variables(tmp_path, settings, hosts, gpus):
    _, group, engine = rendered_with(tmp_path, pipeline_parallel=1, **settings)
    [limits] = values_of("limits", group)
    assert (group["numOfHosts"], limits["nvidia.com/gpu"]) == (hosts, gpus)
    assert sum(bundle["GPU"] for bundle in engine["placement_group_bundles"]) == hosts * gpus
    assert engine["ray_actor_options"]["runtime_env"]["env_vars"]["NCCL_CUMEM_ENABLE"] == "1"
