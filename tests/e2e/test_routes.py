import uuid

from guiderail.deployments.ingress.routing.arms import order_arms
from tests.support.traffic import (
    answer,
    body,
    function,
    get,
    in_parallel,
    loads,
    metric,
    post,
    wait_until,
)

EVEN = {"tiny-glm": 50, "tiny-k3": 50}
CALLERS = [f"caller-{number}" for number in range(12)]


def arm_row(cluster, model):
    arms = get(cluster, "/status").json()["arms"]
    return next(arm for arm in arms if (arm["route"], arm["model"]) == ("assistant", model))


def test_a_caller_stays_on_one_arm_at_every_ingress_replica(cluster):
    def arm(caller):
        response = post(cluster, body("assistant", str(uuid.uuid4()), user=caller))
        assert response.headers["x-guiderail-arm"] == response.json()["model"]
        return response.json()["model"]

    expected = [order_arms("assistant", EVEN, caller)[0] for caller in CALLERS]
    assert set(expected) == set(EVEN)
    assert in_parallel(arm, CALLERS * 3) == expected * 3


def test_a_session_header_outranks_the_user(cluster):
    def arm(caller):
        return answer(cluster, body("assistant", user="one"), {"x-session-id": caller})["model"]

    assert in_parallel(arm, CALLERS) == [order_arms("assistant", EVEN, one)[0] for one in CALLERS]


def test_conversations_that_open_alike_split_by_an_agents_header_or_cache_key(cluster):
    def arms(name):
        by_header = answer(cluster, body("assistant", prompt_cache_key="one"), {"session-id": name})
        by_key = answer(cluster, body("assistant", prompt_cache_key=name))
        by_user = answer(cluster, body("assistant", user=name), {"session-id": "one"})
        return {by_header["model"], by_key["model"], by_user["model"]}

    assert in_parallel(arms, CALLERS) == [{order_arms("assistant", EVEN, n)[0]} for n in CALLERS]


def test_an_anonymous_conversation_keeps_its_arm_as_it_grows(cluster):
    def arms(opening):
        request = body("assistant", opening)
        first = answer(cluster, request)["model"]
        request["messages"] += [{"role": "assistant", "content": "Yes."}, *body("")["messages"]]
        return first, answer(cluster, request)["model"]

    assert set(in_parallel(arms, CALLERS)) == {(model, model) for model in EVEN}


def test_a_header_pins_an_arm(cluster):
    for model in EVEN:
        assert answer(cluster, body("assistant"), {"x-guiderail-arm": model})["model"] == model
    refusal = post(cluster, body("assistant"), {"x-guiderail-arm": "smollm2"})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "x-guiderail-arm")


def test_each_arm_counts_its_requests_and_the_calls_that_fit(cluster):
    before = arm_row(cluster, "tiny-glm")
    twice = {"type": "array", "items": {"const": "a"}, "minItems": 2, "maxItems": 2}
    for pair, fits in ((twice, True), (twice | {"uniqueItems": True}, False)):
        tool = function("count", {"properties": {"pair": pair}, "required": ["pair"]})
        request = body("assistant", tools=[tool], tool_choice="required", max_tokens=100)
        request["parallel_tool_calls"] = False
        (choice,) = answer(cluster, request, {"x-guiderail-arm": "tiny-glm"})["choices"]
        assert bool(choice.get("schema_misfits")) != fits
    after = arm_row(cluster, "tiny-glm")
    assert (after["requests"], after["calls"]) == (before["requests"] + 2, before["calls"] + 2)
    fitted_before = (before["fitting_share"] or 0) * before["calls"]
    assert round(after["fitting_share"] * after["calls"] - fitted_before) == 1
    assert after["first_token_s"] > 0 and after["tokens_per_s"] > 0


def test_turns_of_a_conversation_find_their_prefix_in_the_replicas_cache(cluster):
    replicas = {load["replica"] for load in loads(cluster, "tiny-glm")}
    assert len(replicas) == 2
    for _ in range(8):
        request = body("tiny-glm", f"{uuid.uuid4()} " + "tide " * 300)
        first = post(cluster, request)
        assert first.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        request["messages"] += [{"role": "assistant", "content": "Yes."}, *body("")["messages"]]
        second = post(cluster, request)
        assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256
        assert first.headers["x-guiderail-replica"] == second.headers["x-guiderail-replica"]
        assert first.headers["x-guiderail-replica"] in replicas


def test_an_alias_is_served_and_counted_under_its_models_name(cluster):
    original, config = cluster.config, cluster.config
    config["models"]["tiny-k3"]["aliases"] = ["claude-*"]
    cluster.apply(config)
    labels = {"route": "tiny-k3", "constraint": "ebnf"}
    before = metric(cluster, "guiderail_requests_total", **labels)
    try:
        assert answer(cluster, body("claude-sonnet", ebnf='root ::= "a"'))["model"] == "tiny-k3"
        assert post(cluster, body("claude")).status_code == 404
    finally:
        cluster.apply(original)
    wait_until(lambda: metric(cluster, "guiderail_requests_total", **labels) > before, 40)
