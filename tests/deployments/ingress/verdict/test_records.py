"""Every request has one record, which any ingress can show."""

import asyncio
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from guiderail import limits
from guiderail.cluster.client.explain import explained
from guiderail.deployments.metrics import OURS
from tests.support.otlp import attributes, otlp_receiver
from tests.support.recorded_front import sessions_on
from tests.support.tenant_ingresses import until

SECRET = "swordfish"
(ON_NEXT,) = sessions_on("next", 1, SECRET)
ASKED = {
    "/v1/chat/completions": {},
    "/v1/messages": {},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/v1/completions": {"prompt": "Hello, and when is high tide?"},
}


def picked(record, *names):
    return tuple(record[name] for name in names)


@pytest.mark.parametrize("path", ASKED)
async def test_a_record_is_one_log_line_and_is_found_by_either_id(front, path):
    response = (await front.ask(ON_NEXT, named="r/1", path=path, **ASKED[path])).json()
    (record,) = await front.logged()
    assert await front.explain("r/1") == record == await front.explain(response["id"], "a")
    assert picked(record, "endpoint", "tenant", "route", "arm") == (path, "a", "route", "next")
    assert record["revision"] == front.front.settings.models["next"].fingerprint()
    assert picked(record, "outcome", "finish_reasons") == ("ok", ["length"])
    tokens = record["tokens"]
    assert tokens["sources"] == {"gpu": 2, "computed": tokens["prompt"] - 2}
    assert (tokens["cached"], tokens["completion"]) == (2, 4)


async def test_a_timeline_shows_each_wait_and_a_resume(front):
    front.engines.holds_at, front.engines.lost_at = 1, 2
    asking = asyncio.create_task(front.ask(named="slow", stream=True))
    await until(lambda: front.engines.requests)
    await asyncio.sleep(0.05)
    front.engines.go_on.set()
    await asking
    record = await front.explain("slow")
    phases, (first, second) = record["timeline"], record["replicas"]
    attempts = [(name, on) for on in (first, second) for name in ("queue", "prefill", "decode")]
    steps = [picked(phase, "name", "replica") for phase in phases]
    assert steps == [("reading", None), ("preparation", None), *attempts]
    for phase, after in pairwise(phases):
        assert phase["start_s"] + phase["seconds"] == pytest.approx(after["start_s"], abs=1e-5)
    assert 0.05 <= phases[4]["seconds"] <= record["seconds"]["decode"] <= record["seconds"]["total"]
    assert record["resumes"] == 1
    drawn = explained(record)
    assert "Resumes   1" in drawn
    assert [line.split()[0] for line in drawn.splitlines() if "|" in line] == [s[0] for s in steps]


async def test_a_client_that_leaves_has_a_record_of_what_it_got(front):
    front.engines.holds_at = 2
    asking = asyncio.create_task(front.ask(named="left"))
    await until(lambda: front.engines.requests)
    asking.cancel()
    await asyncio.wait([asking])
    record = await front.explain("left")
    assert (record["outcome"], record["status"], record["tokens"]["completion"]) == (
        "cancelled",
        499,
        2,
    )


@pytest.mark.parametrize(
    ("sent", "status", "reason", "arm"),
    [
        ({"tenant": SECRET}, 401, "invalid_api_key", None),
        ({"model": SECRET}, 404, "model_not_found", None),
        ({"path": f"/{SECRET}"}, 404, "not_found", None),
        ({"headers": {"content-length": "9" * 12}}, 413, "limit_exceeded", None),
        ({"temperature": float("nan")}, 400, "invalid_json", None),
        ({"temperature": SECRET}, 400, "invalid_value", "next"),
        ({"messages": [{"role": SECRET}]}, 400, "invalid_value", "next"),
        ({"messages": SECRET, "user": 3}, 400, "invalid_value", "next"),
        (
            {"path": "/v1/responses", "previous_response_id": SECRET, "input": "."},
            400,
            "previous_response_not_found",
            "next",
        ),
        ({"tenant": "few"}, 429, "rate_limit_exceeded", "next"),
    ],
    ids=str,
)
async def test_a_refusal_has_a_record_without_the_clients_text(
    front, redis, sent, status, reason, arm
):
    await front.ask(tenant="few", messages=[{"role": "user", "content": SECRET}])
    assert (await front.ask(ON_NEXT, named="no", **sent)).status_code == status
    record = await front.explain("no")
    assert picked(record, "outcome", "status", "reason", "arm") == ("refused", status, reason, arm)
    assert f"refused: {status} {reason}" in explained(record)
    assert (await front.compare())["arms"]["next"]["refusals"] == bool(arm)
    redis.client.config_set("rdbcompression", "no")
    stored = [key + redis.client.dump(key) for key in redis.client.scan_iter()]
    assert SECRET not in repr([front.lines, stored])


@pytest.mark.parametrize("path", ASKED)
async def test_a_malformed_request_counts_for_the_arm_that_its_opening_draws(front, path):
    for number in range(8):
        asked = ASKED[path] | {"messages": [{"role": "user", "content": f"Hello {number}"}]}
        asked |= {name: f"Hello {number}" for name in ("input", "prompt") if name in asked}
        await front.ask(path=path, **asked)
        await front.ask(path=path, **asked, temperature=-1)
    records = sorted(await front.logged(), key=lambda record: record["started"])
    assert [record["status"] for record in records] == [200, 400] * 8
    places = [picked(record, "arm", "conversation") for record in records]
    assert places[::2] == places[1::2]
    assert {arm for arm, _ in places} == {"m", "next"}


async def test_every_error_is_counted_by_its_status(front):
    def counted():
        (errors,) = (one for one in OURS.collect() if one.name == "guiderail_error_replies")
        totals = (one for one in errors.samples if one.name.endswith("_total"))
        return Counter({one.labels["status"]: one.value for one in totals})

    (ingress, _), before = front.front.ingresses, counted()
    front.engines.fails = lambda model, request: True
    await ingress.ask("a", n=0)
    await ingress.ask("nobody")
    await ingress.get("a", "/v1/responses/none")
    assert (await ingress.ask("a")).status_code == 500
    assert (await ingress.ask("a", stream=True)).status_code == 200
    await ingress.get("a", "/live")
    assert len(await front.logged()) == 5
    assert counted() - before == {"400": 1, "401": 1, "404": 1, "500": 2}


async def test_an_id_neither_overwrites_nor_reveals_another_tenants_record(front):
    response_id = (await front.ask(named="same", pin="m")).json()["id"]
    unknown = (await front.get("/records/same", "b")).json()
    assert unknown["error"]["code"] == "request_not_found"
    for given_id in ("same", response_id):
        assert (await front.get(f"/records/{given_id}?tenant=a", "b")).status_code == 404
        assert (await front.score(1, "b", request_id=given_id)).status_code == 404
        await front.ask(tenant="b", named=given_id, pin="next")
        await front.ask(tenant="no key", named=given_id)
        assert picked(await front.explain(given_id, "a"), "tenant", "arm") == ("a", "m")
        assert picked(await front.explain(given_id, "b"), "tenant", "arm") == ("b", "next")
    assert "same_id_from" not in await front.explain("same", "a")
    assert (await front.explain("same"))["same_id_from"] == ["a", "b"]
    assert (await front.explain("same?tenant=a"))["arm"] == "m"


async def test_feedback_under_a_requests_own_id_leaves_its_record(front):
    await front.ask(named="mine")
    for _ in range(2):
        sent = await front.score(1, request_id="mine", headers={"x-request-id": "mine"})
        assert sent.status_code == 200
        assert (await front.explain("mine", "a"))["endpoint"] == "/v1/chat/completions"


async def test_what_is_kept_is_bounded_for_each_tenant_and_expires(front, redis, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_RECORDS", 5)
    await front.ask(tenant="b", named="quiet")
    for number in range(20):
        await front.ask(f"s{number}", named=f"r{number}")
        await front.settled()
    for kind in ("request", "response", "conversation"):
        assert len(redis.keys(f"*:tenant-a:{kind}:*")) == 5
    assert all(redis.client.ttl(key) > 0 for key in redis.keys("guiderail:ledger:*"))
    assert (await front.get("/records/r14")).status_code == 404
    assert [(await front.explain(name))["tenant"] for name in ("r15", "quiet")] == ["a", "b"]
    assert sum(arm["conversations"] for arm in (await front.compare())["arms"].values()) == 21


async def test_records_wait_for_a_redis_that_hangs_and_count_once(front, redis, monkeypatch):
    ingress = front.front.ingresses[0]
    ledger = ingress.pipeline.accounts._ledger
    monkeypatch.setattr(ledger.redis, "_wait_s", 0.05)
    read = ledger._get

    async def read_then_hang(keys):
        """So Redis runs the write after its sender has given up."""
        monkeypatch.setattr(ledger, "_get", read)
        found = await read(keys)
        redis.hang()
        return found

    monkeypatch.setattr(ledger, "_get", read_then_hang)
    await ingress.ask("a", model="route", headers={"x-session-id": ON_NEXT})
    await until(lambda: any("recorded without Redis" in line for line in front.lines))
    assert (await ingress.get("ops", "/compare/route")).status_code == 503
    redis.resume()
    await front.settled()
    await asyncio.sleep(0.06)
    assert picked((await front.compare())["arms"]["next"], "conversations", "requests") == (1, 1)


async def test_without_redis_requests_are_logged_and_explain_says_why_not(front):
    await front.apply(redis_url=None)
    assert (await front.ask(named="r")).status_code == 200
    assert len(await front.logged()) == 1
    refusal = await front.get("/records/r")
    assert refusal.status_code == 503
    assert "set redis_url" in refusal.text


@pytest.fixture
def collector():
    with otlp_receiver() as receiver:
        yield receiver


async def test_a_record_goes_out_as_spans_under_the_callers_trace(front, collector):
    await front.apply(tracing={"otlp_endpoint": collector.url})
    trace, parent = "4b" * 16, "f0" * 8
    headers = {"traceparent": f"00-{trace}-{parent}-01", "tracestate": "shop=1"}
    response = (await front.ask(ON_NEXT, named="r", headers=headers)).json()
    await front.ask(headers={"traceparent": f"00-{trace}-{parent}-00"})
    await front.ask(ON_NEXT, headers={"traceparent": "nonsense"}, temperature=SECRET)
    await front.apply(tracing={})
    await front.ask()
    record = await front.explain("r")
    *phases, root = [span for span in collector.spans if span.trace_id.hex() == trace]
    assert (root.name, root.parent_span_id.hex(), root.trace_state) == (
        "chat route",
        parent,
        "shop=1",
    )
    assert [span.name for span in phases] == [phase["name"] for phase in record["timeline"]]
    for span in phases:
        assert span.parent_span_id == root.span_id
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano
    told = attributes(root)
    assert (
        told.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "route",
            "gen_ai.response.model": "next",
            "gen_ai.response.id": response["id"],
            "gen_ai.usage.input_tokens": response["usage"]["prompt_tokens"],
            "gen_ai.usage.output_tokens": 4,
        }.items()
    )
    conventional = list(vars(gen_ai_attributes).values())
    assert [name for name in told if name.startswith("gen_ai") and name not in conventional] == []
    (refused,) = [span for span in collector.spans if span.trace_id.hex() != trace]
    assert (refused.status.code, attributes(refused)["error.type"]) == (2, "invalid_value")
    assert SECRET not in repr(collector.spans)


@pytest.mark.slow
def test_an_ingress_imports_the_exporter_only_for_tracing():
    program = "import sys, guiderail.deployments.ingress.deployment; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "ingress.accounts" in modules
    assert "opentelemetry.exporter.otlp" not in modules
    assert "opentelemetry.sdk.trace" not in modules
