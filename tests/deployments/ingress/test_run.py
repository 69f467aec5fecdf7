"""The order in which a run starts its choices. Turns themselves are tested in tests/e2e."""

import asyncio

import pytest

from guiderail.deployments.ingress.streams.run import EngineRun
from guiderail.errors import RequestError


class WaitingTurn:
    def __init__(self):
        self.started = False
        self.verdict = asyncio.get_running_loop().create_future()

    async def run(self, emit, on_admitted):
        self.started = True
        await self.verdict
        on_admitted()
        await asyncio.Event().wait()


async def started(turns):
    for _ in range(10):
        await asyncio.sleep(0)
    return [turn.started for turn in turns]


async def test_choices_start_together():
    turns = [WaitingTurn() for _ in range(3)]
    run = EngineRun("request", "model", turns, 3)
    assert await started(turns) == [True, True, True]
    run.close()


async def test_choices_of_a_long_prompt_start_one_by_one_and_not_after_a_refusal():
    turns = [WaitingTurn() for _ in range(3)]
    run = EngineRun("request", "model", turns, 3, one_by_one=True)
    assert await started(turns) == [True, False, False]
    turns[0].verdict.set_result(None)
    assert await started(turns) == [True, True, False]
    turns[1].verdict.set_exception(RequestError("The queue is full", status=429))
    with pytest.raises(RequestError, match="full"):
        await run.admission()
    assert await started(turns) == [True, True, False]
