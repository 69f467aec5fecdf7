import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from guiderail.cluster.config.cluster_config import load_config
from guiderail.deployments.engine.config.vllm_arguments import (
    EngineConfigError,
    check_engine_settings,
    engine_arguments,
    max_running,
    set_environment,
)
from guiderail.deployments.engine.speculation import selection
from guiderail.deployments.engine.vllm_fields import engine_fields, speculative_fields
from guiderail.deployments.settings import EngineSettings
from tests.support.engines import engine_environment
from tests.support.plugins import example_plugin_installed

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
DSPARK = {"method": "dspark", "model": "org/draft"}
DFLASH = DSPARK | {"method": "dflash"}
ON_V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}


def settings(**given):
    return EngineSettings(**{"source": "org/model"} | given)


@pytest.mark.parametrize(
    ("given", "key", "reason"),
    [
        ({"engine": {"max_model_length": 9}}, "engine.max_model_length", "mean max_model_len?"),
        ({"engine": {"enforce-eager": True}}, "engine.enforce-eager", "mean enforce_eager?"),
        ({"engine": {"max_model_len": "long"}}, "engine.max_model_len", "whole number"),
        ({"engine": {"max_num_seqs": 0}}, "engine.max_num_seqs", "at least 1"),
        ({"engine": {"gpu_memory_utilization": 95}}, "engine.gpu_memory_utilization", "at most 1"),
        ({"engine": {"tensor_parallel_size": 2}}, "engine.tensor_parallel_size", "tensor_parallel"),
        ({"engine": {"data_parallel_size": 2}}, "engine.data_parallel_size", "replicas"),
        ({"engine": {"reasoning_parser": "glm45"}}, "engine.reasoning_parser", "family"),
        (
            {"engine": {"max_num_seqs": 64, "max_num_batched_tokens": 32}},
            "engine.max_num_batched_tokens",
            "below max_num_seqs",
        ),
        ({"speculative": {}}, "speculative.method", "required"),
        ({"speculative": {"method": "ngarm"}}, "speculative.method", "mean ngram?"),
        ({"speculative": {"method": "eagle"}}, "speculative.model", "draft checkpoint"),
        (
            {"speculative": {"method": "mtp", "num_speculative_token": 1}},
            "speculative.num_speculative_token",
            "mean num_speculative_tokens?",
        ),
        (
            {"speculative": {"method": "mtp", "num_speculative_tokens": 0}},
            "speculative.num_speculative_tokens",
            "from 1 to 128",
        ),
        (
            {"speculative": {"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}},
            "speculative.prompt_lookup_min",
            "above prompt_lookup_max",
        ),
        (
            {"speculative": DSPARK | {"draft_tensor_parallel_size": 2}, "tensor_parallel": 4},
            "speculative.draft_tensor_parallel_size",
            "1 or equal",
        ),
        ({"speculative": DFLASH, "pipeline_parallel": 2}, "speculative.method", "pipeline"),
        ({"grammar_drafts": True, "pipeline_parallel": 2}, "grammar_drafts", "pipeline"),
        ({"data_parallel": 4, "tensor_parallel": 4}, "data_parallel", "one node"),
        (
            {"speculative": {"method": "ngram"}, "engine": {"async_scheduling": True}},
            "engine.async_scheduling",
            "ngram",
        ),
        (
            {"grammar_drafts": True, "engine": {"async_scheduling": True}, "env": ON_V1},
            "engine.async_scheduling",
            "grammar_drafts",
        ),
        (
            {"grammar_drafts": True, "engine": {"logits_processors": ["a:B"]}, "env": ON_V1},
            "engine.logits_processors",
            "V1 model runner",
        ),
        (
            {
                "grammar_drafts": True,
                "speculative": {"method": "mtp", "draft_sample_method": "probabilistic"},
            },
            "speculative.draft_sample_method",
            "greedy",
        ),
    ],
)
def test_what_vllm_would_refuse_is_refused_with_its_key(given, key, reason):
    with pytest.raises(EngineConfigError) as refused:
        check_engine_settings(settings(**given), "gpu")
    error = pickle.loads(pickle.dumps(refused.value))
    assert ".".join(error.key) == key
    assert reason in error.message


@pytest.mark.parametrize(
    "given",
    [
        {"speculative": DSPARK},
        {"speculative": DSPARK, "pipeline_parallel": 2},
        {"speculative": DSPARK, "grammar_drafts": True},
        {"speculative": DFLASH},
        {"speculative": {"method": "ngram_gpu"}},
        {"expert_parallel": True, "tensor_parallel": 2},
        {"expert_parallel": True, "data_parallel": 2},
    ],
)
def test_some_settings_need_a_gpu(given):
    check_engine_settings(settings(**given), "gpu")
    assert engine_arguments(settings(**given), "gpu")["enable_expert_parallel"] == (
        "expert_parallel" in given
    )
    with pytest.raises(EngineConfigError, match=r"needs .*GPU"):
        check_engine_settings(settings(**given), "cpu")


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"tensor_parallel": 2}, "9 attention heads"),
        ({"pipeline_parallel": 3}, "2 layers"),
        ({"expert_parallel": True}, "no experts"),
        ({"speculative": {"method": "mtp"}}, "no MTP layer"),
    ],
)
def test_a_checkpoint_on_this_machine_is_checked_too(tmp_path, given, reason):
    def check(**text_config):
        (tmp_path / "config.json").write_text(json.dumps({"text_config": text_config}))
        check_engine_settings(settings(source=str(tmp_path), **given), "cpu")

    check(num_attention_heads=4, num_hidden_layers=4, num_experts=8, num_nextn_predict_layers=1)
    with pytest.raises(EngineConfigError, match=reason):
        check(num_attention_heads=9, num_hidden_layers=2, num_nextn_predict_layers=0)


def test_cpu_defaults_give_way_and_text_from_the_environment_gets_its_type():
    given = settings(engine={"dtype": "bfloat16", "max_num_seqs": "4", "enforce_eager": "false"})
    arguments = engine_arguments(given, "cpu")
    assert (arguments["dtype"], arguments["enforce_eager"]) == ("bfloat16", False)
    assert arguments["max_num_seqs"] == max_running(given, "cpu") == 4
    assert engine_arguments(settings(), "cpu")["dtype"] == "float32"
    assert not engine_arguments(settings(), "gpu").keys() & {"dtype", "enforce_eager"}


def test_grammar_drafts_choose_the_runner_and_scheduling_that_take_them():
    given = settings(grammar_drafts=True, speculative={"method": "mtp"})
    on_v1, on_v2 = engine_arguments(given, "cpu"), engine_arguments(given, "gpu")
    assert on_v1["async_scheduling"] is False and "async_scheduling" not in on_v2
    assert on_v1["speculative_config"]["num_speculative_tokens"] == 1
    assert on_v2["speculative_config"]["num_speculative_tokens"] == 8
    assert selection.speculation(given, "gpu").own_drafts == 1


def test_a_plugin_for_the_v1_runner_is_refused_where_that_is_gone(tmp_path):
    given = settings(grammar_drafts=True, speculative={"method": "bigram"})
    with example_plugin_installed(tmp_path):
        assert engine_arguments(given, "gpu")["async_scheduling"] is False
        with (
            mock.patch.object(selection, "has_v1_runner", lambda: False),
            pytest.raises(EngineConfigError, match=r"needs vLLM 0\.32"),
        ):
            engine_arguments(given, "gpu")


def test_the_engine_core_gets_the_models_env_and_rays_address():
    context = mock.Mock(gcs_address="127.0.0.1:6380")
    ray = mock.Mock(get_runtime_context=lambda: context)
    with mock.patch.dict(os.environ), mock.patch.dict(sys.modules, ray=ray):
        set_environment(settings(env={"OMP_NUM_THREADS": "77"}), "cpu")
        assert (os.environ["RAY_ADDRESS"], os.environ["OMP_NUM_THREADS"]) == (
            "127.0.0.1:6380",
            "77",
        )


def test_checking_settings_imports_nothing_heavy():
    script = """
import sys
from guiderail.deployments.engine.config import vllm_arguments as arguments
from guiderail.deployments.engine import deployment
from guiderail.deployments.engine.config import placement
from guiderail.deployments.settings import EngineSettings
given = {"engine": {"seed": 1}, "speculative": {"method": "ngram"}, "grammar_drafts": True}
arguments.check_engine_settings(EngineSettings(source="org/model", **given), "cpu")
print(sorted(sys.modules.keys() & {"vllm", "torch", "xgrammar", "transformers"}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_fields_read_from_source_are_the_classes_own():
    with engine_environment(settings()):
        from vllm.config import SpeculativeConfig
        from vllm.engine.arg_utils import AsyncEngineArgs

    for read, real in [(engine_fields, AsyncEngineArgs), (speculative_fields, SpeculativeConfig)]:
        assert read().keys() == {field.name for field in dataclasses.fields(real)}


def test_nested_arguments_become_vllms_config_classes():
    given = settings(engine={"kv_events_config": {"topic": "blocks"}, "hf_overrides": {"a": 1}})
    with engine_environment(given), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False):
        from guiderail.deployments.engine.startup import vllm_arguments

        arguments = vllm_arguments(given, "gpu")
    assert (arguments.kv_events_config.topic, arguments.hf_overrides) == ("blocks", {"a": 1})


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("glm-4.7", [(4, 1, "mp", "mtp")]),
        ("kimi-k3", [(8, 1, "mp", "dspark")]),
        ("kimi-k3-multi-node", [(8, 2, "ray", None)]),
        ("glm-and-k3", [(4, 1, "mp", "mtp"), (8, 1, "mp", "dspark")]),
    ],
)
def test_production_configs_pass_through_vllms_argument_class(name, shapes):
    from pydantic import TypeAdapter

    config, seen = load_config(CONFIGS / f"{name}.yaml"), []
    # Offline, the class would look for the weights. Otherwise it leaves their name alone.
    with (
        engine_environment(settings()),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False),
    ):
        from vllm.config import SpeculativeConfig
        from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

        from guiderail.deployments.engine.startup import vllm_arguments

        for model in config.models.values():
            check_engine_settings(model, config.device)
            arguments = vllm_arguments(model, config.device)
            speculative = arguments.speculative_config or {}
            converted = {key: getattr(arguments, key) for key in model.engine}
            # A dataclass checks no types, so each value is held against its annotation.
            for owner, values in [(arguments, converted), (SpeculativeConfig, speculative)]:
                kinds = {field.name: field.type for field in dataclasses.fields(owner)}
                for key, value in values.items():
                    TypeAdapter(kinds[key]).validate_python(value, strict=True)
            assert arguments.load_format in _LOAD_FORMAT_TO_MODEL_LOADER
            seen.append(
                (
                    arguments.tensor_parallel_size,
                    arguments.pipeline_parallel_size,
                    arguments.distributed_executor_backend,
                    speculative.get("method"),
                )
            )
    assert seen == shapes
