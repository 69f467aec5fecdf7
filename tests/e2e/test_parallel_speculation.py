import json

import psutil
import pytest

from guiderail.deployments.settings import engine_app
from tests.support.checkpoints import tiny_glm
from tests.support.engines import ANSWERS, WEATHER
from tests.support.traffic import answer, body, function, in_parallel, loads, metric, wait_until

CALL = {"tools": [function("weather", WEATHER)], "tool_choice": "required"}
CONSTRAINTS = [CALL | {"parallel_tool_calls": False}, *({kind: ANSWERS[kind]} for kind in ANSWERS)]
REASONING = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 24}


@pytest.fixture(scope="module", autouse=True)
def parallel_model(cluster):
    original, config = cluster.config, cluster.config
    config["models"]["parallel"] = {
        "source": str(tiny_glm()),
        "tensor_parallel": 2,
        "speculative": {"method": "mtp", "num_speculative_tokens": 3},
    }
    cluster.apply(config)
    yield
    cluster.apply(original)


def greedy_tokens(cluster, model, constraint):
    request = body(model, temperature=0, max_tokens=200, logprobs=True, **constraint) | REASONING
    (choice,) = answer(cluster, request)["choices"]
    assert choice["finish_reason"] != "length", json.dumps(choice["message"])
    return [entry["bytes"] for entry in choice["logprobs"]["content"]]


@pytest.mark.slow
def test_tensor_parallel_mtp_gives_the_plain_greedy_tokens_under_every_constraint(cluster):
    plain, parallel = (
        in_parallel(lambda one: greedy_tokens(cluster, model, one), CONSTRAINTS)  # noqa: B023
        for model in ("tiny-glm", "parallel")
    )
    assert parallel == plain
    (load,) = loads(cluster, "parallel")
    assert 0 < load["accepted_tokens"] < load["drafted_tokens"]
    drafted = "guiderail_engine_drafted_tokens_total"
    wait_until(lambda: metric(cluster, drafted, model="parallel") == load["drafted_tokens"], 30)


@pytest.mark.slow
def test_a_replica_with_a_dead_worker_is_replaced(cluster):
    def replicas():
        return cluster.replicas(engine_app("parallel"), "Engine")

    (old,) = replicas()
    processes = psutil.Process(old["pid"]).children(recursive=True)
    workers = [process for process in processes if "Worker" in " ".join(process.cmdline())]
    assert len(workers) == 2

    workers[1].kill()

    wait_until(
        lambda: (ids := [one["replica_id"] for one in replicas()]) and old["replica_id"] not in ids
    )
    assert not psutil.wait_procs(processes, timeout=30)[1]
