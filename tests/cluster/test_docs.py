"""What the manual names exists, and its commands work. tests/e2e runs those that need a cluster."""

import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import get_args

import pytest
import typer
from pydantic import BaseModel

from guiderail import limits
from guiderail.cluster.commands.cli import app
from guiderail.cluster.config.cluster_config import Config, load_config
from guiderail.deployments.engine.vllm_fields import engine_fields
from guiderail.deployments.settings import (
    Guard,
    Handoff,
    ModelSettings,
    Pin,
    Replicas,
    TenantSettings,
)
from tests.support import manual
from tests.support.cluster import GUIDERAIL, environment
from tests.support.manual import PAGES, ROOT
from tests.support.replayed_api import ReplayedApi

COMMAND = typer.main.get_command(app)
each_page = pytest.mark.parametrize("page", PAGES)


def quoted(text):
    return re.findall(r"`([^`\n]+)`", re.sub(r"(?ms)^```.*?^```", "", text))


def in_column(page, index):
    """What is quoted in one column of the page's tables, without their headings."""
    rows = re.findall(r"^\|(.*)\|\n(?!\|---)", manual.text(page), re.MULTILINE)
    return quoted("\n".join(row.split("|")[index] for row in rows))


def keys(settings, prefix=""):
    for name, field in settings.model_fields.items():
        kind = (get_args(field.annotation) or [field.annotation])[0]
        if isinstance(kind, type(BaseModel)) and kind not in (Replicas, Pin, Handoff):
            yield from keys(kind, f"{prefix}{name}.")
        else:
            yield prefix + name


def subcommands(command, words=("guiderail",)):
    yield words, command
    for name, child in getattr(command, "commands", {}).items():
        yield from subcommands(child, (*words, name))


SECTIONS = Config, ModelSettings, Replicas, TenantSettings, Guard
KEYS = {key for section in SECTIONS for key in keys(section)} - {"pin", "handoff"}  # ours to set


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", manual.text(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_page_is_in_the_readme_and_the_source_names_no_other():
    assert {*re.findall(r"docs/([\w-]+)\.md", manual.text("README")), "README"} == PAGES.keys()
    for folder in ("guiderail", "benchmarks", "configs", "monitoring", "tests"):
        for path in (*ROOT.glob(f"{folder}/**/*.py"), *ROOT.glob(f"{folder}/*.yaml")):
            assert set(re.findall(r"docs/([\w-]+)\.md", path.read_text())) <= PAGES.keys(), path


@each_page
def test_paths_exist(page):
    starts = [ROOT, ROOT / "guiderail", ROOT / "guiderail/deployments"]
    folders = {path.name for start in starts for path in start.glob("[a-z]*/")}
    words = " ".join([*quoted(manual.text(page)), *manual.commands(page)]).split()
    paths = [word for word in words if "/" in word and word.partition("/")[0] in folders]
    assert [path for path in paths if not any((start / path).exists() for start in starts)] == []


def test_the_way_of_a_request_visits_no_file_twice():
    files = [name for name in in_column("internals", 1) if name.endswith(".py")]
    assert len(set(files)) == len(files) > 10


@each_page
def test_commands_flags_and_targets_exist(page):
    shown = "\n".join([*quoted(manual.text(page)), *manual.commands(page)])
    known = dict(subcommands(COMMAND))
    for line in re.findall(r"(?m)(?:^|\| )\s*(guiderail .*)", shown):
        words = shlex.split(re.sub(r"[][]", "", line), comments=True)
        name = max((name for name in known if name == tuple(words[: len(name)])), key=len)
        flags = {flag for parameter in known[name].params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= flags, line
        assert not hasattr(known[name], "commands") or words[len(name)] in flags, line
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"\bmake ([\w-]+)", shown)) <= set(targets)


def test_every_command_is_listed():
    listed = in_column("commands", 0)
    for words, _ in subcommands(COMMAND):
        assert any(line.startswith(" ".join(words)) for line in listed), words


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("gpus", "model-kimi-k3"),
        ("kubernetes", ""),
        ("from-vllm", "No faults."),
        ("models", '"content":"Hello."'),
    ],
)
def test_commands_that_need_no_cluster_run(page, printed, tmp_path):
    path = os.pathsep.join([str(Path(GUIDERAIL).parent), os.environ["PATH"]])
    variables = environment(tmp_path / "state") | {"PATH": path, "HF_HUB_OFFLINE": "1"}
    assert printed in manual.run_commands(page, tmp_path, variables).replace('": "', '":"')
    if page == "kubernetes":
        rendered = (ROOT / "k8s/overlays/glm-4.7/rayservice.yaml").read_text()
        assert (tmp_path / "rayservice.yaml").read_text() == rendered


def test_every_shell_block_is_shell():
    script = "\n".join(block for page in PAGES for block in manual.blocks(page, "sh"))
    subprocess.run(["bash", "-n", "-c", script], check=True)


def test_the_reference_lists_every_key_and_no_other():
    listed = {name for name in in_column("configuration", 0) if name.islower()}
    assert {name for name in listed if not name.startswith("engine.")} == KEYS


@each_page
def test_dotted_keys_exist(page):
    known = KEYS | {f"engine.{name}" for name in engine_fields()}
    known |= {f"replicas.{name}" for name in keys(Replicas)}
    sections = {key.partition(".")[0] for key in known if "." in key}
    dotted = [name for name in quoted(manual.text(page)) if re.fullmatch(r"\w+\.\w+", name)]
    assert {name for name in dotted if name.partition(".")[0] in sections} <= known


@each_page
def test_whole_configs_load(page, tmp_path):
    for block in manual.blocks(page, "yaml"):
        if "models:" in block:
            (tmp_path / "example.yaml").write_text(block)
            assert load_config(tmp_path / "example.yaml").models


def test_each_flag_is_vllms_and_leads_to_a_key():
    from importlib.util import find_spec

    vllm = Path(find_spec("vllm").origin).parent
    source = "".join(path.read_text() for path in vllm.glob("entrypoints/**/cli_args.py"))
    known = {*engine_fields(), *re.findall(r"^    (\w+): ", source, re.MULTILINE)}
    assert {flag[2:].replace("-", "_") for flag in in_column("from-vllm", 0)} <= known
    assert set(in_column("from-vllm", 1)) <= KEYS


def test_the_reference_lists_every_route_and_no_other():
    served = {
        f"{method} {route.path.replace(':path', '')}"
        for route in ReplayedApi().app.routes
        for method in route.methods - {"HEAD"}
    }
    assert {name for name in in_column("api", 0) if " /" in name} == served


def test_every_limit_is_stated():
    page = manual.text("limits").replace(",", "")
    stated = {
        int(number) * {"": 1, " MiB": limits.MIB, " million": 10**6}[unit]
        for number, unit in re.findall(r"(\d+)( MiB| million|)", page)
    }
    values = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert [name for name, value in values.items() if value not in {*stated, limits.MIB}] == []


def test_every_alert_has_advice():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "monitoring/alerts.yaml").read_text())
    assert sorted(in_column("operations", 0)) == sorted(alerts)
