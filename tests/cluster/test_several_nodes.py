"""A head and two engine nodes. All are on this machine's loopback, so no network is tested."""

import json

import jsonschema
import psutil
import pytest

from guiderail.cluster.local.ports import free_ports
from guiderail.cluster.manifests.serve_config import ROLE_LABEL
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster
from tests.support.nodes import cut_power, joined_node
from tests.support.traffic import (
    Stream,
    answer,
    body,
    loads,
    metric,
    numbered_list,
    steady_traffic,
    wait_until,
)

pytestmark = pytest.mark.slow

ROWS = numbered_list(120)


def config(**settings):
    model = {"source": str(tiny_glm()), "node_labels": {ROLE_LABEL: "engine"}}
    return {"models": {"tiny": model | {"replicas": {"min": 2}} | settings}}


def engine_node(cluster, ports):
    """It has room for one replica."""
    return joined_node(cluster, ports, num_cpus=1, labels={ROLE_LABEL: "engine"})


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(config(replicas={"min": 0})) as started:
        yield started


@pytest.fixture(scope="module")
def nodes(cluster):
    ports = free_ports()
    with engine_node(cluster, ports) as one, engine_node(cluster, ports) as two:
        apply_from_afar(cluster, config())
        yield one, two


def apply_from_afar(cluster, values):
    remote = "--address", cluster.local.dashboard_url, "--token", cluster.local.token
    return cluster.apply(values, *remote, "--timeout", 200)


def states(cluster):
    return sorted(replica["state"] for replica in cluster.replicas("model-tiny", "Engine"))


def test_full_nodes_reload_one_at_a_time(cluster, nodes):
    before = cluster.replicas("model-tiny", "Engine")
    assert len({replica["node_id"] for replica in before}) == 2

    # Too short a wait for an engine to load, so each request needs one that is running.
    apply_from_afar(cluster, config(wake_timeout_s=10))
    with steady_traffic(cluster, lambda: body("tiny")):
        result = apply_from_afar(cluster, config(wake_timeout_s=10, engine={"seed": 1}))

    assert "has no room for a second copy" in result.stdout
    after = cluster.replicas("model-tiny", "Engine")
    assert len({replica["pid"] for replica in before + after}) == 4


def test_constrained_streams_outlive_a_node(cluster, nodes):
    requests = (body("tiny", f"List {n}.", max_tokens=4000, json_schema=ROWS) for n in range(8))
    streams = [Stream(cluster, request) for request in requests]
    wait_until(lambda: all(len(stream.chunks) > 10 for stream in streams))
    busiest = max(loads(cluster, "tiny"), key=lambda load: load["running"])
    assert busiest["running"], "the streams ended before the fault"
    pids = {one["replica_id"]: one["pid"] for one in cluster.replicas("model-tiny", "Engine")}
    above = {parent.pid for parent in psutil.Process(pids[busiest["replica"]]).parents()}
    [node] = [node for node in nodes if node.pid in above]

    cut_power(node)

    assert answer(cluster, body("tiny"))["choices"]
    for stream in streams:
        assert stream.finished().finish_reason == "stop"
        jsonschema.validate(json.loads(stream.content), ROWS)
    wait_until(lambda: metric(cluster, "guiderail_resumes_total", model="tiny") > 0, 60)
    with steady_traffic(cluster, lambda: body("tiny"), clients=2):
        wait_until(lambda: states(cluster) == ["RUNNING", "STARTING"], 120)
