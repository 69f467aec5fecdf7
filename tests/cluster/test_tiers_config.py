# ruff: noqa: E501
"""`kv_tiers` in a config: what is refused, what pods get, and which settings share blocks."""

import subprocess
from pathlib import Path

import pytest
import yaml

from guiderail.cluster.client.preflight import review
from guiderail.cluster.commands.render import render_config
from guiderail.cluster.config.cluster_config import load_config
from guiderail.cluster.errors import ConfigError
from guiderail.cluster.manifests.serve_config import Site
from guiderail.deployments.engine.config.kv_tiers import tier_connector
from guiderail.deployments.engine.config.prefill import pools_of
from guiderail.deployments.settings import ModelSettings
from tests.support.cluster import write_config

ROOT = Path(__file__).parents[2]
HOST = {"host_memory_gb": 200}
BOTH = HOST | {"directory": "/kv", "directory_gb": 4000}


@pytest.fixture
def config_of(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def config_of(device="gpu", **models):
        common = {"source": "a/not-here", "kv_tiers": BOTH}
        named = {name: common | model for name, model in models.items()}
        return write_config(tmp_path, {"device": device, "models": named})

    return config_of


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ({"kv_tiers": HOST | {"directory": "/kv"}}, "m.kv_tiers: give both"),
        ({"kv_tiers": {"host_memory_gb": 0}}, "m.kv_tiers.host_memory_gb: "),
        ({"kv_tiers": BOTH | {"directory_gib": 1}}, "did you mean `directory_gb`"),
        ({"kv_tiers": BOTH | {"directory_gb": 1}}, "m.kv_tiers.directory_gb: must be 4000, as for first"),
        ({"kv_tiers": BOTH | {"directory": "/dev/shm/kv"}}, "m.kv_tiers.directory: on Kubernetes"),
        ({"kv_tiers": BOTH | {"directory": "/"}}, "m.kv_tiers.directory: on Kubernetes"),
        ({"kv_tiers": HOST, "pipeline_parallel": 2}, "m.pipeline_parallel: cannot be above 1 with `kv_tiers`"),
        ({"tensor_parallel": 2, "gpus_per_node": 1}, "m.kv_tiers.directory: vLLM writes it from one node's"),
        ({"prefill": {"tensor_parallel": 2, "gpus_per_node": 1}}, "this replica spans nodes"),
        ({"engine": {"kv_offloading_size": 4}}, "m.engine.kv_offloading_size: cannot be set beside"),
        ({"engine": {"enable_prefix_caching": False}}, "m.engine.enable_prefix_caching: `kv_tiers` needs it"),
        ({"engine": {"prefix_caching_hash_algo": "xxhash"}}, "m.engine.prefix_caching_hash_algo: must be a sha256"),
        ({"env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}, "the memory that `kv_tiers` reads"),
    ],
)  # fmt: skip
def test_what_cannot_work_is_refused_by_its_key(config_of, model, fault):
    with pytest.raises(ConfigError) as refusal:
        render_config(config_of(first={}, m=model), as_ray_service=True)
    assert fault in str(refusal.value)


def test_only_a_machine_that_runs_the_engines_is_asked_for_the_folder_and_the_memory(config_of):
    def faults(directory, host_memory_gb, **where):
        tiers = BOTH | {"directory": directory, "host_memory_gb": host_memory_gb}
        config = load_config(config_of("cpu", m={"kv_tiers": tiers}))
        found = review(config, Site.local(config, "cpu"), **where).findings
        return {finding.key[-1]: finding.message for finding in found if "kv_tiers" in finding.key}

    assert faults("not/made/yet", 0.001) == {}
    found = faults(f"{__file__}/kv", 1e6)
    assert found["directory"] == f"{__file__} is not a folder"
    assert found["host_memory_gb"].startswith("the replicas need 1e+06 GB of /dev/shm, which has")
    assert faults(f"{__file__}/kv", 1e6, on_head=True) == {}


def pods(path):
    service = yaml.safe_load(render_config(path, as_ray_service=True))
    groups = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    return {group["groupName"]: group["template"]["spec"] for group in groups}


def gives(pod):
    """GiB of memory and of /dev/shm, and where the KV claim is mounted."""
    volumes, [container] = {one["name"]: one for one in pod["volumes"]}, pod["containers"]
    sizes = (
        container["resources"]["limits"]["memory"],
        volumes["shared-memory"]["emptyDir"]["sizeLimit"],
    )
    assert container["resources"]["requests"]["memory"] == sizes[0]
    mounts = [one["mountPath"] for one in container["volumeMounts"] if one["name"] == "kv"]
    assert ("kv" in volumes) == bool(mounts)
    return *(int(size.removesuffix("Gi")) for size in sizes), mounts


def test_the_pods_of_a_tiered_model_get_its_memory_and_its_volume(config_of):
    on_models = {"kv_tiers": BOTH | {"directory": "/models/kv"}}
    groups = pods(
        config_of(plain={"kv_tiers": None}, host={"kv_tiers": HOST}, both={}, near=on_models)
    )
    memory, shared, _ = gives(groups["gpu-plain"])
    assert gives(groups["gpu-both"]) == (memory + 187, shared + 187, ["/kv"])
    assert (
        gives(groups["gpu-host"]) == gives(groups["gpu-near"]) == (memory + 187, shared + 187, [])
    )
    assert gives(groups["front"])[1:] == (1, [])

    built = subprocess.check_output(
        [ROOT / ".tools/bin/kustomize", "build", ROOT / "k8s/kv-volume"]
    )
    claim = groups["gpu-both"]["volumes"][-1]["persistentVolumeClaim"]["claimName"]
    assert yaml.safe_load(built)["metadata"]["name"] == claim


def test_a_trial_pod_has_room_for_the_tiers_of_every_pool(config_of):
    other = {"kv_tiers": BOTH | {"directory": "/other"}}
    assert gives(pods(config_of("cpu", a={}, b={}, c=other))["cpu"])[1:] == (560, ["/kv", "/other"])


def described(**given):
    """For each pool, what of its settings goes into the names of its blocks."""
    model = ModelSettings(**{"source": "a/b", "kv_tiers": BOTH} | given)
    options = (
        tier_connector(pool)["kv_connector_extra_config"] for pool in pools_of("", model).values()
    )
    return {one["secondary_tiers"][0]["model"]["settings"] for one in options}


@pytest.mark.parametrize(
    ("change", "shares"),
    [
        ({"engine": {"max_num_seqs": 3, "gpu_memory_utilization": 0.5}}, True),
        ({"env": {"NCCL_DEBUG": "INFO"}, "data_parallel": 2, "node_labels": {"a": "b"}}, True),
        ({"kv_tiers": BOTH | {"host_memory_gb": 1, "directory_gb": 2}}, True),
        ({"prefill": {"engine": {"max_num_batched_tokens": 16384}}}, True),
        ({"pin": {"small_files": "a", "weights": "b"}}, False),
        ({"engine": {"kv_cache_dtype": "fp8"}}, False),
        ({"engine": {"hf_overrides": {"rope_theta": 1}}}, False),
        ({"engine": {"quantization": "fp8"}}, False),
        ({"env": {"VLLM_KV_CACHE_LAYOUT": "HND"}}, False),
        ({"tensor_parallel": 2}, False),
    ],
)
def test_only_settings_that_leave_the_kv_alone_share_blocks(change, shares):
    assert (described(**change) == described()) == shares
