# ruff: noqa: E501
"""`guiderail check`, and that `render` finds the same. e2e/test_apply.py has it on a cluster."""

import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import yaml

from guiderail import versions
from guiderail.alias_forms import check_on_cluster
from guiderail.cluster.client import preflight
from guiderail.cluster.commands import cli
from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import ClusterError, SettingError
from guiderail.cluster.manifests.serve_config import SERVE_ENVIRONMENT
from tests.support.checkpoints import tiny_glm, tiny_k3

CONFIGS = Path(__file__).parents[2] / "configs"
MODEL = "models:\n  m:\n    source: ${MODEL}\n"
KUBERNETES = ("render", "--as", "rayservice")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the exit status, stdout, and stderr's lines without the file's path."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("GUIDERAIL_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("MODEL", str(tiny_glm()))
    monkeypatch.delenv("GUIDERAIL_API_KEYS", raising=False)

    def run(text, *command):
        (path := tmp_path / "c.yaml").write_text(text)
        monkeypatch.setattr(sys, "argv", ["guiderail", *(command or ["check"]), str(path)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        out, err = capsys.readouterr()
        return end.value.code, out, err.replace(str(path), "").splitlines()

    return run


@pytest.mark.parametrize("command", [["check"], ["render"]])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "    engine: {dtype: bf16}", "error: :4: models.m.engine.dtype: vLLM does not know 'bf16'; choose from auto, half, float16, bfloat16"),
        (MODEL + "    engine: {kv_cache_dtype: fp9}", "error: :4: models.m.engine.kv_cache_dtype: vLLM does not know 'fp9'"),
        (MODEL + "    engine:\n      compilation_config:\n        pass_config: {fuse_nrom_quant: true}", "error: :6: models.m.engine.compilation_config.pass_config.fuse_nrom_quant: vLLM has no such key; did you mean fuse_norm_quant?"),
        (MODEL + "    engine: {kernel_config: {moe_backend: tritn}}", "error: :4: models.m.engine.kernel_config.moe_backend: vLLM does not know 'tritn'"),
        ("models:\n  m: {source: 'https://huggingface.co/a/b'}", "error: :2: models.m.source: is a URL"),
        ("models:\n  m: {source: hf.co/a/b}", "error: :2: models.m.source: is a URL"),
        ("models:\n  m: {source: “a/b”}", "error: :2: models.m.source: has typographic quotes"),
        ("models:\n  m: {source: ${UNSET:?name it: a, or b}}", "error: :2: models.m.source: the environment variable UNSET is not set: name it: a, or b"),
        (MODEL + "    chat_template_kwargs: {enable_thinking: maybe}", "error: :4: models.m.chat_template_kwargs: "),
        (MODEL + "    pin: {small_files: a, weights: b}", "error: :4: models.m.pin: is Guiderail's to set"),
        (MODEL + "    engine: {enable_lora: true}", "warning: :4: models.m.engine.enable_lora: only costs memory"),
        (MODEL + "    engine: {scheduling_policy: fifo}", "warning: :4: models.m.engine.scheduling_policy: vLLM does not know 'fifo'"),
        (MODEL + "    engine: {override_generation_config: {temprature: 1}}", "warning: :4: models.m.engine.override_generation_config.temprature: vLLM ignores it; did you mean `temperature`?"),
        (MODEL + "    engine: {override_generation_config: {top_p: n/a}}", "warning: :4: models.m.engine.override_generation_config.top_p: is text"),
        (MODEL + "    engine:\n      served_model_name: ${A/b/c}", "warning: :5: models.m.engine.served_model_name: stays text"),
        (MODEL + "    env: {VLLM_NO_SUCH_THING: '1'}", "warning: :4: models.m.env.VLLM_NO_SUCH_THING: the vLLM installed here does not read it"),
    ],
)  # fmt: skip
def test_a_mistake_gets_its_file_line_and_cause(run, command, text, message):
    status, _, [line] = run(text, *command)
    assert line.startswith(message)
    assert status == message.startswith("error")


@pytest.mark.parametrize(
    ("text", "place", "here", "on_kubernetes"),
    [
        ("models:\n  m: {source: /no/folder}", ":2: models.m.source: ", "error", "warning"),
        ("models:\n  m: {source: not/cached}", ":2: models.m.source: ", "error", "warning"),
        ("device: gpu\nmodels:\n  m: {source: /no/folder}", ":3: models.m.source: not checked", "warning", "warning"),
        (MODEL + "http: {port: 8080}", ":4: http.port: on Kubernetes", "warning", "error"),
        (MODEL + "    node_labels: {gpu: NVIDIA H200}", ":4: models.m.node_labels.gpu: on Kubernetes", "warning", "error"),
        (MODEL + "    rdma: {ib: 1}", ":4: models.m.rdma.ib: on Kubernetes", "warning", "error"),
        (MODEL + "    engine: {download_dir: cache}", ":4: models.m.engine.download_dir: is relative", None, "warning"),
        (MODEL + "auth: {keys_file: /gone}", ":4: auth.keys_file: /gone: No such file", "error", None),
        (MODEL + "auth: {keys_file: /dev/null}", ":4: auth.keys_file: holds no key", "error", None),
        (MODEL + "http: {host: 127.0.0.1}", ":4: http.host: nothing reaches a pod's loopback", None, "error"),
        (MODEL + "http: {host: 0.0.0.0}", ":4: http.host: 0.0.0.0 is open", "warning", None),
        (MODEL + "    node_labels: {nvidia.com/gpu.product: NVIDIA-H200}", "", None, None),
        (MODEL + "    engine: {dtype: bfloat16, moe_backend: FLASHINFER-cutlass, hf_overrides: {x: 1}}", "", None, None),
    ],
)  # fmt: skip
def test_how_grave_it_is_depends_on_where_it_runs(run, text, place, here, on_kubernetes):
    for command, kind in ((["check"], here), (KUBERNETES, on_kubernetes)):
        status, _, lines = run(text, *command)
        assert [line.startswith(f"{kind}: {place}") for line in lines] == [True] * bool(kind)
        assert status == (kind == "error")


def test_on_a_cpu_only_a_model_without_experts_has_data_parallel_ranks(run, monkeypatch):
    text = MODEL + "    data_parallel: 2"
    status, _, [line] = run(text)
    assert status == 1
    assert line.startswith("error: :4: models.m.data_parallel: needs GPUs for a model with experts")
    assert run(text, "render")[::2] == (0, [])
    monkeypatch.setenv("MODEL", str(tiny_k3(tiny_glm())))
    assert run(text)[::2] == (0, [])


@pytest.mark.parametrize("path", sorted(CONFIGS.iterdir()), ids=lambda path: path.stem)
def test_our_own_configs_have_no_fault(run, path):
    status, _, lines = run(path.read_text(), "check", "--as", "rayservice")
    assert (status, [line for line in lines if "source: not checked" not in line]) == (0, [])


@pytest.mark.parametrize(
    ("keys", "tenants", "message"),
    [
        ("sk-1 a # b\nsk-2 # c\nsk#3", "a: {models: [m], share: 0.5}", None),
        ("sk-1 a", "a: {limits: {request_per_minute: 1}}", "error: :6: tenants.a.limits.request_per_minute: unknown key; did you mean `requests_per_minute`?"),
        ("sk-1 a", "a: {limits: {concurrent: 0}}", "error: :6: tenants.a.limits.concurrent: should be greater"),
        ("sk-1 a", "a: {share: 0}", "error: :6: tenants.a.share: should be greater"),
        ("sk-1 a", "a: {priority: high}", "error: :6: tenants.a.priority: should be 'interactive' or 'batch'"),
        ("sk-1 a", "a: {models: [mm]}", "error: :6: tenants.a.models: no model or route is `mm`; did you mean `m`?"),
        ("sk-1 a", "a: {models: [also]}", "error: :6: tenants.a.models: `also` is an alias; list `m`"),
        ("sk-1 a", "a b: {}", "error: :6: tenants.a b: a name is"),
        ("sk-1 a", "a: null", None),
        ("sk-1 a", "a: {}, b: {}", "warning: :6: tenants.b: no line of the keys file names it"),
        ("sk-1 a\n\nsk-2 sk-3", "a: {}", "warning: :5: auth.keys_file: line 3 names a tenant that is not under `tenants`"),
        ("sk-1 a\nsk-2 team a", "a: {}", "warning: :5: auth.keys_file: line 2 is not `KEY TENANT`"),
        ("sk-1 a\nsk-1 b", "a: {}, b: {}", "error: :5: auth.keys_file: lines 1 and 2 give one key to different tenants"),
    ],
)  # fmt: skip
def test_tenants_are_held_against_the_models_and_the_keys(run, tmp_path, keys, tenants, message):
    (tmp_path / "keys").write_text(keys)
    text = MODEL + f"    aliases: [also]\nauth: {{keys_file: keys}}\ntenants: {{{tenants}}}"
    status, _, lines = run(text)
    assert [line[: len(message or line)] for line in lines] == [message] * bool(message)
    assert status == str(message).startswith("error")
    assert "sk-" not in "".join(lines)


def test_tenants_need_a_keys_file(run):
    assert "tenants: needs auth.keys_file" in run(MODEL + "tenants: {a: {}}")[2][0]


def test_all_faults_are_told_at_once(run):
    text = (
        "auth: {keys_file: gone}\nmodels:\n  a:\n    source: /no/folder\n    engine:\n"
        "      max_model_length: 1\n      max_num_seqs: many\n      dtype: bf16\n"
        "  b: {source: ${MODEL}, family: glm4.7}"
    )
    assert sorted(int(line.split(":")[2]) for line in run(text)[2]) == [1, 4, 6, 7, 8, 9]


def test_a_folder_without_weights_is_found(run, tmp_path):
    shutil.copytree(tiny_glm(), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "has no weights" in run("models: {m: {source: m}}")[2][0]


def test_render_pins_a_folder_but_not_what_this_machine_has_of_the_hub(run):
    text = MODEL + "  hub: {source: HuggingFaceTB/SmolLM2-135M-Instruct}"
    front, folder, hub = yaml.safe_load(run(text, "render")[1])["applications"]
    pin = folder["args"]["settings"]["pin"]
    assert pin == front["deployments"][0]["user_config"]["models"]["m"]["pin"]
    assert "pin" not in hub["args"]["settings"]


def test_without_vllm_its_settings_are_said_to_be_unchecked(run, monkeypatch):
    monkeypatch.setattr(preflight, "_PACKAGES", {})
    monkeypatch.setattr(preflight, "engine_fields", dict)
    assert run(MODEL)[::2] == (0, ["warning: :1: models: vLLM is not installed here, so its settings are not checked"])  # fmt: skip
    with pytest.raises(ClusterError, match="vLLM is not installed"):
        preflight.installed_device(Config(models={}))


def this_process_as_the_head(command, _timeout_s):
    config, *secret_urls = shlex.split(command)[3:]
    review = preflight._review_this_node(Config.model_validate_json(config), secret_urls)
    return preflight._VERDICT + review.model_dump_json()


@pytest.mark.parametrize("unset", ["GUIDERAIL_REDIS_URL", "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"])
def test_a_head_node_names_the_variable_that_it_lacks(monkeypatch, unset):
    variables = {"GUIDERAIL_API_KEYS": "key", "GUIDERAIL_REDIS_URL": "redis://:hunter2@db"}
    for name, value in (SERVE_ENVIRONMENT | variables).items():
        monkeypatch.setenv(name, value)
    config = Config(models={}, redis_url=variables["GUIDERAIL_REDIS_URL"])
    head = SimpleNamespace(run_on_head=this_process_as_the_head)
    assert check_on_cluster(head, config) == "cpu"
    monkeypatch.delenv(unset)
    with pytest.raises(SettingError, match=rf"{unset}.*\(on the cluster\)"):
        check_on_cluster(head, config)


def test_a_head_node_without_guiderail_is_one_message():
    head = SimpleNamespace(run_on_head=lambda *_: "No module named 'guiderail'")
    with pytest.raises(ClusterError, match=r"could not check.*\nNo module named"):
        preflight.review_on_cluster(head, Config(models={}))


def test_version(run):
    import ray

    status, out, _ = run("", "--version")
    assert status == 0
    assert dict(map(str.split, out.splitlines())) == versions()
    assert list(versions()) == ["guiderail", "vllm", "ray", "xgrammar"]
    assert versions()["ray"] == ray.__version__
