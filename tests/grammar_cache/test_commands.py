import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from guiderail.cluster.commands.cache import app
from guiderail.cluster.errors import ClusterError
from guiderail.grammar_cache.records import Entry
from guiderail.grammar_cache.store import RedisStore
from guiderail.parsers.registry import load_family
from tests.support.cache_cases import LIMITS, regex, schema
from tests.support.model_files import smollm2_files


@pytest.fixture(autouse=True)
def no_local_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("GUIDERAIL_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("GUIDERAIL_REDIS_URL", raising=False)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_stats_and_clear_work_by_type(redis, monkeypatch):
    monkeypatch.setenv("GUIDERAIL_REDIS_URL", redis.url)
    redis.client.set("somebody else's", "value")
    store, kept = RedisStore(redis.url), schema({})
    for constraint in (regex("a"), regex("b"), kept):
        store.put(Entry(constraint.key("table"), constraint, LIMITS), b"form", 100)
        store.keep(constraint.key("table"), "table", 100)
        store.add_counts({(constraint.type, "hits"): 1000})

    (figures,) = json.loads(run("stats", "--json", "--type", "regex").output).values()
    assert (figures["entries"], figures["compiled_forms"], figures["hits"]) == (2, 2, 2000)
    assert "2,000" in run("stats").output

    assert run("clear", "--type", "regex").output == "regex: 2 removed\n"
    after = json.loads(run("stats", "--json").output)
    assert not any(after["regex"].values())
    assert (after["json_schema"]["entries"], after["json_schema"]["hits"]) == (1, 1000)
    assert store.most_used("table") == [kept.key("table")]

    run("clear")
    assert redis.keys() == ["somebody else's"]


def test_warm_stores_what_engines_then_take_in_and_reports_bad_lines(redis, tmp_path, new_loader):
    config, requests = tmp_path / "config.yaml", tmp_path / "requests.jsonl"
    models = {"small": {"source": str(smollm2_files())}}
    config.write_text(json.dumps({"models": models, "routes": {"route": {"small": 1}}}))
    chat = {"model": "small", "messages": [{"role": "user", "content": "Hello"}]}
    tool = {"type": "function", "function": {"name": "now"}}
    bodies = [
        chat | {"regex": "a+"},
        chat | {"regex": "a+"},
        chat | {"model": "route", "tools": [tool]},
        chat | {"ebnf": 'root ::= "a"'},
        chat,
        chat | {"model": "absent"},
        chat | {"regex": "(a"},
    ]
    requests.write_text("\n".join([*map(json.dumps, bodies), "", "{"]))

    types = ("--type", "regex", "--type", "full_assistant_ebnf")
    result = run("warm", requests, "--config", config, "--redis-url", redis.url, *types)
    assert result.output.startswith("2 compiled, 0 already stored, 3 failed; 2 without")
    lines = [failure.split(":")[1] for failure in str(result.exception).splitlines()]
    assert sorted(lines) == ["6", "7", "9"]
    table = load_family(str(smollm2_files())).vocabulary.table
    assert new_loader(redis.url, table).warm(10) == 2


def test_a_missing_redis_is_one_message_without_the_password(redis):
    redis.stop()
    for arguments, words in [
        ((), "No local cluster"),
        (("--redis-url", redis.url.replace("//", "//:sesame@")), "Cannot use Redis"),
        (("--redis-url", "sesame"), "not a redis://"),
    ]:
        error = run("stats", *arguments).exception
        assert isinstance(error, ClusterError)
        assert words in str(error)
        assert "sesame" not in str(error)


def test_the_commands_import_nothing_heavy():
    program = "import sys, guiderail.cluster.commands.cache; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"ray", "redis", "xgrammar", "pydantic", "tokenizers"} & set(modules)
