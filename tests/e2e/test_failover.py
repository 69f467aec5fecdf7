import json
import signal
import time

import httpx
import jsonschema
import psutil
import pytest

from guiderail.deployments.ingress.routing.view import FRESH_S
from guiderail.deployments.settings import FRONT_APP, engine_app
from tests.support.traffic import (
    Stream,
    answer,
    body,
    endless,
    function,
    get,
    in_flight,
    loads,
    metric,
    numbered_list,
    post,
    steady_traffic,
    wait_until,
)

ROWS = numbered_list(120)
IN_ANSWER = {"json_schema": ROWS}
IN_CALL = {
    "tools": [function("log", ROWS)],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}


def running(cluster, app, deployment):
    replicas = cluster.replicas(app, deployment)
    return {one["replica_id"]: one["pid"] for one in replicas if one["state"] == "RUNNING"}


def engines(cluster, model="tiny-glm"):
    return running(cluster, engine_app(model), "Engine")


def engine_core(actor):
    (core,) = [child for child in actor.children() if "EngineCore" in " ".join(child.cmdline())]
    return core


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def is_up(load):
    return load["serving_since"] is not None


def constrained_streams(cluster, model="tiny-glm", count=8):
    streams = [
        Stream(cluster, body(model, f"List {number}.", max_tokens=4000, **fields))
        for number, fields in enumerate([IN_ANSWER, IN_CALL] * (count // 2))
    ]
    wait_until(lambda: all(len(stream.chunks) > 10 for stream in streams))
    return streams


def busiest(cluster, model="tiny-glm"):
    load = max(loads(cluster, model), key=lambda load: load["running"])
    assert load["running"], "the streams ended before the fault"
    return load["replica"], psutil.Process(engines(cluster, model)[load["replica"]])


def assert_all_fit(streams):
    for stream in streams:
        assert stream.finished().finish_reason in ("stop", "tool_calls")
        jsonschema.validate(json.loads(stream.arguments or stream.content), ROWS)


def wait_for_replacement(cluster, lost, model="tiny-glm", replicas=2):
    wait_until(lambda: lost not in (now := engines(cluster, model)) and len(now) == replicas)
    wait_until(lambda: get(cluster, "/health").status_code == 200)


@pytest.mark.parametrize("victim", ["engine core", pytest.param("actor", marks=pytest.mark.slow)])
def test_eight_constrained_streams_survive_a_sigkill(cluster, victim):
    resumes = metric(cluster, "guiderail_resumes_total", model="tiny-glm")
    streams = constrained_streams(cluster)
    replica, actor = busiest(cluster)
    core = engine_core(actor)

    (core if victim == "engine core" else actor).kill()

    assert_all_fit(streams)
    assert ": crashed" not in cluster.logs(), "a kill from outside must hold no turn back"
    wait_until(lambda: metric(cluster, "guiderail_resumes_total", model="tiny-glm") > resumes, 60)
    assert get(cluster, "/live").status_code == 200
    wait_for_replacement(cluster, replica)
    assert is_gone(core) and is_gone(actor)


def test_streams_leave_a_replica_that_falls_silent(cluster):
    streams = constrained_streams(cluster, count=4)
    _, actor = busiest(cluster)
    actor.send_signal(signal.SIGSTOP)
    try:
        assert_all_fit(streams)
    finally:
        if actor.is_running():
            actor.send_signal(signal.SIGCONT)
    wait_until(lambda: len(loads(cluster, "tiny-glm")) == 2)
    wait_until(lambda: in_flight(cluster, "tiny-glm") == 0)


@pytest.mark.slow
def test_with_one_replica_a_stream_waits_for_the_replacement_and_the_route_falls_back(cluster):
    streams = constrained_streams(cluster, "tiny-k3", count=2)
    replica, actor = busiest(cluster, "tiny-k3")

    engine_core(actor).kill()

    arms = {answer(cluster, body("assistant", user=f"caller-{n}"))["model"] for n in range(12)}
    assert arms == {"tiny-glm"}
    wait_until(lambda: get(cluster, "/health").status_code == 503, 60)
    assert get(cluster, "/live").status_code == 200
    fallbacks = {arm["model"]: arm["fallbacks"] for arm in get(cluster, "/status").json()["arms"]}
    assert fallbacks["tiny-k3"] > 0
    assert_all_fit(streams)
    wait_for_replacement(cluster, replica, "tiny-k3", replicas=1)


@pytest.mark.parametrize("deployment", ["Preprocessor", "GrammarService"])
def test_losing_a_front_replica_fails_no_request(cluster, deployment):
    def unseen_grammar(number):
        pattern = f"{deployment}{number}[a-z ]{{1,30}}"
        return Stream(cluster, body("tiny-glm", regex=pattern, max_tokens=60))

    pids = running(cluster, FRONT_APP, deployment).values()
    streams = [unseen_grammar(number) for number in range(4)]
    for pid in pids:
        psutil.Process(pid).kill()
    streams += [unseen_grammar(number) for number in range(4, 8)]
    for number, stream in enumerate(streams):
        assert stream.finished().content.startswith(f"{deployment}{number}")


def test_requests_and_health_need_no_controller(cluster):
    ours = cluster.processes()
    named = (p for p in psutil.process_iter(["cmdline"]) if p in ours and p.info["cmdline"])
    [controller] = [p for p in named if p.info["cmdline"][0].startswith("ray::ServeController")]
    controller.send_signal(signal.SIGSTOP)
    try:
        with steady_traffic(cluster, lambda: body("assistant", str(time.time()))) as answered:
            wait_until(lambda: answered and answered[-1] > answered[0] + FRESH_S + 1, 60)
        assert get(cluster, "/health").status_code == 200
    finally:
        controller.send_signal(signal.SIGCONT)


def test_a_client_that_stops_reading_loses_its_places(cluster):
    request = endless("tiny-glm", n=8, logprobs=True, top_logprobs=20, stream=True, max_tokens=8000)
    headers = {"Authorization": f"Bearer {cluster.api_key}", "x-request-id": "not-reading"}
    url = f"{cluster.url}/v1/chat/completions"
    with httpx.stream("POST", url, json=request, headers=headers, trust_env=False) as response:
        assert response.status_code == 200
        wait_until(lambda: in_flight(cluster, "tiny-glm") == 0)
        assert wait_until(lambda: cluster.record("not-reading"), 10)["outcome"] == "cancelled"


@pytest.mark.slow
def test_a_request_that_kills_engines_does_not_take_a_pool_of_two_down(cluster):
    original, config = cluster.config, cluster.config
    config["models"]["fragile"] = {
        "source": config["models"]["tiny-glm"]["source"],
        "replicas": {"min": 2},
        "engine": {"logits_processors": ["tests.support.probe_processor:Probe"]},
    }
    config["routes"]["risky"] = {"fragile": 1e9, "tiny-glm": 1}

    def both_up():
        return [is_up(load) for load in loads(cluster, "fragile")] == [True, True]

    cluster.apply(config)
    try:
        at_once = body("risky", custom_params={"crash": True})
        in_mid_stream = endless("fragile", custom_params={"crash": True, "after": 5})
        for fatal in (at_once, in_mid_stream):
            wait_until(both_up)
            before = engines(cluster, "fragile")
            failure = post(cluster, fatal)
            assert (failure.status_code, failure.json()["error"]["code"]) == (500, "engines_lost")
            assert failure.headers["x-should-retry"] == "false"
            (survivor,) = filter(is_up, loads(cluster, "fragile"))
            assert survivor["replica"] in before
            assert answer(cluster, body("fragile"))["choices"]

        wait_until(both_up)
        crashes = cluster.logs().count(": crashed")
        streams = constrained_streams(cluster, "fragile", count=2)
        engine_core(busiest(cluster, "fragile")[1]).terminate()
        assert_all_fit(streams)
        assert cluster.logs().count(": crashed") == crashes

        config["models"]["fragile"]["spare_replica"] = False
        cluster.apply(config)
        wait_until(both_up)
        assert post(cluster, in_mid_stream).json()["error"]["code"] == "engines_lost"
        assert not any(map(is_up, loads(cluster, "fragile")))
    finally:
        cluster.apply(original)
