"""The life of one small pool, in order: asleep, woken, overloaded, grown, and asleep again."""

import uuid

import pytest

from tests.support.traffic import (
    Stream,
    answer,
    body,
    endless,
    get,
    in_flight,
    in_parallel,
    loads,
    post,
    wait_until,
)

PLACES = 4  # max_num_seqs and max_queued


def with_sleepy(cluster, **changes):
    config = cluster.config
    config["models"]["sleepy"] |= changes
    return config


@pytest.fixture(scope="module", autouse=True)
def restored(cluster):
    original = cluster.config
    yield
    cluster.apply(original)


def test_a_sleeping_model_is_listed_and_a_request_that_waits_too_long_gets_503(cluster):
    assert loads(cluster, "sleepy") == []
    assert "sleepy" in [model["id"] for model in get(cluster, "/v1/models").json()["data"]]
    assert get(cluster, "/health").status_code == 200
    refusal = post(cluster, body("sleepy", stream=True))
    assert refusal.status_code == 503
    assert int(refusal.headers["Retry-After"]) > 0


def test_a_request_wakes_it(cluster):
    cluster.apply(with_sleepy(cluster, wake_timeout_s=240))
    assert answer(cluster, body("sleepy"))["model"] == "sleepy"


def test_overload_is_a_429_before_any_stream_starts(cluster):
    streams = [Stream(cluster, endless("sleepy")) for _ in range(PLACES)]
    wait_until(
        lambda: [(one["running"], one["queued"]) for one in loads(cluster, "sleepy")] == [(2, 2)]
    )

    for refusal in in_parallel(lambda _: post(cluster, body("sleepy", stream=True)), range(8)):
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "overloaded")
        assert int(refusal.headers["Retry-After"]) > 0
    assert answer(cluster, body("tiny-k3"))["choices"]

    for stream in streams:
        stream.leave()
    wait_until(lambda: in_flight(cluster, "sleepy") == 0, 30)


def test_a_request_for_more_places_than_the_pool_has_is_served_in_turn(cluster):
    # The other ingress may still hold a report from when the pool was full.
    wait_until(lambda: all(post(cluster, body("sleepy")).is_success for _ in range(4)), 30)
    served = answer(cluster, endless("sleepy", n=3 * PLACES, max_tokens=20))
    assert [choice["index"] for choice in served["choices"]] == list(range(3 * PLACES))
    assert served["usage"]["completion_tokens"] == 3 * PLACES * 20
    wait_until(lambda: in_flight(cluster, "sleepy") == 0, 5)


@pytest.mark.slow
def test_it_grows_with_its_queue(cluster):
    bounds = {"min": 0, "max": 2, "target_requests": 2, "upscale_delay_s": 1}
    cluster.apply(with_sleepy(cluster, replicas=bounds))
    streams = []

    def grown_under_load():
        streams[:] = [stream for stream in streams if stream.running]
        streams.extend(Stream(cluster, endless("sleepy")) for _ in range(PLACES - len(streams)))
        return len(cluster.replicas("model-sleepy", "Engine")) == 2

    wait_until(grown_under_load)
    for stream in streams:
        stream.leave()
    wait_until(lambda: len(loads(cluster, "sleepy")) == 2)


def new_conversation():
    return body("sleepy", f"{uuid.uuid4()} " + "tide " * 1500)


@pytest.mark.slow
def test_it_drains_the_replica_that_holds_least_though_serve_would_take_the_newest(cluster):
    def by_age():
        return sorted(loads(cluster, "sleepy"), key=lambda load: load["serving_since"])

    def newest_holds_more():
        oldest, newest = by_age()
        if not (holds_more := newest["resident_tokens"] > oldest["resident_tokens"]):
            answer(cluster, new_conversation())
        return holds_more

    wait_until(newest_holds_more)
    newest = by_age()[1]["replica"]
    cluster.apply(with_sleepy(cluster, replicas={"min": 0, "max": 1}))
    wait_until(lambda: len(loads(cluster, "sleepy")) == 1)
    assert by_age()[0]["replica"] == newest


@pytest.mark.slow
def test_it_grows_when_conversations_fill_its_cache_though_one_request_runs_at_a_time(cluster):
    bounds = {"min": 0, "max": 2, "target_requests": 1000, "upscale_delay_s": 1}
    cluster.apply(with_sleepy(cluster, replicas=bounds))

    def grown():
        request = new_conversation()
        answer(cluster, request)
        request["messages"] += [{"role": "assistant", "content": "Yes."}, *body("")["messages"]]
        answer(cluster, request)
        return len(cluster.replicas("model-sleepy", "Engine")) == 2

    wait_until(grown)
    fullest = max(loads(cluster, "sleepy"), key=lambda load: load["returning_tokens"])
    assert fullest["returning_tokens"] > 0.8 * fullest["kv_tokens"]


def test_it_goes_back_to_sleep(cluster):
    cluster.apply(with_sleepy(cluster, replicas={"min": 0, "max": 2, "downscale_delay_s": 1}))
    wait_until(lambda: cluster.replicas("model-sleepy", "Engine") == [])
