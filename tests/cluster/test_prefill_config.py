# ruff: noqa: E501
"""`prefill` in a config: what is refused, what is rendered, and what a change reloads."""

import json
import os
import shutil
from unittest import mock

import pytest
import yaml

from guiderail.cluster.client.changeover import Changeover
from guiderail.cluster.commands.render import render_config
from guiderail.cluster.config.cluster_config import load_config
from guiderail.cluster.errors import ConfigError
from guiderail.deployments.engine.config.prefill import pools_of
from guiderail.deployments.engine.config.vllm_arguments import engine_arguments, set_environment
from guiderail.deployments.settings import ModelSettings
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import write_config

K3 = {"source": "moonshotai/not-here", "family": "kimi_k3", "tensor_parallel": 8}
DCP, PCP = "decode_context_parallel_size", "prefill_context_parallel_size"


@pytest.fixture
def rendered(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def rendered(as_ray_service=False, **model):
        config = {"models": {"m": {"source": str(tiny_glm())} | model}}
        text = render_config(write_config(tmp_path, config), as_ray_service=as_ray_service)
        whole = yaml.safe_load(text)
        return whole if as_ray_service else {app["name"]: app for app in whole["applications"]}

    return rendered


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (K3 | {"pipeline_parallel": 2, "prefill": {}}, "m.pipeline_parallel: cannot be above 1"),
        (K3 | {"prefill": {"pipeline_parallel": 2}}, "m.prefill.pipeline_parallel: cannot be above 1"),
        (K3 | {"prefill": {"tensor_parallel": 4}}, "m.prefill.tensor_parallel: must be the model's 8"),
        (K3 | {"engine": {DCP: 4}, "prefill": {}}, f"m.engine.{DCP}: with `prefill` it must be 1, or 8"),
        (K3 | {"prefill": {"engine": {DCP: 8}}}, f"m.prefill.engine.{DCP}: must be the model's"),
        (K3 | {"env": {"VLLM_SSM_CONV_STATE_LAYOUT": "SD"}, "prefill": {}}, "LAYOUT: Guiderail sets it"),
        ({"source": "a/not-here", "tensor_parallel": 4, "prefill": {"tensor_parallel": 6}}, "m.prefill.tensor_parallel: must divide the model's 4"),
        ({"prefill": {"tensor_parallel": 4}}, "m.prefill.tensor_parallel: may be above the model's only up to its 2 KV heads"),
        ({"prefill": {"tensor_parallel": 3}}, "m.prefill.tensor_parallel: must divide the model's 4 attention heads"),
        ({"tensor_parallel": 4, "engine": {DCP: 4}, "prefill": {}}, f"m.engine.{DCP}: "),
        ({"engine": {PCP: 2}, "prefill": {}}, f"m.engine.{PCP}: is for prefillers"),
        ({"prefill": {"engine": {"kv_cache_dtype": "fp8"}}}, "m.prefill.engine.kv_cache_dtype: must be the same in both"),
        ({"prefill": {"engine": {"hf_overrides": {"rope_theta": 1}}}}, "m.prefill.engine.hf_overrides: must be the same in both"),
        ({"prefill": {"engine": {"max_num_seq": 1}}}, "m.prefill.engine.max_num_seq: "),
        ({"prefill": {"engine": {"compilation_config": {"mdoe": 0}}}}, "m.prefill.engine.compilation_config.mdoe: "),
        ({"engine": {"kv_offloading_size": 4}, "prefill": {}}, "m.engine.kv_offloading_size: cannot be set beside `prefill`"),
        ({"env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, "prefill": {}}, "expandable segments move"),
        ({"prefill": {"env": {"VLLM_NIXL_SIDE_CHANNEL_PORT": "1"}}}, "m.prefill.env.VLLM_NIXL_SIDE_CHANNEL_PORT: Guiderail sets it"),
        ({"prefill": {"env": {"HF_TOKEN": "x"}}}, "m.prefill.env.HF_TOKEN: would show"),
        ({"prefill": {"node_labels": {"gpu": "NVIDIA H200"}}}, "m.prefill.node_labels.gpu: on Kubernetes"),
        ({"prefill": {"min_tokens": 5}}, "m.prefill.min_tokens: unknown key; did you mean `min_new_tokens`"),
        ({"prefill": {"lease_s": 0}}, "m.prefill.lease_s: "),
        ({"handoff": {"role": "decode", "lease_s": 9, "pairing": ""}}, "m.handoff: is Guiderail's to set"),
    ],
)  # fmt: skip
def test_what_vllm_cannot_do_is_refused_by_its_key(rendered, model, fault):
    with pytest.raises(ConfigError) as refusal:
        rendered(as_ray_service=True, **model)
    assert fault in str(refusal.value)


@pytest.mark.parametrize(
    ("section", "written"),
    [
        ("env", "{NCCL_P2P_DISABLE: 1, VLLM_USE_DEEP_GEMM: true}"),
        ("node_labels", "{generation: 5, spot: true}"),
        ("engine", "{enforce_eager: yes, max_num_seqs: ${GUIDERAIL_UNSET:-8}}"),
        ("engine", "{download_dir: weights}"),
    ],
)
def test_a_section_of_the_prefillers_is_read_as_the_models_is(tmp_path, section, written):
    path, line = tmp_path / "config.yaml", f"{section}: {written}"
    path.write_text(f"models:\n  m:\n    source: a/b\n    {line}\n    prefill:\n      {line}\n")
    model = load_config(path).models["m"]
    assert getattr(model.prefill, section) == getattr(model, section)


def test_recurrent_layers_are_known_by_the_checkpoint(rendered, tmp_path):
    folder = shutil.copytree(tiny_glm(), tmp_path / "m", ignore=shutil.ignore_patterns("model.*"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"linear_attn_config": {}}))
    assert rendered(prefill={"tensor_parallel": 2})
    with pytest.raises(ConfigError, match="must be the model's 1"):
        rendered(source=str(folder), prefill={"tensor_parallel": 2})


def test_k3_on_one_node_is_allowed(rendered):
    assert "prefill-m" in rendered(**K3, engine={DCP: 8}, prefill={})


def test_the_pool_is_an_application_and_a_worker_group_with_its_own_size(rendered):
    own = {"replicas": {"min": 0, "max": 3}, "tensor_parallel": 2, "engine": {"max_num_seqs": 3}}
    model = {"engine": {"max_model_len": 999, "max_num_seqs": 9}, "prefill": own}
    app = rendered(**model)["prefill-m"]
    assert app["args"]["settings"]["engine"] == {"max_model_len": 999, "max_num_seqs": 3}
    scaling = app["deployments"][0]["autoscaling_config"]
    assert (scaling["min_replicas"], scaling["max_replicas"]) == (0, 3)
    assert scaling["target_ongoing_requests"] == 2

    cluster = rendered(as_ray_service=True, **model)["spec"]["rayClusterConfig"]
    _, decoders, prefillers = cluster["workerGroupSpecs"]
    for group, gpus in ((decoders, 1), (prefillers, 2)):
        [container] = group["template"]["spec"]["containers"]
        assert container["resources"]["limits"]["nvidia.com/gpu"] == gpus
    assert decoders["groupName"] != prefillers["groupName"]


@pytest.mark.parametrize(
    ("change", "reloaded"),
    [
        ({"prefill": {"min_new_tokens": 9, "timeout_s": 9, "max_queued": 9, "replicas": {"max": 9}}}, []),
        ({"prefill": {"tensor_parallel": 2, "engine": {"max_num_batched_tokens": 9999}}}, ["prefill-m"]),
        ({"prefill": {}, "engine": {"dtype": "float16"}}, ["model-m", "prefill-m"]),
        ({}, ["model-m"]),
    ],
)  # fmt: skip
def test_a_change_reloads_only_the_pools_that_it_is_about(rendered, change, reloaded):
    steps = Changeover(None, None, rendered(prefill={}), rendered(**change)).describe()
    assert [step.split()[0] for step in steps if " reloads" in step] == reloaded
    assert ("prefill-m is removed" in steps) == ("prefill" not in change)


def test_pools_pair_only_while_they_have_the_same_weights():
    def pairings(weights):
        model = ModelSettings(source="m", pin={"small_files": "a", "weights": weights}, prefill={})
        return {pool.handoff.pairing for pool in pools_of("m", model).values()}

    assert len(pairings("old")) == 1
    assert pairings("old") != pairings("new")


def test_a_lease_is_asked_before_the_tiers():
    model = ModelSettings(source="m", prefill={}, kv_tiers={"host_memory_gb": 1})
    for pool in pools_of("m", model).values():
        both = engine_arguments(pool, "gpu")["kv_transfer_config"]
        names = [one["kv_connector"] for one in both["kv_connector_extra_config"]["connectors"]]
        assert names == ["NixlConnector", "OffloadingConnector"]
        assert both["kv_load_failure_policy"] == "recompute"


@pytest.mark.parametrize(("address", "devices"), [("127.0.0.1", "lo"), ("192.0.2.7", "all")])
def test_nixl_listens_where_the_node_does(address, devices):
    pool = pools_of("m", ModelSettings(source="m", prefill={}))["m"]
    with mock.patch.dict(os.environ, VLLM_HOST_IP=address, UCX_NET_DEVICES="all"):
        set_environment(pool, "gpu")
        assert os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"] == address
        assert os.environ["UCX_NET_DEVICES"] == devices
        assert os.environ["NIXL_TELEMETRY_EXPORTER"] == "NOP"
