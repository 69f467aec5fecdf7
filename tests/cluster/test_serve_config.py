import copy
import re
import subprocess
import sys

import pytest
import yaml
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve._private.haproxy_templates import HAPROXY_CONFIG_TEMPLATE
from ray.serve.schema import ServeDeploySchema

from guiderail.cluster.commands.render import render_config
from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import ConfigError
from guiderail.cluster.loopback import loopback_environment
from guiderail.cluster.manifests.proxy import TEMPLATE_CHANGES
from guiderail.cluster.manifests.serve_config import SERVE_ENVIRONMENT, Site, serve_config
from guiderail.deployments.settings import FrontSettings
from tests.support.cluster import write_config

CONFIG = {
    "models": {"a": {"source": "org/a", "tool_grammar": "off"}, "b": {"source": "org/b"}},
    "routes": {"both": {"a": 90, "b": 10}},
}


def applications(values):
    config = Config.model_validate(values)
    schema = ServeDeploySchema.model_validate(serve_config(config, Site.remote(config, "gpu")))
    return {app.name: app for app in schema.applications}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def what_restarts_it(app):
    placement = [(d.ray_actor_options, d.placement_group_bundles) for d in app.deployments]
    return get_app_code_version(app), placement


def changed(path, value):
    values = parent = copy.deepcopy(CONFIG)
    *parents, last = path.split(".")
    for key in parents:
        parent = parent.setdefault(key, {})
    parent[last] = value
    return values


@pytest.mark.parametrize(
    ("path", "value", "restarted"),
    [
        ("routes.both.a", 50, []),
        ("models.c", {"source": "org/c"}, []),
        ("models.a.replicas", {"min": 0, "max": 9, "target_requests": 3}, []),
        ("models.a.max_queued", 1, []),
        ("models.a.drain_timeout_s", 9999, []),
        ("models.a.tool_grammar", "names", []),
        ("ingress.replicas", {"min": 2}, []),
        ("auth.keys_file", "/keys", []),
        ("models.a.source", "org/other", ["model-a"]),
        ("models.a.aliases", ["claude-*"], []),
        ("models.a.chat_template_kwargs", {"clear_thinking": False}, []),
        ("models.a.pin", {"small_files": "new", "weights": "same"}, ["model-a"]),
        ("models.a.env", {"NCCL_DEBUG": "INFO"}, ["model-a"]),
        ("models.b.tensor_parallel", 2, ["model-b"]),
        ("models.b.engine", {"max_model_len": 10}, ["model-b"]),
    ],
)
def test_a_change_restarts_only_what_it_must(path, value, restarted):
    before, after = applications(CONFIG), applications(changed(path, value))
    assert before != after
    assert [n for n in before if what_restarts_it(before[n]) != what_restarts_it(after[n])] == (
        restarted
    )


def test_serve_never_refuses_what_the_pool_has_room_for():
    model = {"source": "a/b", "max_queued": 10**6, "replicas": {"max": 3}}
    engine = applications({"models": {"m": model}})["model-m"].deployments[0]
    assert engine.max_ongoing_requests > 10**6 + 256
    assert engine.max_queued_requests >= 3 * (10**6 + 256)


@pytest.mark.parametrize(
    ("extra", "required"),
    [
        ({}, True),
        ({"http": {"host": "0.0.0.0"}}, True),
        ({"http": {"host": "localhost"}}, False),
        ({"auth": {"allow_anonymous": True}}, False),
    ],
)
def test_an_ingress_beyond_loopback_is_told_to_require_keys(tmp_path, extra, required):
    rendered = render_config(write_config(tmp_path, CONFIG | extra), as_ray_service=False)
    for deployment in yaml.safe_load(rendered)["applications"][0]["deployments"]:
        settings = FrontSettings.model_validate(deployment["user_config"])
        assert settings.keys_required is required
        assert settings.models["a"].tool_grammar == "off"


@pytest.mark.parametrize("as_ray_service", [False, True])
@pytest.mark.parametrize("url", ["redis://:hunter2@db/0", "unix:///r.sock?password=hunter2"])
def test_no_secret_or_local_setting_is_rendered(tmp_path, monkeypatch, capsys, url, as_ray_service):
    monkeypatch.setenv("GUIDERAIL_API_KEYS", "hunter2")
    path = write_config(tmp_path, CONFIG | {"redis_url": url, "responses_redis_url": url})
    rendered = render_config(path, as_ray_service=as_ray_service)
    assert "hunter2" not in rendered
    assert "GUIDERAIL_REDIS_URL" in capsys.readouterr().err
    local_only = set(loopback_environment(tmp_path)) - {*SERVE_ENVIRONMENT, "HOME", "HF_HOME"}
    assert [name for name in [*local_only, "127.0.0.1"] if name in rendered] == []


def test_a_redis_url_without_a_password_reaches_every_application():
    apps = applications(CONFIG | {"redis_url": "redis://db/1"})
    assert apps["model-a"].args["redis_url"] == "redis://db/1"
    assert apps["guiderail"].deployments[0].user_config["redis_url"] == "redis://db/1"


def test_a_models_env_reaches_its_replicas_alone():
    apps = applications(changed("models.a.env", {"NCCL_CUMEM_ENABLE": "1"}))
    a, b = (apps[name].deployments[0].ray_actor_options for name in ("model-a", "model-b"))
    assert (a.runtime_env, b.runtime_env) == ({"env_vars": {"NCCL_CUMEM_ENABLE": "1"}}, {})


def test_the_ingress_is_told_the_origins_and_the_redis_of_responses():
    extra = {"http": {"cors_origins": ["https://a.example"]}, "responses_redis_url": "redis://r/2"}
    told = FrontSettings(**applications(CONFIG | extra)["guiderail"].deployments[0].user_config)
    assert (*told.cors_origins, told.responses_redis_url) == ("https://a.example", "redis://r/2")


def test_the_responses_redis_is_rendered_unless_it_has_a_password(tmp_path, capsys):
    def rendered(url):
        path = write_config(tmp_path, CONFIG | {"responses_redis_url": url})
        return render_config(path, as_ray_service=False)

    assert "redis://stored:6379" in rendered("redis://stored:6379")
    assert "hunter2" not in rendered("redis://:hunter2@stored:6379")
    assert "set GUIDERAIL_RESPONSES_REDIS_URL on the nodes" in capsys.readouterr().err


def test_a_ray_service_cannot_listen_on_loopback(tmp_path):
    path = write_config(tmp_path, CONFIG | {"http": {"host": "127.0.0.1"}})
    with pytest.raises(ConfigError, match=r"http\.host"):
        render_config(path, as_ray_service=True)


def test_the_command_and_the_builders_import_nothing_heavy():
    script = """
import sys
import guiderail.cluster.commands.cli, guiderail.cluster.local.launcher
import guiderail.cluster.client.apply
import guiderail.cluster.commands.render, guiderail.cluster.client.status
assert "ray" not in sys.modules
from guiderail.cluster.manifests import applications
applications.front({})
applications.engine_pool({})
print(sorted({"vllm", "torch", "xgrammar", "transformers"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize("pattern", TEMPLATE_CHANGES)
def test_each_change_to_serves_proxy_finds_its_one_place(pattern):
    assert len(re.findall(pattern, HAPROXY_CONFIG_TEMPLATE)) == 1
