# ruff: noqa: E501
import codecs
import json

import pytest

from guiderail.alias_forms import check_models
from guiderail.cluster.config.cluster_config import LOCAL_CONFIG, errors_located_in, load_config
from guiderail.cluster.errors import ConfigError

CLEAN = """\
http:
  port: 8123
models:
  a:
    source: org/a
    tensor_parallel: 2
    tool_grammar: off
    speculative: {method: ngram, num_speculative_tokens: 4}
    engine: {max_model_len: 4096, gpu_memory_utilization: 0.5, enforce_eager: true}
  b:
    source: org/b
    tensor_parallel: 2
routes:
  assistant: {a: 90, b: 10}
"""
VALUES = {
    "http": {"port": 8123},
    "models": {
        "a": {
            "source": "org/a",
            "tensor_parallel": 2,
            "tool_grammar": "off",
            "speculative": {"method": "ngram", "num_speculative_tokens": 4},
            "engine": {"max_model_len": 4096, "gpu_memory_utilization": 0.5, "enforce_eager": True},
        },
        "b": {"source": "org/b", "tensor_parallel": 2},
    },
    "routes": {"assistant": {"a": 90, "b": 10}},
}


def all_quoted(value):
    if isinstance(value, dict):
        return {key: all_quoted(item) for key, item in value.items()}
    return value if isinstance(value, str) else json.dumps(value)


SAVED = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be without a mark": CLEAN.encode("utf-16-be"),
    "utf-16-le without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "trailing tabs": CLEAN.replace("\n", " \t\n").encode(),
    "no-break spaces": CLEAN.replace("  ", "\xa0 ").replace(": ", ":\xa0").encode(),
    "document marks": f"---\n{CLEAN}...\n".encode(),
    "yes": CLEAN.replace("true", "yes").encode(),
    "empty sections": (CLEAN + "auth:\nredis_url:\n").encode(),
    "json": json.dumps(VALUES, separators=(",", ":")).encode(),
    "json with tabs": json.dumps(VALUES, indent="\t").encode(),
    "quoted": json.dumps(all_quoted(VALUES)).encode(),
    "merged": (
        "x-shared: &shared {source: overridden, tensor_parallel: 2}\n"
        + CLEAN.replace("tensor_parallel: 2", "<<: *shared")
    ).encode(),
    "variables": CLEAN.replace("4096", "${LENGTH}")
    .replace("8123", "${UNSET_PORT:-8123}")
    .replace("org/b", '"${ORG}/b" # not ${UNSET_IN_A_COMMENT}')
    .encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "c.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_config(load, monkeypatch, form):
    monkeypatch.setenv("LENGTH", "4096")
    monkeypatch.setenv("ORG", "org")
    config = load(SAVED[form])
    assert config.model_dump(exclude_defaults=True) == VALUES
    assert type(config.models["a"].engine["max_model_len"]) is int


def test_names_and_revisions_that_look_like_numbers_stay_text(load):
    config = load(
        "models:\n  4.70:\n    source: a/b\n    node_labels: {generation: 010, spot: true}\n"
        "    engine: {revision: 1234e56}\nroutes: {model: {4.70: 1}}"
    )
    assert config.models["4.70"].node_labels == {"generation": "010", "spot": "true"}
    assert config.models["4.70"].engine == {"revision": "1234e56"}
    assert config.routes == {"model": {"4.70": 1}}


def test_aliases_origins_and_template_defaults_are_read_as_meant(load):
    config = load(
        "http: {cors_origins: [https://Chat.example.com/]}\nmodels:\n  m:\n    source: a/b\n"
        "    aliases: [claude-*, 4.70]\n    chat_template_kwargs: {clear_thinking: no}"
    )
    assert config.http.cors_origins == ["https://chat.example.com"]
    assert config.models["m"].aliases == ["claude-*", "4.70"]
    assert config.models["m"].chat_template_kwargs == {"clear_thinking": False}


def test_a_models_variables_are_text_as_written_and_its_flags_are_numbers(load):
    written = "{A: 1, B: 1.10, C: 010, D: true, E: False, F: 'true', G: off, H: , X_PER_TOKEN: 2}"
    env = load(f"models: {{m: {{source: a/b, env: {written}}}}}").models["m"].env
    assert list(env.values()) == ["1", "1.10", "010", "1", "0", "true", "off", "", "2"]


def test_a_variable_is_data_and_never_yaml(load, monkeypatch):
    monkeypatch.setenv("PASSWORD", "a: [b${C}")
    config = load("models: {m: {source: a/b, node_labels: {x: ${PASSWORD}, y: $${PASSWORD}}}}")
    assert config.models["m"].node_labels == {"x": "a: [b${C}", "y": "${PASSWORD}"}


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${SET:?why}", "s"),
        ("${EMPTY?why}", ""),
        ("${UNSET-x}", "x"),
        ("${EMPTY-x}", ""),
        ("${EMPTY:-x}", "x"),
        ("${UNSET:-${SET}/x}", "s/x"),
        ("${UNSET:-${EMPTY:-a, b}}", "a, b"),
        ("${SET:-${UNSET}}", "s"),
        ("${SET:+on}${EMPTY:+off}", "on"),
        ("$${UNSET:-${SET}}", "${UNSET:-${SET}}"),
    ],
)
def test_variables_expand_as_in_a_shell(load, monkeypatch, written, value):
    monkeypatch.setenv("SET", "s")
    monkeypatch.setenv("EMPTY", "")
    config = load("models: {m: {source: a/b, node_labels: {x: " + written + ", y: z}}}")
    assert config.models["m"].node_labels == {"x": value, "y": "z"}


def test_paths_start_at_home_or_at_the_config_file(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    (tmp_path / "weights/here").mkdir(parents=True)
    config = load(
        "auth: {keys_file: keys.txt}\nmodels:\n"
        "  a: {source: ~/m, speculative: {method: draft_model, model: ./draft}}\n"
        "  b: {source: weights/here}\n  c: {source: ../c}\n  d: {source: weights/on-the-hub}"
    )
    assert [model.source for model in config.models.values()] == [
        "/home/someone/m",
        f"{tmp_path}/weights/here",
        f"{tmp_path.parent}/c",
        "weights/on-the-hub",
    ]
    assert config.models["a"].speculative["model"] == f"{tmp_path}/draft"
    assert config.auth.keys_file == f"{tmp_path}/keys.txt"


MODEL = "models:\n  m:\n    source: a/b\n"
NAME_RULE = "a name is a letter or digit, then up to 99 more of those or of . _ : / @ + -"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "    tensor_paralel: 2", ":4: models.m.tensor_paralel: unknown key; did you mean `tensor_parallel`?"),
        (MODEL + "    replicas:\n      Max: 2", ":5: models.m.replicas.Max: unknown key; did you mean `max`?"),
        ("models:\n  m:\n    sorce: a/b", ":3: models.m.sorce: unknown key; did you mean `source`?"),
        (MODEL + "http: {zzz: 1}", ":4: http.zzz: unknown key; choose from host, port, cors_origins"),
        (MODEL + "rotes:", ":4: rotes: unknown key; did you mean `routes`?"),
        ("\nmodels:\n  m: {family: chatml}", ":3: models.m.source: is required"),
        (MODEL + "    source: c/d", ":4: models.m.source: repeats the key on line 3"),
        ('{"models": {},\n"models": {}}', ":2: models: repeats the key on line 1"),
        (MODEL + "    replicas: {min: 3, max: 2}", ":4: models.m.replicas: min (3) is above max (2)"),
        (MODEL + "    replicas: 2", ":4: models.m.replicas: should be a mapping of keys to values"),
        (MODEL + "    max_queued: -1", ":4: models.m.max_queued: should be greater than or equal to 0"),
        (MODEL + "    family: ${UNSET_FAMILY}", ":4: models.m.family: the environment variable UNSET_FAMILY is not set"),
        (MODEL + "routes:\n  r:\n    mm: 1", ":6: routes.r.mm: no such model; did you mean `m`?"),
        (MODEL + "routes:\n  r: {m: 0}", ":5: routes.r: needs a model with a weight above 0"),
        (MODEL + "routes:\n  m: {m: 1}", ":5: routes.m: a model already has this name"),
        (MODEL + "ingress: {replicas: {min: 0}}", ":4: ingress.replicas: min must be at least 1; only models scale to zero"),
        (MODEL + "http: {host: 10.0.0.1}", ":4: http.host: must be 127.0.0.1, or 0.0.0.0 for every interface"),
        (MODEL + "redis_url: :hunter2@db", ":4: redis_url: must be a redis://, rediss:// or unix:// URL"),
        (MODEL + "    engine: {hf_token: hunter2}", ":4: models.m.engine.hf_token: would show in Ray's dashboard and logs; set HF_TOKEN on the nodes instead"),
        ("models:\n  a/b: {source: x}\n  a--b: {source: x}", ":3: models.a--b: would share its Serve application with `a/b`"),
        (MODEL + "    aliases: claude-*", ":4: models.m.aliases: should be a list, such as [a, b]"),
        (MODEL + "    aliases: [r]\nroutes: {r: {m: 1}}", ":4: models.m.aliases: `r` already names `r`"),
        (MODEL + "http: {cors_origins: [example.com]}", ":4: http.cors_origins: `example.com` is not `*` or an origin such as https://example.com"),
        (MODEL + "responses_redis_url: db", ":4: responses_redis_url: must be a redis://, rediss:// or unix:// URL"),
        (MODEL + "    env: {HF_TOKEN: hunter2}", ":4: models.m.env.HF_TOKEN: would show in Ray's dashboard and logs; set it on the nodes instead"),
        (MODEL + "    env: {https_proxy: 'http://me:hunter2@proxy'}", ":4: models.m.env.https_proxy: would show in Ray's dashboard and logs; set it on the nodes instead"),
        (MODEL + "    env: {HF_TOKEN=hunter2}", ":4: models.m.env: write NAME: value, with only letters, digits and _ in the name"),
        (MODEL + "    env: {NCCL-DEBUG: INFO}", ":4: models.m.env.NCCL-DEBUG: write NAME: value, with only letters, digits and _ in the name"),
        (MODEL + "    env: [A=hunter2]", ":4: models.m.env: should be a mapping of keys to values"),
        (MODEL + "    env: {A: [hunter2]}", ":4: models.m.env.A: should be a valid string"),
        (MODEL + "    env: {CUDA_VISIBLE_DEVICES: 0}", ":4: models.m.env.CUDA_VISIBLE_DEVICES: cannot be set here: each node or worker has its own"),
        ("models:\n  a b: {source: x}", f":2: models.a b: {NAME_RULE}"),
        (MODEL + "routes:\n  a b: {m: 1}", f":5: routes.a b: {NAME_RULE}"),
        (MODEL + "    aliases: [a b]", f":4: models.m.aliases: `a b`: {NAME_RULE} *"),
        (MODEL + "    <<: 1", ":2: models.m: `<<` takes other mappings"),
        (MODEL + "    [a]: 1", ":2: models.m: a key must be a name"),
        (MODEL + "    max_queued: !!int many", ":4: models.m.max_queued: not a valid int"),
        ("models: \0", ": not YAML: unacceptable character #x0000: special characters are not allowed"),
        ("models: {}", ":1: models: needs at least one model"),
        ("models:\n\tm: {}", ":2: indent with spaces, not tabs"),
        (MODEL + "    family: !!python/name:os.system", ":4: models.m.family: the tag tag:yaml.org,2002:python/name:os.system is not supported"),
        ("models: &m\n  m: *m", ":2: models.m.m.m: too deep or too large; does an anchor contain itself?"),
        ("", ": expected settings, such as `models:`"),
        (b"models:\n  caf\xe9: {}", ":2: save the file as UTF-8"),
    ],
)  # fmt: skip
def test_a_fault_gives_its_file_line_and_key(load, tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert str(raised.value) == f"{tmp_path}/c.yaml{message}"


def test_a_file_that_cannot_be_read_is_one_message(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yaml: No such file"):
        load_config(tmp_path / "gone.yaml")


def test_a_syntax_error_does_not_quote_the_line(load):
    with pytest.raises(ConfigError, match=r"c\.yaml:4: ") as raised:
        load(MODEL + "redis_url: redis://:hunter2@db: x")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("family: glm4.7", r":4: models\.m\.family: no such family; did you mean `glm47`"),
        ("engine: {max_model_length: 1}", r":4: models\.m\.engine\.max_model_length: .*max_model_len"),
    ],
)  # fmt: skip
def test_later_checks_give_lines_too(load, tmp_path, line, message):
    config = load(f"{MODEL}    {line}")
    with pytest.raises(ConfigError, match=message), errors_located_in(tmp_path / "c.yaml"):
        check_models(config, "cpu")


def test_the_packaged_config_serves_smollm2():
    models = load_config(LOCAL_CONFIG).models
    assert {name: model.source for name, model in models.items()} == {
        "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"
    }
