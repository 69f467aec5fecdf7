"""Changes to a model that is serving, on a cluster of their own."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.client.rollout import wait_for
from guiderail.cluster.local.launcher import _SPARE_CPUS
from guiderail.deployments.catalog import applied_folder
from guiderail.deployments.settings import EngineSettings
from tests.support.checkpoints import tiny_glm, tiny_k3
from tests.support.cluster import GUIDERAIL, environment, running_cluster, write_config
from tests.support.traffic import Stream, body, endless, post, steady_traffic, wait_until

pytestmark = pytest.mark.slow

NO_ROOM = "model-tiny has no room for a second copy"
HOG = f"""
from ray import serve

@serve.deployment(ray_actor_options={{"num_cpus": {_SPARE_CPUS}}})
def hog():
    pass

app = hog.bind()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    modules = tmp_path_factory.mktemp("modules")
    (modules / "hog.py").write_text(HOG)
    config = {"models": {"tiny": {"source": str(tiny_glm())}}}
    path = os.pathsep.join(filter(None, [str(modules), os.environ.get("PYTHONPATH")]))
    with running_cluster(config, env={"PYTHONPATH": path}) as started:
        yield started


@pytest.fixture
def broken_checkpoint(tmp_path):
    """Of another family, so a front that heard of it could not use the old engine."""
    folder = shutil.copytree(tiny_k3(), tmp_path / "broken")
    (folder / "model.safetensors").write_bytes(b"cut off")
    return str(folder)


def changed(cluster, **settings):
    config = cluster.config
    config["models"]["tiny"] |= settings
    return config


def engines(cluster):
    return [(one.get("pid"), one["state"]) for one in cluster.replicas("model-tiny", "Engine")]


def deployed(cluster):
    apps = cluster.serve_details()["applications"]
    return {name: app["deployed_app_config"] for name, app in apps.items()}


def test_a_broken_checkpoint_never_reaches_the_front(cluster, broken_checkpoint):
    before = engines(cluster), deployed(cluster)

    def request():
        assert deployed(cluster)["guiderail"] == before[1]["guiderail"]
        return body("tiny")

    with steady_traffic(cluster, request):
        result = cluster.apply(changed(cluster, source=broken_checkpoint), check=False)
    assert result.returncode == 1 and "model-tiny failed to start" in result.stderr
    assert (engines(cluster), deployed(cluster)) == before


def test_a_model_that_no_node_could_hold_is_not_drained_for(cluster):
    before = engines(cluster), deployed(cluster)
    config = changed(cluster, node_labels={"rack": "seven"})
    with steady_traffic(cluster, lambda: body("tiny")):
        result = cluster.apply(config, "--timeout", 25, check=False)
    assert "is waiting for 1 CPU on one node labelled rack=seven" in result.stderr
    assert NO_ROOM not in result.stdout
    wait_until(lambda: (engines(cluster), deployed(cluster)) == before, 30)


def test_an_apply_that_is_stopped_takes_its_change_back(cluster):
    before = engines(cluster), deployed(cluster)
    path = write_config(cluster.state_dir, changed(cluster, source=str(tiny_k3())))
    with subprocess.Popen([GUIDERAIL, "apply", path], env=environment(cluster.state_dir)) as apply:
        wait_until(lambda: len(engines(cluster)) == 2)
        apply.send_signal(signal.SIGTERM)
    assert apply.returncode == 1
    wait_until(lambda: (engines(cluster), deployed(cluster)) == before, 30)


def test_another_tokenizer_fails_no_request_and_cuts_no_stream(cluster):
    config = changed(cluster, source=str(tiny_k3()))
    stream = Stream(cluster, endless("tiny", max_tokens=6000))
    with steady_traffic(cluster, lambda: body("tiny", regex="yes|no")):
        assert NO_ROOM not in cluster.apply(config).stdout
    assert stream.finished().chunks[-1]["usage"]["completion_tokens"] == 6000
    assert "Nothing to change." in cluster.apply(config).stdout


def restart(cluster, app, deployment):
    [old] = cluster.replicas(app, deployment)
    os.kill(old["pid"], signal.SIGKILL)

    def is_replaced():
        now = cluster.replicas(app, deployment)
        return [(one["replica_id"] == old["replica_id"], one["state"]) for one in now] == [
            (False, "RUNNING")
        ]

    wait_until(is_replaced, 240)


def test_changed_files_are_served_only_once_they_are_applied(cluster, tmp_path):
    def tokens_written():
        """Of an answer that takes at least 30, unless the checkpoint's own limit is lower."""
        reply = post(cluster, body("tiny", regex="([a-z]1){15}", max_tokens=None))
        return reply.raise_for_status().json()["usage"]["completion_tokens"]

    folder = shutil.copytree(tiny_glm(), tmp_path / "model")
    defaults = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"note": str(folder)}))
    cluster.apply(changed(cluster, source=str(folder), env={"NCCL_DEBUG": "WARN"}))
    [(pid, _)] = engines(cluster)
    assert psutil.Process(pid).environ()["NCCL_DEBUG"] == "WARN"
    assert tokens_written() > 5

    edited = {"eos_token_id": [*defaults["eos_token_id"], 7], "max_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(edited))
    # Without the node's copy, as on a new node, only the cluster's store has the old files.
    settings = deployed(cluster)["model-tiny"]["args"]["settings"]
    shutil.rmtree(applied_folder(EngineSettings(**settings)))
    restart(cluster, "guiderail", "Preprocessor")
    assert tokens_written() > 5
    restart(cluster, "model-tiny", "Engine")
    assert tokens_written() > 5

    path = write_config(cluster.state_dir, cluster.config)
    assert "model-tiny reloads, for its files" in cluster.cli("check", path).stdout
    with steady_traffic(cluster, lambda: body("tiny")):
        assert "Applied." in cluster.apply(cluster.config).stdout
    assert tokens_written() == 5
    on_the_head = ["--address", cluster.local.dashboard_url, "--token", cluster.local.token]
    assert "nothing changes" in cluster.cli("check", path, *on_the_head).stdout


def test_without_room_it_drains_first_and_says_so(cluster, broken_checkpoint):
    dashboard = Dashboard(cluster.local.dashboard_url, cluster.local.token)
    hog = {"name": "hog", "route_prefix": None, "import_path": "hog:app"}
    dashboard.deploy({"applications": [*deployed(cluster).values(), hog]})
    wait_for(dashboard, ["hog"])

    with steady_traffic(cluster, lambda: body("tiny")):
        failed = cluster.apply(changed(cluster, source=broken_checkpoint), check=False)
        result = cluster.apply(changed(cluster, engine={"max_model_len": 999}))

    assert NO_ROOM in failed.stdout and "is back at its last config" in failed.stderr
    assert NO_ROOM in result.stdout
    assert "999" in post(cluster, body("tiny", "tide " * 1000)).json()["error"]["message"]
    assert "Nothing to change." in cluster.apply(cluster.config).stdout
