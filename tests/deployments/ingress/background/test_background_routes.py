import asyncio

import httpx
import openai
import pytest

from guiderail import limits
from guiderail.deployments.ingress.background import ledger
from guiderail.deployments.ingress.background.ledger import LEASES
from guiderail.deployments.settings import API_KEYS_VARIABLE
from tests.support.ingress_pair import CONTEXT, until
from tests.support.openai_spec import assert_fits
from tests.support.replayed_api import HELLO, refusal, turn_text
from tests.support.sse import documents

TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object"}, "strict": False}


def sdk(ingress):
    http = httpx.AsyncClient(transport=httpx.ASGITransport(ingress.app))
    return openai.AsyncOpenAI(base_url="http://api/v1", api_key="k", http_client=http).responses


async def in_progress(site, ingress, **asked):
    site.allowed = 2
    response_id = await ingress.begun(**asked)
    await until(lambda: site.record(response_id)[b"status"] == b"in_progress")
    return response_id


async def test_it_is_queued_then_in_progress_then_as_any_other(site):
    here, there = sdk(await site.ingress()), sdk(await site.ingress())
    site.admits, site.allowed = False, 0
    queued = await here.create(model="glm47", input="Hello", background=True, metadata={"a": "b"})
    assert (queued.status, queued.background, queued.output) == ("queued", True, [])
    assert await there.retrieve(queued.id) == queued
    site.admits = True
    await until(lambda: site.record(queued.id)[b"status"] != b"queued")
    assert await there.retrieve(queued.id) == queued.model_copy(update={"status": "in_progress"})
    site.allowed = CONTEXT
    async with there.stream(response_id=queued.id, starting_after=4) as stream:
        assert (await anext(stream)).sequence_number == 5
        final = await stream.get_final_response()
    assert (final.status, final.output_text, final.metadata) == ("completed", "Hi.", {"a": "b"})
    ordinary = await here.create(model="glm47", input="Hello")
    assert (await here.retrieve(queued.id)).usage == final.usage == ordinary.usage
    assert (await there.cancel(queued.id)).status == "completed"


async def test_a_stream_can_be_taken_up_after_any_event(site, monkeypatch):
    monkeypatch.setattr(ledger, "_BATCHES_A_READ", 1)
    here, there = await site.ingress(), await site.ingress()
    site.output = turn_text("glm47", "Hm.", "So.", [("tide", {"port": "Brest"})])
    site.allowed, asking = 0, asyncio.create_task(here.create(stream=True, tools=[TIDE]))
    while not asking.done():
        site.allowed += 3
        await asyncio.sleep(0.01)
    assert asking.result().headers["x-guiderail-arm"] == "glm47"
    events = documents(asking.result().content)
    kinds = [one["type"].removeprefix("response.") for one in events]
    assert [*kinds[:3], kinds[-1]] == ["created", "queued", "in_progress", "completed"]
    for after in range(-1, len(events) + 2):
        assert (
            await there.events(events[0]["response"]["id"], starting_after=after)
            == events[after + 1 :]
        )


async def test_every_ending_fits_openais_schema(site):
    ingress = await site.ingress()
    await ingress.events(completed := await ingress.begun(tools=[TIDE]))
    await ingress.http.post(f"{(cancelled := await in_progress(site, ingress))}/cancel")
    site.refusal = "No."
    for response_id in (completed, cancelled, await ingress.begun()):
        for event in await ingress.events(response_id):
            assert_fits(event, "ResponseStreamEvent")


async def test_cancelling_works_anywhere_and_twice(site):
    here, there, seen = await site.ingress(), await site.ingress(), []
    reading = here.follow(response_id := await in_progress(site, here), seen)
    cancelled = await sdk(there).cancel(response_id)
    assert (cancelled.id, cancelled.status) == (response_id, "cancelled")
    await reading
    assert (seen[-1]["type"], seen[-1]["response"]["status"]) == (
        "response.incomplete",
        "cancelled",
    )
    await until(lambda: not here.engines.open and not here.writers)
    assert (
        await sdk(here).cancel(response_id) == cancelled == await sdk(there).retrieve(response_id)
    )
    assert await there.events(response_id) == seen
    assert (site.counted("requests"), site.counted("completion_tokens")) == (1, 2)
    assert not site.redis.client.zcard(LEASES)


async def test_deleting_an_unfinished_one_ends_it_and_its_streams(site):
    here, there, seen = await site.ingress(), await site.ingress(), []
    reading = there.follow(response_id := await in_progress(site, here), seen)
    await until(lambda: seen)
    assert (await there.http.delete(response_id)).json()["deleted"]
    await reading
    assert (seen[-1]["code"], seen[-1]["sequence_number"]) == ("response_not_found", len(seen) - 1)
    await until(lambda: not here.engines.open and not here.writers)
    assert (site.counted("requests"), site.redis.keys("guiderail:[rb]*")) == (1, [])


async def test_its_input_is_listed_at_once_and_it_is_continued_when_finished(site):
    here, there = await site.ingress(), await site.ingress()
    earlier = (await here.create(background=False)).json()["id"]
    response_id = await in_progress(site, here, previous_response_id=earlier, input="And?")
    listed = (await there.http.get(f"{response_id}/input_items")).json()
    assert [item.get("role") for item in listed["data"]] == ["user", "assistant", None, "user"]
    early = await there.create(previous_response_id=response_id)
    assert refusal(early) == "previous_response_id"
    assert "in_progress" in early.text

    site.allowed = CONTEXT
    await there.events(response_id)
    assert (await there.http.get(f"{response_id}/input_items")).json() == listed
    last = await there.begun(previous_response_id=response_id)
    assert len((await here.http.get(f"{last}/input_items")).json()["data"]) == 7


async def test_it_and_its_conversation_do_not_expire_while_it_runs(site):
    ingress = await site.ingress()
    earlier = (await ingress.create(background=False)).json()["id"]
    response_id = await in_progress(site, ingress, previous_response_id=earlier)
    keys = [*site.redis.keys("guiderail:turns:*"), *site.redis.keys(f"*:response:*{response_id}")]
    assert [site.redis.client.expire(key, 100) for key in keys] == [True, True]
    await until(lambda: all(site.redis.client.ttl(key) > 100 for key in keys))


async def test_it_exists_only_for_its_owner(site, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "sk-mine,sk-yours")
    ingress, mine, yours = await site.ingress(), {"x-api-key": "sk-mine"}, {"x-api-key": "sk-yours"}
    response_id = await in_progress(site, ingress, headers=mine)
    for method, rest in [
        ("GET", ""),
        ("GET", "?stream=true"),
        ("GET", "/input_items"),
        ("POST", "/cancel"),
        ("DELETE", ""),
    ]:
        reply = await ingress.http.request(method, response_id + rest, headers=yours)
        assert reply.status_code == 404
    assert not any(b"sk-mine" in value for value in site.record(response_id).values())
    site.allowed = CONTEXT
    assert (await ingress.events(response_id, mine))[-1]["type"] == "response.completed"


async def test_what_is_wrong_with_a_request_is_said_at_once(site):
    ingress = await site.ingress()
    assert refusal(await ingress.create(store=False)) == "store"
    assert refusal(await ingress.create(background="soon")) == "background"
    assert refusal(await ingress.create(model="nobody"), 404) == "model"
    assert refusal(await ingress.create(input="tide " * CONTEXT)) == "input"
    asked = {"model": "glm47", "input": HELLO, "background": True}
    assert refusal(await ingress.http.post("compact", json=asked)) == "background"
    site.is_full = True
    assert (await ingress.create()).status_code == 429
    await until(lambda: not ingress.writers)
    assert site.redis.keys("guiderail:[rb]*") == []

    site.is_full = False
    ordinary, begun = (await ingress.create(background=False)).json()["id"], await ingress.begun()
    assert (
        "background" in (await ingress.http.post(f"{ordinary}/cancel")).json()["error"]["message"]
    )
    assert refusal(await ingress.http.get(f"{ordinary}?stream=true")) == "stream"
    assert refusal(await ingress.http.get(f"{begun}?stream=maybe")) == "stream"
    for query in (
        "starting_after=1",
        *(f"stream=true&starting_after={n}" for n in ("x", -2, 9**99)),
    ):
        assert refusal(await ingress.http.get(f"{begun}?{query}")) == "starting_after"


async def test_an_engines_refusal_is_a_failed_response(site):
    site.refusal, client = "min_tokens is above the room left.", sdk(await site.ingress())
    queued = await client.create(model="glm47", input="Hello", background=True)
    with pytest.raises(openai.APIError, match="room left"):
        _ = [event async for event in await client.retrieve(queued.id, stream=True)]
    failed = await client.retrieve(queued.id)
    assert (failed.status, failed.error.code) == ("failed", "invalid_prompt")


async def test_once_accepted_it_waits_for_a_place(site):
    site.admits, ingress = False, await site.ingress()
    response_id = await ingress.begun()
    site.admits = site.is_full = True
    await until(lambda: site.requests and not ingress.engines.open)
    assert await ingress.status(response_id) == "queued"
    site.is_full = False
    ingress.engines.view("glm47")
    assert (await ingress.events(response_id))[-1]["type"] == "response.completed"


async def test_an_ingress_runs_only_so_many_and_takes_over_no_more(site, monkeypatch):
    monkeypatch.setattr(limits, "BACKGROUND_RESPONSES", 2)
    site.allowed, here, there = 0, await site.ingress(), await site.ingress()
    replies = await asyncio.gather(*(here.create() for _ in range(3)), there.create())
    assert sorted(reply.status_code for reply in replies) == [200, 200, 200, 429]
    await here.writers.hand_over()
    await until(lambda: len(there.writers) == 2)
    await asyncio.sleep(0.05)
    assert (len(here.writers), len(there.writers)) == (0, 2)
    site.allowed = CONTEXT
    await until(
        lambda: site.counted("completion_tokens") == 3 * site.written > 0 and not there.writers
    )


async def test_an_ingress_holds_only_so_many_bytes_of_requests(site, monkeypatch):
    monkeypatch.setattr(limits, "BACKGROUND_BYTES", 2500)
    site.allowed, ingress = 0, await site.ingress()
    replies = await asyncio.gather(*(ingress.create(input="tide " * 200) for _ in range(3)))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 429]
    site.allowed = CONTEXT
    await until(lambda: not ingress.writers)
    await ingress.begun(input="tide " * 200)


async def test_without_redis_it_is_refused_by_name(site):
    await site.configure(responses_redis_url=None)
    ingress = await site.ingress()
    refused = await ingress.create()
    assert (refusal(refused), "without Redis" in refused.text) == ("background", True)
    ordinary = (await ingress.create(background=False)).json()["id"]
    assert (await ingress.http.post(f"{ordinary}/cancel")).status_code == 400
    assert (await ingress.http.post("resp_1/cancel")).status_code == 404
