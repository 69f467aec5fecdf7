"""A model with `prefill` and `kv_tiers` in a real cluster, through its API. The tests run in order.

Each asks the same question under a new salt, and must get what the decoder alone first answered.
"""

import json
import uuid

import jsonschema
import psutil
import pytest

from guiderail.deployments.ingress.routing.handover import OUTCOMES
from guiderail.deployments.settings import engine_app, prefill_pool
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster
from tests.support.prefill import frozen
from tests.support.traffic import (
    Stream,
    answer,
    body,
    function,
    get,
    in_parallel,
    loads,
    metric,
    numbered_list,
    steady_traffic,
    wait_until,
)

pytestmark = pytest.mark.slow

LEAST, PREFILLERS = 600, prefill_pool("glm")
TEXT = " ".join(f"Row {number} is {'high' if number % 3 else 'low'}." for number in range(150))
ROWS = numbered_list(120)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = {"directory": str(tmp_path_factory.mktemp("kv")), "directory_gb": 1}
    model = {
        "source": str(tiny_glm()),
        "speculative": {"method": "mtp", "num_speculative_tokens": 1},
        "grammar_drafts": True,
        "engine": {"kv_cache_memory_bytes": 120 << 20},
        "kv_tiers": {"host_memory_gb": 0.1} | directory,
        "prefill": {"min_new_tokens": 10**6, "max_queued": 0, "engine": {"max_num_seqs": 2}},
    }
    with running_cluster({"models": {"glm": model}}, tmp_path_factory.mktemp("up")) as started:
        yield started


@pytest.fixture(scope="module", autouse=True)
def alone(cluster):
    """The decoder's own answer, from before any turn goes to a prefiller."""
    served = answer(cluster, question())
    assert transferred(cluster) == 0 and served["usage"]["prompt_tokens"] > LEAST
    change(cluster, min_new_tokens=LEAST)
    return served


def change(cluster, **keys):
    config = cluster.config
    config["models"]["glm"]["prefill"] |= keys
    cluster.apply(config)


def question(text=TEXT, **fields):
    own = {"temperature": 0, "logprobs": True, "cache_salt": uuid.uuid4().hex, "ignore_eos": True}
    return body("glm", text, **own | fields)


def assert_same(served, alone):
    def logprobs(choice):
        tokens = enumerate(choice["logprobs"]["content"])
        return {(at, one["token"]): one["logprob"] for at, one in tokens}

    for choice in served["choices"]:
        assert logprobs(choice) == pytest.approx(logprobs(alone["choices"][0]), abs=1e-4)


def transferred(cluster):
    return sum(load["prompt_tokens"]["transferred"] for load in loads(cluster, "glm"))


def is_transferred(cluster, alone, **fields):
    before = transferred(cluster)
    assert_same(answer(cluster, question(**fields)), alone)
    read = transferred(cluster) - before
    assert read in (0, alone["usage"]["prompt_tokens"])
    return bool(read)


def prefills(cluster, *outcomes):
    return sum(metric(cluster, "guiderail_prefills_total", outcome=one) for one in outcomes)


def actor_and_core(cluster, pool):
    [replica] = cluster.replicas(engine_app(pool), "Engine")
    actor = psutil.Process(replica["pid"])
    [core] = [child for child in actor.children() if "EngineCore" in " ".join(child.cmdline())]
    return actor, core


def test_a_long_turn_is_transferred_and_neither_a_short_one_nor_its_next(cluster, alone):
    request = question()
    assert_same(answer(cluster, request), alone)
    request["messages"] += [{"role": "assistant", "content": "Yes."}, *body("")["messages"]]
    answer(cluster, request)
    answer(cluster, question("Short."))

    tokens, models = alone["usage"]["prompt_tokens"], cluster.status()["models"]
    assert models["glm"]["prompt_tokens"]["transferred"] == tokens
    assert models[PREFILLERS]["prompt_tokens"]["computed"] == tokens
    assert PREFILLERS in cluster.cli("status").stdout
    assert "missing_prefill_pools" not in get(cluster, "/health").json()
    assert [model["id"] for model in get(cluster, "/v1/models").json()["data"]] == ["glm"]
    wait_until(lambda: prefills(cluster, "leased") == prefills(cluster, *OUTCOMES) == 1, 60)


def test_choices_share_one_transfer(cluster, alone):
    computed = loads(cluster, "glm")[0]["prompt_tokens"]["computed"]
    assert is_transferred(cluster, alone, n=3)
    assert loads(cluster, "glm")[0]["prompt_tokens"]["computed"] - computed < LEAST


def test_nothing_listens_beyond_loopback(cluster):
    sockets = [one for process in cluster.processes() for one in process.net_connections()]
    listening = {one.laddr.ip for one in sockets if one.status == "LISTEN"}
    assert {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}


def test_turns_beyond_the_prefillers_places_stay_with_the_decoder(cluster, alone):
    before = transferred(cluster)
    for served in in_parallel(lambda _: answer(cluster, question()), range(8)):
        assert_same(served, alone)
    assert 2 <= (transferred(cluster) - before) / alone["usage"]["prompt_tokens"] < 8
    wait_until(lambda: prefills(cluster, "full"), 60)


@pytest.mark.parametrize("part", [0, 1], ids=["replica", "engine"])
def test_a_frozen_prefiller_leaves_the_work_to_the_decoder(cluster, alone, part):
    lost, before = prefills(cluster, "lost"), transferred(cluster)
    with frozen(actor_and_core(cluster, PREFILLERS)[part]):
        for _ in range(2):
            assert_same(answer(cluster, question()), alone)
    assert transferred(cluster) == before
    wait_until(lambda: is_transferred(cluster, alone))
    wait_until(lambda: prefills(cluster, "lost") > lost, 60)
    assert prefills(cluster, "lost", "slow") == lost + 1, "the second turn did not wait"


def test_a_call_is_resumed_on_transferred_kv(cluster):
    call = {"tools": [function("log", ROWS)], "tool_choice": "required"}
    request = body("glm", TEXT, max_tokens=4000, temperature=0, parallel_tool_calls=False, **call)
    _, core = actor_and_core(cluster, "glm")
    stream = Stream(cluster, request)
    wait_until(lambda: len(stream.chunks) > 10)
    core.kill()

    jsonschema.validate(json.loads(stream.finished().arguments), ROWS)
    assert transferred(cluster) > stream.chunks[-1]["usage"]["prompt_tokens"]
    assert Stream(cluster, request).finished().arguments == stream.arguments


def test_a_dead_prefill_pool_does_not_take_the_model_down_and_comes_back(cluster, alone):
    actor_and_core(cluster, PREFILLERS)[1].kill()
    assert not is_transferred(cluster, alone)
    wait_until(lambda: get(cluster, "/health").json().get("missing_prefill_pools") == ["glm"])
    assert get(cluster, "/health").status_code == 200
    assert not is_transferred(cluster, alone)
    wait_until(lambda: loads(cluster, PREFILLERS))
    wait_until(lambda: is_transferred(cluster, alone))


def test_the_pool_scales_by_itself(cluster, alone):
    def replicas(pool):
        return len(cluster.replicas(engine_app(pool), "Engine"))

    change(cluster, replicas={"min": 0, "max": 1, "downscale_delay_s": 1})
    wait_until(lambda: replicas(PREFILLERS) == 0)
    change(cluster, replicas={"min": 0, "max": 2, "target_requests": 1, "upscale_delay_s": 1})
    assert not is_transferred(cluster, alone)
    wait_until(lambda: loads(cluster, PREFILLERS))
    wait_until(lambda: is_transferred(cluster, alone))

    with steady_traffic(cluster, lambda: question(TEXT * 4, max_tokens=1), clients=2, pause_s=0):
        wait_until(lambda: replicas(PREFILLERS) == 2, 90)
    assert replicas("glm") == 1
