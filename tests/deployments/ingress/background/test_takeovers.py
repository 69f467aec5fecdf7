import asyncio
import random

import msgspec
import pytest

from guiderail import limits
from guiderail.deployments.ingress.background import ledger, writer
from guiderail.deployments.ingress.background.ledger import LEASES, Progress
from guiderail.deployments.ingress.http import response_store
from guiderail.deployments.messages import Delta
from guiderail.errors import RequestError
from tests.support.ingress_pair import CONTEXT, anonymous, until
from tests.support.replayed_api import HELLO, turn_text

PORT = {"type": "object", "properties": {"port": {"type": "string", "pattern": "^B"}}}
TOOLS = [
    {"type": "function", "name": "tide", "parameters": PORT},
    {"type": "custom", "name": "note"},
]
CALLS = [("tide", {"port": "Brést 🌊"}), ("tide", {"port": "Cork"}), ("note", {"input": 'a "b"'})]
LONG = "Hm.</think>" + "The tide comes in. " * 3
CASES = {
    "calls": ("glm47", turn_text("glm47", "Hm.", "So.", CALLS), 1, {"tools": TOOLS}),
    "k3": ("kimi_k3", turn_text("kimi_k3", "Hm.", "So.", CALLS[:1]), 3, {"tools": TOOLS}),
    "stop": ("glm47", "Hm.</think>One ST two STOP three", 1, {"stop": ["STOP"]}),
    "budget": ("glm47", "Let me think it over.</think>Yes.", 1, {"thinking_token_budget": 3}),
    "cut": ("glm47", LONG, 1, {"max_output_tokens": 7}),
    "summary": (
        "glm47",
        "Hm.</think>Tides.",
        1,
        {"input": [*HELLO, {"type": "compaction_trigger"}]},
    ),
    "logprobs": (
        "chatml",
        turn_text("chatml", "Hm.", "Sô.", CALLS[1:2]) + " Then more.",
        4,
        {"tools": TOOLS, "top_logprobs": 0, "include": ["message.output_text.logprobs"]},
    ),
}


def stored_tokens(site, response_id):
    record = site.record(response_id)
    if b"job" not in record:
        return CONTEXT
    batches = (record[b"r%d" % at] for at in range(int(record[b"batches"])))
    replies = [one for packed in batches for one in progress(packed).replies]
    return sum(len(one.token_ids) for one in replies if isinstance(one, Delta))


def progress(packed):
    return msgspec.msgpack.decode(packed, type=Progress)


async def paused_at(site, ingress, tokens, **body):
    site.allowed = tokens
    response_id = await ingress.begun(**body)
    await until(lambda: stored_tokens(site, response_id) >= tokens)
    return response_id


async def replace(site, ingress):
    await ingress.kill()
    site.end_leases()
    return await site.ingress()


def text_of(events):
    return "".join(one["delta"] for one in events if one["type"] == "response.output_text.delta")


@pytest.mark.parametrize("case", CASES)
async def test_a_takeover_at_every_token_changes_no_event(site, case):
    model, site.output, site.chunk, body = CASES[case]
    rng, running, other = random.Random(case), await site.ingress(), await site.ingress()
    undisturbed = await other.events(await running.begun(model=model, **body))
    total = undisturbed[-1]["response"]["usage"]["output_tokens"]

    response_id, seen = await paused_at(site, running, 1, model=model, **body), []
    for tokens in range(site.chunk, total, site.chunk):
        site.allowed = tokens
        reading = rng.choice([running, other]).follow(response_id, seen)
        await until(lambda: stored_tokens(site, response_id) >= site.allowed)
        reading.cancel()
        fault = rng.choice(["death", "freeze", "drain"])
        if fault == "drain":
            await running.writers.hand_over()
        else:
            running.freeze()
            await running.lose_leases_to(other)
            await (running.wake() if fault == "freeze" else running.kill())
        await until(lambda heir=other: heir.engines.open)
        await until(lambda old=running: not old.engines.open)
        running, other = other, running if fault == "freeze" else await site.ingress()
    site.allowed = CONTEXT
    await other.follow(response_id, seen)

    assert anonymous(seen) == anonymous(undisturbed)
    assert seen == await running.events(response_id)
    assert seen[-1]["response"] == (await other.http.get(response_id)).json()
    assert [one["sequence_number"] for one in seen] == list(range(len(seen)))
    await until(lambda: not running.writers)
    assert (site.counted("requests"), site.counted("completion_tokens")) == (2, 2 * total)
    assert not site.redis.client.zcard(LEASES)
    whole, taken = site.runs()
    assert (taken.tokens, taken.calls, taken.outcome) == (whole.tokens, whole.calls, "ok")
    assert (whole.takeovers, taken.takeovers > 0) == (0, True)


async def test_it_stays_on_its_arm_whatever_the_route_has_become(site):
    site.output, first = LONG, await site.ingress()
    await site.configure(routes={"either": {"glm47": 1}})
    response_id = await paused_at(site, first, 4, model="either")
    await site.configure(routes={"either": {"chatml": 1}})
    site.allowed, site.is_full = CONTEXT, True
    events = await (await replace(site, first)).events(response_id)
    assert events[-1]["response"]["status"] == "completed"
    sent = [(model, len(request.generated)) for model, request in site.requests]
    assert sent == [("glm47", 0), ("glm47", 4)]


async def test_its_record_keeps_the_fallback_and_the_time_of_the_first_token(site):
    await site.configure(routes={"either": {"chatml": 1e9, "glm47": 1}})
    site.down, first = {"chatml"}, await site.ingress()
    response_id = await paused_at(site, first, 2, model="either")
    site.allowed = CONTEXT
    await (await replace(site, first)).events(response_id)
    (record,) = await until(site.runs)
    assert (record.arm, record.placing, record.own_arm) == ("glm47", "fallback", "chatml")
    assert (record.endpoint, record.takeovers, record.outcome) == ("/v1/responses", 1, "ok")
    elsewhere = record.timeline[0]
    assert elsewhere.name == "elsewhere"
    assert 0 < record.seconds.first_token < elsewhere.seconds < record.seconds.total


async def test_a_queued_one_is_taken_over(site):
    site.admits, first = False, await site.ingress()
    response_id = await first.begun()
    heir = await replace(site, first)
    await until(lambda: heir.engines.open)
    assert await heir.status(response_id) == "queued"
    site.admits = True
    assert text_of(await heir.events(response_id)) == "Hi."


async def test_one_whose_last_token_was_stored_needs_no_engine(site, monkeypatch):
    first, never = await site.ingress(), asyncio.Event()
    with monkeypatch.context() as patch:
        patch.setattr(
            "guiderail.deployments.ingress.http.stored_responses.Asked.record",
            lambda *_: never.wait(),
        )
        response_id = await first.begun()
        await until(lambda: site.written and not first.engines.open)
        await until(lambda: stored_tokens(site, response_id) == site.written)
    events = await (await replace(site, first)).events(response_id)
    assert (text_of(events), events[-1]["type"]) == ("Hi.", "response.completed")
    assert len(site.requests) == 1


async def test_what_it_leans_on_may_be_deleted_meanwhile(site):
    first = await site.ingress()
    earlier = (await first.create(background=False)).json()
    reference = {"type": "item_reference", "id": earlier["output"][1]["id"]}
    asked = {"previous_response_id": earlier["id"], "input": [*HELLO, reference, *HELLO]}
    response_id = await paused_at(site, first, 2, **asked)
    await first.http.delete(earlier["id"])
    site.allowed, heir = CONTEXT, await replace(site, first)
    assert text_of(await heir.events(response_id)) == "Hi."
    (_, before), (_, after) = site.requests[1:]
    assert after.prepared.prompt == before.prepared.prompt
    await heir.create(background=False, previous_response_id=response_id)
    assert len(site.requests[-1][1].prepared.prompt) > len(after.prepared.prompt)


async def test_a_lease_ends_by_itself_and_not_while_it_is_renewed(site, monkeypatch):
    monkeypatch.setattr(ledger, "LEASE_S", 0.6)
    first, second = await site.ingress(), await site.ingress()
    response_id = await paused_at(site, first, 2)
    key = site.redis.client.zrange(LEASES, 0, 0)[0]
    ends_ms = site.redis.client.zscore(LEASES, key)
    await until(lambda: site.redis.client.zscore(LEASES, key) > ends_ms)
    await first.kill()
    site.allowed = CONTEXT
    assert text_of(await second.events(response_id)) == "Hi."


async def test_of_many_who_look_only_one_takes_it(site):
    first, *others = [await site.ingress() for _ in range(6)]
    response_id = await paused_at(site, first, 2)
    await replace(site, first)
    await until(lambda: len(site.requests) > 1)
    site.allowed = CONTEXT
    await others[0].events(response_id)
    assert len(site.requests) == 2


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_writer_that_wakes_after_its_heir_has_ended_counts_nothing(site, is_deleted):
    first, second = await site.ingress(), await site.ingress()
    response_id = await paused_at(site, first, 2)
    first.freeze()
    await first.lose_leases_to(second)
    site.allowed = CONTEXT
    await second.events(response_id)
    await until(lambda: not second.writers)
    if is_deleted:
        await second.http.delete(response_id)
    await first.wake()
    assert [record.takeovers for record in site.runs()] == [1]


async def test_one_that_redis_has_lost_ends_and_is_counted(site):
    await paused_at(site, ingress := await site.ingress(), 2)
    site.redis.client.flushall()
    await until(lambda: not ingress.writers and not ingress.engines.open)
    assert [(one.outcome, one.tokens.completion) for one in site.runs()] == [("cancelled", 2)]


async def test_one_whose_client_heard_an_error_is_not_left_for_another_to_run(site, monkeypatch):
    ingress, write = await site.ingress(), ledger.Ledger.write

    async def arrives_unanswered(*arguments):
        await write(*arguments)
        raise RequestError("No answer", status=503)

    monkeypatch.setattr(ledger.Ledger, "write", arrives_unanswered)
    assert (await ingress.create()).status_code == 503
    await until(lambda: not ingress.writers and not ingress.engines.open)
    assert not site.redis.keys("guiderail:response:*")
    assert [record.outcome for record in site.runs()] == ["unavailable"]


async def test_a_stale_writer_that_has_finished_stores_and_counts_nothing(site):
    first, second = await site.ingress(), await site.ingress()
    response_id = await paused_at(site, first, 2)
    first.freeze()
    first.engines.writes_junk, site.allowed = False, CONTEXT
    await until(lambda: not first.engines.open)
    site.output, site.allowed = "Hm.</think>Another.", 2
    await first.lose_leases_to(second)
    await first.wake()
    site.allowed = CONTEXT
    assert text_of(await first.events(response_id)) == "Another."
    await until(lambda: not second.writers)
    assert site.counted("requests") == 1


async def test_one_that_is_cancelled_with_its_ingress_dead_is_still_counted(site):
    first, second = await site.ingress(), await site.ingress()
    response_id = await paused_at(site, first, 3)
    await first.kill()
    cancelled = (await second.http.post(f"{response_id}/cancel")).json()
    site.end_leases()
    await until(lambda: site.counted("requests"))
    assert (site.counted("requests"), site.counted("completion_tokens")) == (1, 3)
    assert (await second.http.get(response_id)).json() == cancelled
    await until(lambda: not second.engines.open)


async def failure_at(heir, response_id):
    *events, error, failed = await heir.events(response_id)
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["sequence_number"] == len(events) + 1
    assert failed["response"] == (await heir.http.get(response_id)).json()
    await until(lambda: not heir.writers)
    assert not heir.site.redis.client.zcard(LEASES)
    (record,) = heir.site.runs()
    assert (record.response_id, record.tokens.completion) == (response_id, 2)
    assert record.tokens.prompt and record.outcome in ("refused", "error")
    return failed["response"]["error"]["message"]


async def test_it_fails_if_its_model_has_gone(site):
    response_id = await paused_at(site, first := await site.ingress(), 2)
    await site.configure(models={"chatml": {"source": "chatml"}}, routes={})
    assert "no longer served" in await failure_at(await replace(site, first), response_id)


@pytest.mark.parametrize(("field", "word"), [(b"job", "tokenizer"), (b"r", "otherwise")])
async def test_it_fails_if_its_tokens_would_now_read_otherwise(site, field, word):
    response_id = await paused_at(site, first := await site.ingress(), 2)
    await first.kill()
    record, (key,) = site.record(response_id), site.redis.keys("guiderail:response:*")
    if field == b"job":
        job = msgspec.msgpack.decode(record[field])
        changed = job | {"arm": [*job["arm"][:2], "another digest"]}
    else:
        field += b"%d" % (int(record[b"batches"]) - 1)
        changed = msgspec.structs.replace(progress(record[field]), checksum=1)
    site.redis.client.hset(key, field, msgspec.msgpack.encode(changed))
    assert word in await failure_at(await replace(site, first), response_id)


@pytest.mark.parametrize("passes", [True, False])
async def test_a_takeover_that_fails_is_tried_again_but_not_for_ever(site, passes):
    response_id = await paused_at(site, first := await site.ingress(), 2)
    site.preprocessor_fault = RequestError("Nobody answers", status=503)
    heir = await replace(site, first)
    for count in range(1, limits.BACKGROUND_TAKEOVERS + 1 - passes):
        await until(lambda n=count: site.record(response_id)[b"takeovers"] == b"%d" % n)
        await until(lambda: not heir.writers)
        if passes and count == limits.BACKGROUND_TAKEOVERS - 1:
            site.allowed, site.preprocessor_fault = CONTEXT, None
        site.end_leases()
    if passes:
        assert text_of(await heir.events(response_id)) == "Hi."
    else:
        assert "5 takeovers" in await failure_at(heir, response_id)


@pytest.mark.parametrize("outage", ["hang", "restart"])
async def test_it_goes_on_while_redis_is_away_and_its_reader_waits(site, monkeypatch, outage):
    site.output, first, second, seen = LONG, await site.ingress(), await site.ingress(), []
    undisturbed = await first.events(await first.begun())
    response_id = await paused_at(site, first, 3)
    site.redis.client.save()
    site.allowed, reading = 8, second.follow(response_id, seen)
    await until(lambda: text_of(seen) and stored_tokens(site, response_id) == 8)

    with monkeypatch.context() as patch:
        patch.setattr(response_store, "WAIT_S", 0.05)
        (site.redis.hang if outage == "hang" else site.redis.stop)()
        site.allowed = CONTEXT
        for refused in (
            first.create(),
            second.http.get(response_id),
            second.http.post(f"{response_id}/cancel"),
        ):
            assert (await refused).status_code == 503
        await until(lambda: not first.engines.open)
    (site.redis.resume if outage == "hang" else site.redis.start)()

    await reading
    assert anonymous(seen) == anonymous(undisturbed)
    assert seen == await second.events(response_id)
    assert len(site.requests) == len(site.redis.keys("guiderail:response:*")) == 2


async def test_an_outage_of_redis_alone_moves_no_response(site):
    first, second = await site.ingress(), await site.ingress()
    response_id = await paused_at(site, first, 2)
    first.freeze()
    first.engines.writes_junk = False
    site.end_leases()
    site.redis.client.save()
    site.redis.stop()
    await asyncio.sleep(0.1)
    site.redis.start()
    await asyncio.sleep(0.1)
    assert not second.writers
    site.allowed = CONTEXT
    await first.wake()
    assert text_of(await second.events(response_id)) == "Hi."


async def test_writes_are_batched_and_other_requests_make_none(site, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_S", 30)
    monkeypatch.setattr(writer, "RENEW_S", 30)
    site.output, ingress = LONG * 5, await site.ingress()
    events = await ingress.events(response_id := await ingress.begun())
    assert len(events) > 50
    assert site.record(response_id)[b"batches"] == b"2"
    kept = {name for name in site.record(response_id) if name[:1] not in b"fn"}
    assert kept == {b"response", b"turn", b"stretches", b"status", b"writer", b"batches"}

    ordinary = (await ingress.create(background=False)).json()
    assert set(site.record(ordinary["id"])) == {b"response", b"turn", b"stretches"}
