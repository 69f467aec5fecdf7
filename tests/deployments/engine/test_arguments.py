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
from guiderail.deployments.engine.vllm_fields import engine_fields, speculative_fields
from guiderail.deployments.settings import EngineSettings
from tests.support.engines import engine_environment

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
DSPARK = {"method": "dspark", "model": "org/draft"}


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
        ({"speculative": DSPARK, "pipeline_parallel": 2}, "speculative.method", "pipeline"),
        ({"speculative": DSPARK, "grammar_drafts": True}, "grammar_drafts", "V1 model runner"),
        (
            {"speculative": {"method": "ngram"}, "engine": {"async_scheduling": True}},
            "engine.async_scheduling",
            "ngram",
        ),
        (
            {"grammar_drafts": True, "engine": {"async_scheduling": True}},
            "engine.async_scheduling",
            "grammar_drafts",
        ),
        (
            {"grammar_drafts": True, "engine": {"logits_processors": ["a:B"]}},
            "engine.logits_processors",
            "speculates",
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
    "given", [{"speculative": DSPARK}, {"expert_parallel": True, "tensor_parallel": 2}]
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
    with mock.patch.dict(os.environ, VLLM_USE_V2_MODEL_RUNNER="1"):
        set_environment(given, "gpu")
        assert os.environ["VLLM_USE_V2_MODEL_RUNNER"] == "0"
    assert engine_arguments(given, "gpu")["async_scheduling"] is False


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
            # A dataclass checks no types, so each value is held against its annotation.
            for owner, values in [(arguments, model.engine), (SpeculativeConfig, speculative)]:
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
