"""The overlays, built by kustomize. No Kubernetes cluster is involved."""

import subprocess

import jsonschema
import pytest
import yaml
from ray.serve.schema import DeploymentSchema, ServeDeploySchema

from guiderail.cluster.commands.render import render_budgets, render_config
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.manifests.kubernetes.names import GROUP_LABEL
from guiderail.cluster.manifests.serve_config import ROLE_LABEL, SERVE_ENVIRONMENT
from tests.support.cluster import write_config
from tests.support.overlays import (
    OVERLAYS,
    ROOT,
    built,
    cluster_spec,
    crd,
    each_overlay,
    kustomized,
    objects,
    ray_service,
    worker_groups,
)


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def ray_pods(overlay):
    head = cluster_spec(overlay)["headGroupSpec"]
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
    versions = crd("rayservices")["spec"]["versions"]
    return closed(next(v for v in versions if v["name"] == "v1")["schema"]["openAPIV3Schema"])


def test_every_overlay_is_tested():
    assert sorted(path.name for path in (ROOT / "k8s/overlays").iterdir()) == OVERLAYS


@each_overlay
def test_the_overlay_is_what_its_config_renders(overlay):
    config, folder = ROOT / "configs" / f"{overlay}.yaml", ROOT / "k8s/overlays" / overlay
    kept = [(folder / name).read_text() for name in ("rayservice.yaml", "budgets.yaml")]
    rendered = [render_config(config, as_ray_service=True), render_budgets(config)]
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
    cluster = cluster_spec(overlay)
    assert "auth_token" in secrets[cluster["authOptions"]["secretName"]]
    [scraped_with] = values_of("credentials", kustomized("monitoring"))
    assert scraped_with == {"name": cluster["authOptions"]["secretName"], "key": "auth_token"}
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
    [monitor] = (one["spec"] for one in kustomized("monitoring"))
    assert monitor["selector"] == {"matchExpressions": [selected]}
    for pod in ray_pods(overlay):
        [container] = pod["spec"]["containers"]
        environment = {entry["name"]: entry.get("value") for entry in container["env"]}
        assert SERVE_ENVIRONMENT.items() <= environment.items()
        assert monitor["podMetricsEndpoints"][0]["port"] in values_of("name", container["ports"])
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


@each_overlay
def test_clients_enter_only_through_front_pods_whose_proxy_is_not_draining(overlay):
    [port] = ray_service(overlay)["spec"]["serveService"]["spec"]["ports"]
    for pod in ray_pods(overlay)[1:]:
        [container] = pod["spec"]["containers"]
        is_front = pod["metadata"]["labels"][ROLE_LABEL] == "front"
        assert (port["targetPort"] in values_of("name", container["ports"])) == is_front
        assert (container["readinessProbe"]["httpGet"]["path"] == "/-/healthz") == is_front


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
        selectors = engine["placement_group_bundle_label_selector"]
        assert len(selectors) == len(engine["placement_group_bundles"])
        for selector in selectors:
            assert [one for one in groups if selector.items() <= one["labels"].items()] == [group]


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
        ({"tensor_parallel": 4, "pipeline_parallel": 3}, 3, 4),
    ],
)
def test_pods_hold_every_worker_and_the_replica_gets_its_variables(tmp_path, settings, hosts, gpus):
    _, group, engine = rendered_with(tmp_path, **{"pipeline_parallel": 1} | settings)
    [limits] = values_of("limits", group)
    assert (group["numOfHosts"], limits["nvidia.com/gpu"]) == (hosts, gpus)
    assert sum(bundle["GPU"] for bundle in engine["placement_group_bundles"]) == hosts * gpus
    assert engine["ray_actor_options"]["runtime_env"]["env_vars"]["NCCL_CUMEM_ENABLE"] == "1"


def config_of(tmp_path, **models):
    big = {"source": "org/model", "family": "glm47", "tensor_parallel": 4}
    models = {name: big | changes for name, changes in models.items()}
    return write_config(tmp_path, {"models": models})


@pytest.fixture
def render_next(tmp_path):
    """Each call renders a config after the last, and gives the cluster's spec."""
    last = tmp_path / "rayservice.yaml"

    def render_next(**models):
        previous = last if last.exists() else None
        config = config_of(tmp_path, **models)
        last.write_text(render_config(config, as_ray_service=True, previous=previous))
        return yaml.safe_load(last.read_text())["spec"]["rayClusterConfig"]

    return render_next


def test_replica_bounds_are_serves_alone(render_next, capsys):
    """KubeRay would ignore a change of a group's bounds."""
    small = render_next(a={"replicas": {"min": 2, "max": 2}})
    assert render_next(a={"replicas": {"min": 0, "max": 500}}) == small
    front, engines = small["workerGroupSpecs"]
    assert engines["minReplicas"] == 0
    assert min(front["maxReplicas"], engines["maxReplicas"]) > 500
    assert "second cluster" not in capsys.readouterr().err


def test_models_come_and_go_with_groups_added_only_at_the_end(render_next, capsys):
    first = render_next(a={}, b={})
    assert render_next(b={}) == first
    grown = render_next(c={}, b={})
    *kept, added = grown["workerGroupSpecs"]
    assert grown | {"workerGroupSpecs": kept} == first
    assert added["groupName"] == "gpu-c"
    assert render_next(c={}, a={}) == grown
    assert "second cluster" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tensor_parallel": 8}, "worker group gpu-b"),
        ({"drain_timeout_s": 9999}, "worker group front, worker group gpu-b"),
    ],
)
def test_a_second_cluster_is_announced_and_has_no_retired_group(render_next, capsys, change, named):
    render_next(a={}, b={})
    assert list(values_of("groupName", render_next(b=change))) == ["front", "gpu-b"]
    assert f"needs GPUs of its own, for a change to: {named}\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (None, "No such file"),
        ("", "is empty"),
        *((text, "is not a RayService") for text in ("models: {}", "[", "a\n---\nb", "spec: 1")),
    ],
)
def test_a_previous_file_that_is_no_ray_service_is_refused(tmp_path, text, fault):
    if text is not None:
        (tmp_path / "last").write_text(text)
    with pytest.raises(ClusterError, match=f"--previous: .*last.* {fault}"):
        render_config(config_of(tmp_path, a={}), as_ray_service=True, previous=tmp_path / "last")


def test_a_budget_never_holds_every_pod_that_the_least_replicas_need(tmp_path):
    config = config_of(
        tmp_path,
        asleep={"replicas": {"min": 0}},
        single={"replicas": {"min": 1, "max": 4}},
        wide={"replicas": {"min": 3}, "gpus_per_node": 2},
    )
    budgets = [one["spec"] for one in yaml.safe_load(render_budgets(config))["items"]]
    assert [(one["selector"]["matchLabels"], one["minAvailable"]) for one in budgets] == [
        ({ROLE_LABEL: "front"}, 0),
        ({GROUP_LABEL: "gpu-asleep"}, 0),
        ({GROUP_LABEL: "gpu-single"}, 0),
        ({GROUP_LABEL: "gpu-wide"}, 5),
    ]
