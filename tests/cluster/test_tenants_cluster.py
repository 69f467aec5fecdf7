"""Tenants, records and a canary on a real cluster with two ingresses."""

import json
from collections import Counter
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import redis

from guiderail.deployments.settings import API_KEYS_VARIABLE
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster
from tests.support.otlp import attributes, otlp_receiver
from tests.support.traffic import (
    Stream,
    answer,
    body,
    endless,
    function,
    in_parallel,
    metric,
    numbered_list,
    post,
    wait_until,
)

pytestmark = pytest.mark.slow

TENANTS = {
    "flood": {},
    "short": {},
    "metered": {"limits": {"requests_per_minute": 4}},
    "narrow": {"limits": {"concurrent": 2}},
    "counted": {},
    "salted": {},
    "shop": {},
    "search": {},
}


def key(tenant):
    return {"Authorization": f"Bearer sk-secret-{tenant}"}


@contextmanager
def cluster_in(folder, replicas):
    (folder / "keys").write_text("".join(f"sk-secret-{name} {name} # a key\n" for name in TENANTS))
    engine = {"max_num_seqs": 4, "max_model_len": 8192}
    model = {"source": str(tiny_glm()), "replicas": {"min": replicas}, "max_queued": 2}
    config = {
        "ingress": {"replicas": {"min": 2}},
        "models": {
            "m": model | {"engine": engine},
            "next": model | {"engine": engine | {"max_model_len": 256}},
        },
        "routes": {"assistant": {"m": 1, "next": 1}},
        "auth": {"keys_file": str(folder / "keys")},
        "tenants": TENANTS,
    }
    with running_cluster(config, folder / "state", env={API_KEYS_VARIABLE: ""}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def running():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def cluster(running, tmp_path_factory):
    return running.enter_context(cluster_in(tmp_path_factory.mktemp("tenants"), 1))


def usage(cluster):
    return json.loads(cluster.cli("usage", "--json").stdout)["tenants"]


def turns(cluster, tenant):
    (load,) = cluster.status()["models"]["m"]["load"]
    return load["tenants"].get(tenant, 0)


def test_a_flood_is_paused_for_another_tenant_and_its_call_is_the_same(cluster):
    tools = [function("list", numbered_list(40))]
    asked = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    call = body("m", **asked, temperature=1, seed=3, max_tokens=2000)
    unbroken = Stream(cluster, call, key("flood")).finished()
    flood = [Stream(cluster, endless("m"), key("flood")) for _ in range(3)]
    wait_until(lambda: all(stream.chunks for stream in flood), 60)
    paused = Stream(cluster, call, key("flood"))
    wait_until(lambda: paused.arguments, 60)
    flood.append(Stream(cluster, endless("m", n=32), key("flood")))
    wait_until(lambda: flood[-1].chunks, 60)
    for _ in range(6):
        answer(cluster, body("m"), key("short"))
    assert paused.running
    assert post(cluster, body("m"), key("flood")).json()["error"]["code"] == "overloaded"
    assert paused.finished().arguments == unbroken.arguments
    assert (
        paused.chunks[-1]["usage"]["completion_tokens"]
        == (unbroken.chunks[-1]["usage"]["completion_tokens"])
    )
    assert cluster.status()["models"]["m"]["load"][0]["preemptions"] >= 6
    for stream in flood:
        stream.leave()
    wait_until(lambda: not turns(cluster, "flood"), 60)
    assert usage(cluster)["flood"]["requests"] == 6
    for name in ("resumes", "misfit_calls"):
        assert metric(cluster, f"guiderail_{name}_total") == 0


def test_quotas_hold_across_the_ingresses(cluster):
    replies = in_parallel(lambda _: post(cluster, body("m"), key("metered")), range(12), 4)
    assert Counter(reply.status_code for reply in replies) == {200: 4, 429: 8}
    streams = [Stream(cluster, endless("m"), key("narrow")) for _ in range(8)]
    wait_until(lambda: all(stream.response for stream in streams), 60)
    assert Counter(stream.response.status_code for stream in streams) == {200: 2, 429: 6}
    for stream in streams:
        stream.leave()
    labels = {"tenant": "metered", "outcome": "over_quota"}
    wait_until(lambda: metric(cluster, "guiderail_tenant_requests_total", **labels) == 8, 40)


def test_a_tenant_has_its_own_prefix_cache(cluster):
    def cached(tenant):
        reply = answer(cluster, body("m", "The tide turns at six. " * 80), key(tenant))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert list(map(cached, ("salted", "salted", "short"))) == [False, True, False]


def explain(cluster, given_id):
    return json.loads(cluster.cli("explain", given_id, "--json").stdout)


def test_a_request_is_logged_explained_and_traced(cluster):
    tools, trace = [function("rows", numbered_list(7))], "4b" * 16
    call = body("m", "The tide turns at ten. " * 80, tools=tools, tool_choice="required")
    headers = key("shop") | {"x-request-id": "a/call", "traceparent": f"00-{trace}-{'f0' * 8}-01"}
    with otlp_receiver() as collector:
        cluster.apply(cluster.config | {"tracing": {"otlp_endpoint": collector.url}})
        first, second = answer(cluster, call, key("shop")), answer(cluster, call, headers)
        spans = wait_until(lambda: [s for s in collector.spans if s.trace_id.hex() == trace], 60)
        cluster.apply(cluster.config | {"tracing": {}})
    cold, warm = explain(cluster, first["id"]), explain(cluster, "a/call")
    assert warm == cluster.record("a/call")
    assert (warm["tenant"], warm["arm"], warm["response_id"]) == ("shop", "m", second["id"])
    prompt, cached = warm["tokens"]["prompt"], warm["tokens"]["cached"]
    assert cold["tokens"]["sources"] == {"computed": prompt}
    assert warm["tokens"]["sources"] == {"gpu": cached, "computed": prompt - cached}
    phases = ["reading", "preparation", "compile", "queue", "prefill", "decode"]
    assert [one["name"] for one in cold["timeline"] if one["seconds"] > 0] == phases
    assert warm["replicas"] == [cluster.status()["models"]["m"]["load"][0]["replica"]]
    assert [span.name for span in spans] == [*phases, "chat m"]
    assert attributes(spans[-1])["gen_ai.usage.cache_read.input_tokens"] == cached
    print(drawn := cluster.cli("explain", first["id"]).stdout)
    assert [line.split()[0] for line in drawn.splitlines() if "|" in line] == phases
    assert "No request 'never' is on record" in cluster.cli("explain", "never", check=False).stderr


def test_a_canary_from_its_start_to_a_verdict(cluster, tmp_path):
    def converse(number):
        session = f"talk-{number}"
        arm = answer(cluster, body("assistant"), key("shop") | {"x-session-id": session})["model"]
        score = {"session_id": session, "score": {"m": 0.3, "next": 0.8}[arm]}
        url = f"{cluster.url}/v1/feedback"
        httpx.post(
            url, json=score, headers=key("shop"), trust_env=False, timeout=60
        ).raise_for_status()
        return arm

    def compare(*flags):
        return json.loads(cluster.cli("compare", "assistant", "--json", *flags).stdout)

    assert compare()["winner"] is None
    drawn = Counter(in_parallel(converse, range(50), 4))
    report = compare("--html", tmp_path / "arms.html")
    assert report["winner"] == "next"
    assert {name: arm["score"]["conversations"] for name, arm in report["arms"].items()} == drawn
    assert "Winner: next" in (tmp_path / "arms.html").read_text()
    wait_until(lambda: metric(cluster, "guiderail_scores_total", route="assistant") == 50, 40)
    logs = cluster.state_dir.glob("logs/ray/serve/replica_guiderail_Ingress_*.log")
    assert len({log.name for log in logs if '"route":"assistant"' in log.read_text()}) == 2


def test_a_guard_stops_a_canary_that_fails_two_tenants_until_the_next_apply(cluster):
    def outcomes(tenant, text):
        def ask(number):
            headers = key(tenant) | {"x-session-id": f"{tenant}-{len(text)}-{number}"}
            reply = post(cluster, body("assistant", text), headers)
            return reply.json().get("model", reply.status_code)

        return set(in_parallel(ask, range(40), 4))

    def alarm():
        return metric(cluster, "guiderail_guard_tripped", route="assistant", model="next")

    too_long_for_the_canary = "The tide turns at noon. " * 80
    guard = {"canary": "next", "max_error_rate": 0.02, "min_conversations": 10}
    cluster.apply(cluster.config | {"guards": {"assistant": guard}})
    assert outcomes("search", "Go.") == {"m", "next"}
    assert outcomes("shop", too_long_for_the_canary) == {"m", 400}
    wait_until(lambda: "It holds back" in cluster.cli("status").stdout, 60)
    assert not alarm()
    outcomes("search", too_long_for_the_canary)
    wait_until(lambda: alarm() == 2, 60)  # one for each ingress
    assert outcomes("shop", too_long_for_the_canary) == {"m"}
    print(said := cluster.cli("status").stdout)
    assert "The guard of assistant stopped next" in said
    cluster.apply(cluster.config)
    assert outcomes("shop", "Go.") == {"m", "next"}
    wait_until(lambda: not alarm(), 60)


def test_no_key_is_in_a_log_a_metric_or_redis(cluster):
    client = redis.from_url(cluster.redis_url)
    client.config_set("rdbcompression", "no")
    stored = b"".join(name + (client.dump(name) or b"") for name in client.scan_iter())
    assert b"salted" in stored
    assert "sk-secret" not in cluster.logs() + cluster.metrics() + stored.decode(errors="replace")


def test_usage_survives_the_loss_of_redis_of_the_ingresses_and_of_the_cluster(cluster, running):
    def ask():
        return in_parallel(lambda _: answer(cluster, body("m"), key("counted")), range(4), 4)

    def pids():
        replicas = cluster.replicas("guiderail", "Ingress")
        return {one["pid"] for one in replicas if one["state"] == "RUNNING"}

    replies, processes, ingresses = ask(), cluster.processes(), pids()
    (server,) = [one for one in processes if one.name() == "redis-server"]
    server.suspend()
    replies += ask()
    during = json.loads(cluster.cli("usage", "--json").stdout)
    assert (during["tenants"]["counted"]["requests"], during["since_start_only"]) == (8, True)
    for process in [*(one for one in processes if one.pid in ingresses), server]:
        process.kill()
    wait_until(lambda: len(pids() - ingresses) == 2)
    wait_until(lambda: not cluster.cli("usage", check=False).returncode, 60)
    replies += ask()
    running.close()

    with cluster_in(cluster.state_dir.parent, 0) as second:
        used = usage(second)["counted"]
        assert "counted" in second.cli("usage").stdout
    for figure in ("prompt_tokens", "completion_tokens"):
        assert used[figure] == sum(reply["usage"][figure] for reply in replies)
    assert used["requests"] == 12
