"""Bodies that arrive too slowly, or too many at once."""

import asyncio
import json

import pytest

from guiderail import limits
from tests.support.replayed_api import HELLO

PATH = "/v1/chat/completions"


def padded(size):
    return json.dumps({"model": "glm47", "messages": HELLO}).encode().ljust(size)


async def in_pieces(content, size, pause_s):
    for start in range(0, len(content), size):
        yield content[start : start + size]
        await asyncio.sleep(pause_s)


@pytest.mark.parametrize(
    ("piece", "pause_s", "status"),
    [(900, 30, 408), (1, 0.02, 408), (100, 0.05, 200)],
    ids=["stalls after a fast start", "drips", "slow but steady"],
)
async def test_a_body_must_keep_coming(api, monkeypatch, piece, pause_s, status):
    monkeypatch.setattr(limits, "BODY_PAUSE_S", 0.4)
    monkeypatch.setattr(limits, "BODY_BYTES_A_S", 200)
    response = await api.http.post(PATH, content=in_pieces(padded(1000), piece, pause_s))
    assert response.status_code == status
    assert status == 200 or response.json()["error"]["code"] == "body_timeout"


async def test_huge_bodies_leave_room_for_ordinary_ones_and_every_ending_frees_its_bytes(
    api, monkeypatch
):
    async def status_of(size):
        return (await api.http.post(PATH, content=padded(size))).status_code

    async def hold(size):
        async def content():
            yield padded(size)
            arrived.set()
            await asyncio.Event().wait()

        arrived = asyncio.Event()
        holders.append(asyncio.create_task(api.http.post(PATH, content=content())))
        await arrived.wait()

    for name, size in {"HUGE_BYTES": 1000, "HELD_HUGE_BYTES": 3000, "HELD_BYTES": 4000}.items():
        monkeypatch.setattr(limits, name, size)
    holders = []
    await hold(2500)
    assert [await status_of(size) for size in (1200, 1000, 1000)] == [429, 200, 200]
    await hold(1000)
    assert [await status_of(size) for size in (1000, 500)] == [429, 200]
    for holder in holders:
        holder.cancel()
    await asyncio.wait(holders)
    holders.clear()
    await asyncio.wait_for(hold(3000), 10)
    holders[0].cancel()
