import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from guiderail.cluster.loopback import loopback_environment
from guiderail.deployments.engine.config.placement import (
    describe_need,
    logical_cpus,
    placement_options,
)
from guiderail.deployments.engine.config.vllm_arguments import engine_arguments
from guiderail.deployments.settings import EngineSettings

PROBE = Path(__file__).resolve().parents[2] / "support" / "placement_probe.py"


@pytest.mark.parametrize(
    ("given", "device", "executor", "need"),
    [
        ({}, "cpu", "uni", "1 CPU on one node"),
        ({"tensor_parallel": 16}, "cpu", "mp", "16 CPUs on one node"),
        ({}, "gpu", "uni", "1 GPU and 1 CPU on one node"),
        ({"data_parallel": 2}, "gpu", "uni", "2 GPUs and 2 CPUs on one node"),
        (
            {"tensor_parallel": 2, "engine": {"prefill_context_parallel_size": 2}},
            "gpu",
            "mp",
            "4 GPUs and 4 CPUs on one node",
        ),
        (
            {"tensor_parallel": 4, "pipeline_parallel": 2, "node_labels": {"gpu": "h200"}},
            "gpu",
            "mp",
            "8 GPUs and 8 CPUs on one node labelled gpu=h200",
        ),
        ({"tensor_parallel": 8, "gpus_per_node": 4}, "gpu", "ray", "8 GPUs and 1 CPU across nodes"),
    ],
)
def test_the_executor_the_bundles_and_the_words_agree(given, device, executor, need):
    settings = EngineSettings(source="org/model", **given)
    assert engine_arguments(settings, device)["distributed_executor_backend"] == executor
    assert describe_need(settings, device) == need
    bundles = placement_options(settings, device)["placement_group_bundles"]
    assert sum(bundle.get("CPU", 0) for bundle in bundles) == logical_cpus(settings, device)


def test_replicas_are_placed_on_a_cluster_of_several_nodes(tmp_path):
    models = {
        "fits": {"tensor_parallel": 2, "node_labels": {"kind": "small"}},
        "spans": {"tensor_parallel": 4, "pipeline_parallel": 2, "gpus_per_node": 4},
    }
    # The cluster has ten GPUs, but no node has the five that this one wants together.
    unplaceable = {"tensor_parallel": 5}
    auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    output = subprocess.check_output(
        [sys.executable, PROBE, json.dumps([models, unplaceable])],
        env=os.environ | loopback_environment(tmp_path) | auth,
        text=True,
    )
    result = json.loads(output.partition("RESULT ")[2].splitlines()[0])
    fits, spans = result["placed"]["fits"], result["placed"]["spans"]
    assert fits == {"actor": "small", "actor_gpus": 2, "bundles": ["small"]}
    assert sorted(spans["bundles"]) == ["large-1"] * 4 + ["large-2"] * 4
    assert (spans["actor"], spans["actor_gpus"]) == (spans["bundles"][0], 0)
    assert result["pending_gpus"] == [5]
