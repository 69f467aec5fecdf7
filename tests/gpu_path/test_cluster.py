"""A call to SWE-agent's tools through a whole cluster, with grammar drafts beside MTP."""

import json

import psutil
import pytest

from guiderail.deployments.settings import engine_app
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster
from tests.support.engines import DEVICE, PROBE
from tests.support.grammars import call_text
from tests.support.model_files import family_of
from tests.support.shared import shared_path
from tests.support.traffic import Stream, answer, body, loads, wait_until

pytestmark = pytest.mark.slow

VIEW = {"command": "view", "path": "/repo"}
CREATE = {"command": "create", "path": "/repo/tides.txt", "file_text": "High water at six. " * 4}


@pytest.fixture(scope="module")
def forced():
    lines = shared_path("corpus/toolsets.jsonl").read_text().splitlines()
    (tools,) = [one["tools"] for one in map(json.loads, lines) if one["id"] == "swe-agent-small"]
    return body("glm", tools=tools, tool_choice="required", temperature=0, max_tokens=200)


@pytest.fixture(scope="module")
def cluster(forced):
    model = {
        "source": str(tiny_glm()),
        # With a single GPU, the stream waits for the replacement.
        "replicas": {"min": 2 if DEVICE == "cpu" else 1},
        "grammar_drafts": True,
        "stall_timeout_s": 600,  # interpreted kernels are slow
        "speculative": {"method": "mtp"},
        "engine": {"logits_processors": [PROBE], "max_num_seqs": 4},
    }
    with running_cluster({"device": DEVICE, "models": {"glm": model}}) as started:
        yield started


def scripted(cluster, forced, arguments):
    text = call_text("glm47", "str_replace_editor", arguments.items()) + "<|observation|>"
    script = family_of(tiny_glm()).vocabulary.encode_markup(text)
    start = answer(cluster, forced | {"max_tokens": 1})["usage"]["prompt_tokens"]
    return forced | {"custom_params": {"say": script, "from": start}}, len(script)


def test_a_streamed_call_takes_at_most_six_steps_for_ten_tokens(cluster, forced):
    def steps():
        return sum(load["steps"] for load in loads(cluster, "glm"))

    request, tokens = scripted(cluster, forced, VIEW)
    before = steps()
    stream = Stream(cluster, request).finished()
    assert (json.loads(stream.arguments), stream.finish_reason) == (VIEW, "tool_calls")
    print(f"{tokens} tokens in {steps() - before} steps")
    assert 0 < steps() - before <= 0.6 * tokens


def test_a_call_arrives_whole_when_its_engine_is_killed_inside_it(cluster, forced):
    request, _ = scripted(cluster, forced, CREATE)
    pids = {one["replica_id"]: one["pid"] for one in cluster.replicas(engine_app("glm"), "Engine")}
    stream = Stream(cluster, request)
    wait_until(lambda: stream.arguments)
    (busy,) = [load["replica"] for load in loads(cluster, "glm") if load["running"]]
    children = psutil.Process(pids[busy]).children()
    (core,) = [child for child in children if "EngineCore" in " ".join(child.cmdline())]
    core.kill()
    assert stream.running and stream.arguments.count("High water") < 4
    assert json.loads(stream.finished().arguments) == CREATE
