"""Deployments that would disturb the end-to-end tests' shared cluster, so they have their own."""

from pathlib import Path

import httpx
import pytest
import yaml

from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.client.rollout import wait_for
from tests.support.cluster import running_cluster

pytestmark = pytest.mark.slow

SMALL = {"source": "HuggingFaceTB/SmolLM2-135M-Instruct"}
ASLEEP = {"models": {"asleep": SMALL | {"replicas": {"min": 0}}}}
THEIR_APP = """
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
def greet():
    return "theirs"

app = greet.bind()
"""


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    modules = tmp_path_factory.mktemp("modules")
    (modules / "their_app.py").write_text(THEIR_APP)
    with running_cluster(ASLEEP, env={"PYTHONPATH": str(modules)}) as cluster:
        yield cluster


@pytest.fixture
def cluster(own_cluster):
    yield own_cluster
    own_cluster.apply(ASLEEP)


@pytest.fixture
def dashboard(cluster):
    return Dashboard(cluster.local.dashboard_url, cluster.local.token)


def deployed(cluster):
    apps = cluster.serve_details()["applications"].items()
    return {name: app["deployed_app_config"] for name, app in apps if app["status"] != "DELETING"}


def test_the_cpu_overlays_serve_config_runs(cluster, dashboard):
    manifest = Path(__file__).parents[2] / "k8s/overlays/cpu-trial/rayservice.yaml"
    serve = yaml.safe_load(yaml.safe_load(manifest.read_text())["spec"]["serveConfigV2"])
    # Serve keeps the HTTP options that it started with, so this stays on loopback.
    dashboard.deploy(serve)
    wait_for(dashboard, [app["name"] for app in serve["applications"]])

    url = f"{cluster.url}/v1/chat/completions"
    body = {"model": "smollm2", "messages": [{"role": "user", "content": "Hi"}], "regex": "yes|no"}
    assert httpx.post(url, json=body).status_code == 401
    reply = httpx.post(url, json=body, headers={"x-api-key": cluster.api_key}, timeout=120)
    assert reply.json()["choices"][0]["message"]["content"] in ("yes", "no")


def test_another_application_keeps_running(cluster, dashboard):
    theirs = {"name": "theirs", "route_prefix": "/theirs", "import_path": "their_app:app"}
    dashboard.deploy({"applications": [*deployed(cluster).values(), theirs]})
    wait_for(dashboard, ["theirs"])
    [before] = cluster.replicas("theirs", "greet")

    result = cluster.apply(ASLEEP | {"routes": {"all": {"asleep": 1}}})

    assert "Leaving other applications as they are: theirs" in result.stdout
    assert [r["replica_id"] for r in cluster.replicas("theirs", "greet")] == [before["replica_id"]]
    assert httpx.get(f"{cluster.url}/theirs").text == "theirs"


def test_a_model_without_room_says_what_it_needs(cluster):
    front = deployed(cluster)["guiderail"]
    models = ASLEEP["models"] | {"picky": SMALL | {"node_labels": {"rack": "seven"}}}
    result = cluster.apply({"models": models}, "--timeout", 20, check=False)
    assert result.returncode == 1
    assert "is waiting for 1 CPU on one node labelled rack=seven" in result.stderr
    assert deployed(cluster)["guiderail"] == front
    assert "model-picky: removed" in cluster.apply(ASLEEP, "--timeout", 60).stdout


def test_an_engine_that_fails_to_start_is_taken_back(cluster):
    before = deployed(cluster)
    broken = SMALL | {"engine": {"max_model_len": 10**7}}
    result = cluster.apply({"models": {"broken": broken}}, check=False)
    assert result.returncode == 1
    assert "model-broken failed to start" in result.stderr
    assert "max_model_len" in result.stderr
    assert deployed(cluster) == before
