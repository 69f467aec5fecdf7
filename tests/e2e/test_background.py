"""Background responses through OpenAI's SDK, while their ingresses die, leave and come."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import jsonschema
import openai
import psutil
import pytest

from guiderail.deployments.settings import FRONT_APP
from tests.support.traffic import (
    NO_THINKING,
    get,
    in_flight,
    in_parallel,
    numbered_list,
    wait_until,
)

ROWS = numbered_list(120)
ASKED = {"model": "tiny-glm", "input": "Go.", "background": True}
IN_CALL = {
    "tools": [{"type": "function", "name": "log", "parameters": ROWS}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "max_output_tokens": 4000,
    "extra_body": NO_THINKING,
}
ENDLESS = {"max_output_tokens": 8000, "extra_body": {"ignore_eos": True}}
ARGUMENTS = "response.function_call_arguments.delta"


@pytest.fixture
def responses(cluster):
    url, http = f"{cluster.url}/v1", httpx.Client(trust_env=False, timeout=300)
    with openai.OpenAI(base_url=url, api_key=cluster.api_key, http_client=http) as client:
        yield client.responses


def ingresses(cluster, state="RUNNING"):
    replicas = cluster.replicas(FRONT_APP, "Ingress")
    return [one["pid"] for one in replicas if state in (None, one["state"])]


def records(cluster, response_id):
    lines = {line for line in cluster.logs().splitlines() if f'"{response_id}"' in line}
    return [json.loads(line) for line in lines if line.startswith("{")]


def counted(cluster):
    tenants = get(cluster, "/usage").json()["tenants"].values()
    return [sum(one[name] for one in tenants) for name in ("requests", "completion_tokens")]


def read_to_the_end(responses, seen):
    """As a client would: after each broken stream, it asks for the rest."""
    stream = responses.create(**ASKED, **IN_CALL, stream=True)
    for _ in range(20):
        with suppress(httpx.TransportError, openai.APIConnectionError):
            for event in stream:
                seen.append(event)
        if seen[-1].type == "response.completed":
            return
        after = seen[-1].sequence_number
        stream = responses.retrieve(seen[0].response.id, stream=True, starting_after=after)


def test_it_is_polled_streamed_and_cancelled(cluster, responses):
    short = responses.create(**ASKED, max_output_tokens=5, extra_body={"ignore_eos": True})
    endless = responses.create(**ASKED, **ENDLESS)
    assert short.status == endless.status == "queued"
    wait_until(lambda: responses.retrieve(short.id).status == "incomplete", 60)
    assert responses.retrieve(short.id).usage.output_tokens == 5
    with responses.retrieve(endless.id, stream=True, starting_after=2) as stream:
        assert next(stream).sequence_number == 3
        assert responses.cancel(endless.id).status == "cancelled"
        assert list(stream)[-1].response.status == "cancelled"
    wait_until(lambda: in_flight(cluster, "tiny-glm") == 0, 30)


@pytest.mark.slow
def test_a_client_gets_exactly_the_rest_of_a_call_whose_ingress_was_killed(cluster, responses):
    before, streams = counted(cluster), [[] for _ in range(6)]
    with ThreadPoolExecutor(len(streams)) as pool:
        reading = [pool.submit(read_to_the_end, responses, seen) for seen in streams]
        victim = psutil.Process(ingresses(cluster)[0])
        wait_until(lambda: all(any(one.type == ARGUMENTS for one in seen) for seen in streams))
        victim.kill()
        for one in reading:
            one.result()

    for seen in streams:
        final = seen[-1].response
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        arguments = "".join(event.delta for event in seen if event.type == ARGUMENTS)
        assert arguments == final.output[-1].arguments
        jsonschema.validate(json.loads(arguments), ROWS)
        assert list(responses.retrieve(final.id, stream=True)) == seen
    finals = [seen[-1].response for seen in streams]
    wait_until(lambda: all(records(cluster, final.id) for final in finals), 30)
    ended = [record for final in finals for record in records(cluster, final.id)]
    assert [record["outcome"] for record in ended] == ["ok"] * len(streams)
    assert any(record["takeovers"] for record in ended)
    tokens = sum(final.usage.output_tokens for final in finals)
    assert counted(cluster) == [before[0] + len(streams), before[1] + tokens]
    wait_until(lambda: victim.pid not in (now := ingresses(cluster)) and len(now) == 2)


@pytest.mark.slow
def test_an_ingress_that_leaves_hands_them_over_and_they_call_for_another(cluster, responses):
    original = cluster.config
    begun = in_parallel(lambda _: responses.create(**ASKED, **ENDLESS).id, range(8))
    try:
        cluster.apply(original | {"ingress": {"replicas": {"min": 1, "max": 1}}})
        wait_until(lambda: len(ingresses(cluster, state=None)) == 1)
        bounds = {"min": 1, "max": 2, "target_requests": 4, "upscale_delay_s": 1}
        cluster.apply(original | {"ingress": {"replicas": bounds}})
        wait_until(lambda: len(ingresses(cluster)) == 2, 120)
    finally:
        ended = [responses.cancel(response_id).status for response_id in begun]
        cluster.apply(original)
    assert set(ended) <= {"cancelled", "incomplete"}
    wait_until(lambda: all(records(cluster, response_id) for response_id in begun), 30)
    found = [record for response_id in begun for record in records(cluster, response_id)]
    assert len(found) == len(begun)
    assert any(record["takeovers"] for record in found)
