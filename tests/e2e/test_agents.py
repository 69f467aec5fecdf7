"""Claude Code, Codex and opencode on the cluster, set up by `guiderail connect` alone."""

import tempfile
from itertools import pairwise
from pathlib import Path

import httpx
import pytest
from PIL import Image

from tests.support.agents import AGENTS
from tests.support.scripted_model import ANSWER, CONTEXT, SUMMARY, ScriptedModel, long_checkpoint

CHAPTERS = 26
"""Of 2,600 tokens each, since Codex cuts a longer one. Together they do not fit the context."""


@pytest.fixture(scope="module", params=["glm47", pytest.param("kimi_k3", marks=pytest.mark.slow)])
def model(request, cluster):
    model = ScriptedModel(request.param, long_checkpoint(request.param))
    original, config = cluster.config, cluster.config
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        config["models"]["scripted"] = model.serve(Path(folder, "socket"))
        cluster.apply(config)
        yield model
        cluster.apply(original)
        model.server.shutdown()


def connected(name, cluster, home, believed_context=CONTEXT):
    settings = cluster.cli("connect", name, "--model", "scripted").stdout
    assert str(CONTEXT) in settings and cluster.api_key not in settings
    settings = settings.replace(str(CONTEXT), str(believed_context))
    agent = AGENTS[name](home, httpx.URL(cluster.url).port, cluster.api_key, settings)
    Image.new("RGB", (40, 40), "red").save(agent.folder / "picture.png")
    return agent


@pytest.mark.parametrize("name", AGENTS)
def test_a_tool_loop_reads_a_file_and_an_image_and_only_grows(name, model, cluster, tmp_path):
    agent = connected(name, cluster, tmp_path)
    (agent.folder / "note.txt").write_text("High water is at noon.\n")
    calls = [agent.read(agent.folder / file) for file in ("note.txt", "picture.png")]
    model.play(calls, agent.asks_for_summary)

    assert ANSWER in agent.say("Look.")
    assert ANSWER in agent.say("And now?", go_on=True)

    first, after_file, after_image, _ = model.turns
    assert "High water is at noon." in after_file.text.removeprefix(first.text)
    assert "image that was here is left out" in after_image.text.removeprefix(after_file.text)
    for earlier, later in pairwise(model.turns):
        so_far = earlier.prompt + earlier.written
        assert later.prompt[: len(so_far)] == so_far


@pytest.mark.slow
@pytest.mark.parametrize("believed_context", [CONTEXT, 1_000_000], ids=["told", "overflowing"])
@pytest.mark.parametrize("name", AGENTS)
def test_it_runs_past_the_context_compacts_and_goes_on(
    name, believed_context, model, cluster, tmp_path
):
    agent = connected(name, cluster, tmp_path, believed_context)
    chapters = [agent.folder / f"chapter{number}.txt" for number in range(CHAPTERS)]
    for path in chapters:
        path.write_text(f"Start of {path.stem}.\n" + ("the sea is up " * 25 + "\n") * 26)
    model.play(map(agent.read, [agent.folder / "picture.png", *chapters]), agent.asks_for_summary)

    assert ANSWER in agent.say("Read the book.")

    assert model.calls == []
    assert any(turn.is_summary for turn in model.turns)
    last = model.turns[-1].text
    assert SUMMARY in last and "Start of chapter0." not in last
    assert any(f"Start of {chapters[-1].stem}." in turn.text for turn in model.turns)


def test_connect_says_what_is_wrong(cluster):
    def refusal(*arguments):
        result = cluster.cli("connect", "codex", *arguments, check=False)
        assert (result.returncode, result.stdout) == (1, "")
        return result.stderr

    assert "No model is named 'nope'. Served: " in refusal("--model", "nope")
    assert "set GUIDERAIL_API_KEY" in refusal("--url", f"{cluster.url}/v1")
