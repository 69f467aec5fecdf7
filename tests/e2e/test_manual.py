"""The guides' commands, word for word, against the cluster."""

import json
import os
import re
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import manual
from tests.support.cluster import GUIDERAIL, environment
from tests.support.traffic import answer, body, wait_until

ADDRESS = "127.0.0.1:8000"


@pytest.fixture
def run(cluster, tmp_path):
    """curl's own settings lead it from the guides' address to this cluster, with its key."""
    settings = {
        "connect-to": f"{ADDRESS}:127.0.0.1:{httpx.URL(cluster.url).port}",
        "header": f"x-api-key: {cluster.api_key}",
        "noproxy": "*",
    }
    lines = [f'{name} = "{value}"' for name, value in settings.items()]
    (tmp_path / ".curlrc").write_text("\n".join([*lines, "fail", "silent", "show-error"]))
    (tmp_path / "cluster.yaml").write_text(json.dumps(cluster.config))
    variables = environment(cluster.state_dir) | {
        "CURL_HOME": str(tmp_path),
        "GUIDERAIL_API_KEY": cluster.api_key,
        "PATH": os.pathsep.join([str(Path(GUIDERAIL).parent), os.environ["PATH"]]),
    }
    return lambda page: manual.run_commands(page, tmp_path, variables)


def test_the_readme_prints_what_it_says(cluster, capsys):
    (code,) = manual.blocks("README", "python")
    exec(code.replace(f"http://{ADDRESS}", cluster.url).replace("none", cluster.api_key), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_first_run(run):
    output = run("first-run")
    assert re.search(r'"content":"At \d\d:\d\d"', output)
    assert "tiny-glm is removed" in output


def test_connecting_agents(cluster, run, tmp_path):
    assert f'base_url = "{cluster.url}/v1"' in run("agents")
    assert f"ANTHROPIC_BASE_URL={cluster.url}\n" in (tmp_path / "guiderail.env").read_text()
    assert json.loads((tmp_path / "opencode.json").read_text())["model"] == "guiderail/smollm2"


def test_operating(run):
    output = run("operations")
    assert '"status":"ok"' in output
    assert "Nothing to change." in output
    assert re.search(r"(?m)^Score .*0\.8 \(", output)
    assert re.search(r"(?m)^decode .*\|", output)


def test_the_reference_lists_every_metric_and_no_other(cluster):
    rows = re.findall(r"^\| (`.*) \| (.*) \|$", manual.text("metrics"), re.MULTILINE)
    listed = {
        f"ray_guiderail_{name}": set(re.findall(r"`(\w+)`", labels))
        for names, labels in rows
        for name in re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", names))
    }

    def exported():
        families = text_string_to_metric_families(cluster.metrics())
        return {
            re.sub("_(bucket|count|sum)$", "", sample.name): set(sample.labels)
            for family in families
            for sample in family.samples
            if sample.name.startswith("ray_guiderail_")
        }

    answer(cluster, body("tiny-glm", regex="[0-9]+", tools=[{"type": "web_search"}]))
    try:
        wait_until(lambda: listed.keys() <= exported().keys(), 40)
    finally:
        found = exported()
        assert found.keys() == listed.keys()
    assert [name for name in listed if not listed[name] <= found[name]] == []
