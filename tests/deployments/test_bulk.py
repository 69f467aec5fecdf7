import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guiderail import limits
from guiderail.deployments import bulk, messages
from guiderail.deployments.messages import EngineRequest, Prepared, PrepareRequest, Refusal
from guiderail.parsers.sampling import Sampling

LARGE = (b"\x01" * limits.HUGE_BYTES, b"", b"last")


def prepared_with(images):
    return Prepared(messages.pack_ids([1, 2]), "digest", None, tuple(images), left_out=("audio",))


def request_with(images):
    return EngineRequest("turn", prepared_with(images), Sampling(), generated=(7,), resumed=True)


@given(st.lists(st.binary(max_size=300), max_size=20))
async def test_small_images_travel_as_the_bytes_of_an_ordinary_message(images):
    reply, request = await bulk.encode(prepared_with(images)), request_with(images)
    assert isinstance(reply, bytes)
    assert await bulk.decode_reply(reply) == prepared_with(images)
    assert bulk.decode_request(await bulk.encode(request)) == request


async def test_a_replica_of_an_earlier_release_reads_a_large_message():
    reply, request = await bulk.encode(prepared_with(LARGE)), await bulk.encode(request_with(LARGE))
    assert isinstance(request, numpy.ndarray)
    assert messages.prepare_replies.decode(reply) == prepared_with(LARGE)
    assert messages.engine_requests.decode(request) == request_with(LARGE)


async def test_large_images_pass_from_a_preprocessor_to_an_engine_as_views():
    stored = await bulk.encode(prepared_with(LARGE))
    prepared = await bulk.decode_reply(stored)
    stored[:] = 0  # The object store may now use it for something else.
    payload = await bulk.encode(EngineRequest("turn", prepared, Sampling()))
    arrived = bulk.decode_request(payload)
    assert arrived == EngineRequest("turn", prepared_with(LARGE), Sampling())
    assert numpy.shares_memory(numpy.frombuffer(arrived.prepared.images[0], "B"), payload)


async def test_a_huge_request_can_be_refused():
    refusal = Refusal("too long", "messages")
    assert await bulk.decode_reply(numpy.frombuffer(messages.encode(refusal), "B")) == refusal


@pytest.mark.parametrize("size", [10, limits.HUGE_BYTES])
async def test_a_prompt_fills_its_gap(size):
    prompt = messages.encode("x" * size)
    payload = await bulk.filled(PrepareRequest("id", "model", bulk.GAP, context=9), [[prompt]])
    request = messages.prepare_requests.decode(payload)
    assert (bytes(request.prompt), request.context) == (prompt, 9)
