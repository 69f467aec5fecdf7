"""Runs one background response for as long as this ingress holds its lease.

One task reads the run, and another stores what that has read. Clients are sent only what is
stored, so tokens that die with an ingress were seen by nobody.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import zstandard

from guiderail import limits
from guiderail.deployments.ingress.background.inheritance import inherit
from guiderail.deployments.ingress.background.ledger import (
    Batch,
    Fields,
    Job,
    Ledger,
    Progress,
    Step,
)
from guiderail.deployments.ingress.background.transcript import Transcript
from guiderail.deployments.ingress.contract import PackedPrompt, Pipeline, Run
from guiderail.deployments.ingress.journal import Journal
from guiderail.deployments.ingress.record import Entry
from guiderail.deployments.messages import encode
from guiderail.errors import RequestError
from guiderail.parsers.dialects.encoding import to_json
from guiderail.parsers.dialects.generation import Generation
from guiderail.parsers.dialects.responses.background import stored_error
from guiderail.parsers.dialects.responses.encoder import ResponseObject, ResponsesEncoder

logger = logging.getLogger("ray.serve")

BATCH_S = 0.2
RENEW_S = 1.0
_STEPS_AT_ONCE = 256
_PASSING = (429, 503)


class Work(NamedTuple):
    """A decoded request."""

    generation: Generation[PackedPrompt]
    encoder: Callable[..., Any]
    record: Callable[[ResponseObject], Awaitable[Fields]]
    """What is stored of the finished response."""
    size: int


Reread = Callable[[Job, bytes], Awaitable[Work]]
"""Decodes a job's stored request."""


class Writer:
    def __init__(self, ledger: Ledger, pipeline: Pipeline, key: str, name: str) -> None:
        self.size = 0
        """Of its request."""
        self._ledger = ledger
        self._pipeline = pipeline
        self._keys = [key]
        self._name = name
        self._journal = Journal()
        self._entry = Entry()
        self._holds_entry = False
        self._run: Run | None = None
        self._transcript: Transcript | None = None
        self._inherited = 0
        """How many batches earlier writers have made."""
        self._batches: list[Batch] = []
        self._batched_replies = 0
        self._stored = 0
        """How many of its own batches Redis has."""
        self._step: Step = "go"
        self._ending: Fields = {}
        self._gives_up = False
        """It could not resume for now, and lets its lease end."""
        self._urgent = asyncio.Event()

    async def begin(self, job: Job, work: Work, fields: Fields) -> tuple[Run, ResponsesEncoder]:
        """Returns once the response is stored as queued. `write` must follow, or `withdraw`."""
        self._entry = entry = job.caller.entry
        run, transcript = await self._open(job, work, (0, 0))
        try:
            entry.record.response_id = job.identity.response_id
            queued = zstandard.compress(to_json(transcript.encoder.queued()), 1)
            job = msgspec.structs.replace(job, arm=self._journal.arm)
            first = {**fields, "response": queued, "job": encode(job), "status": "queued"}
            self._seal()
            await self._ledger.write(self._keys, self._name, "begin", 0, self._batches, first)
        except BaseException as failure:
            if isinstance(failure, Exception):
                entry.record.fail(failure)
            run.close()
            raise
        self._stored = len(self._batches)
        self._hold(entry)
        return run, transcript.encoder

    async def withdraw(self) -> None:
        """The first write may have arrived though it failed, and no client knows of it."""
        while self._batches:
            with suppress(RequestError):
                await self._ledger.forget(self._keys[0])
                return
            await asyncio.sleep(RENEW_S)

    async def write(self, work: Work) -> None:
        await self._store_beside(self._read(work))

    async def take_over(self, takeovers: int, reread: Reread) -> None:
        await self._store_beside(self._resume(takeovers, reread))

    def release(self) -> None:
        """Stores what it has, and leaves the rest to whoever looks next."""
        if self._step == "go":
            self._step = "release"
            self._urgent.set()

    def _hold(self, entry: Entry) -> None:
        """Only the writer that ends the response lets go, so no other ingress has a record."""
        self._entry, self._holds_entry = entry, True
        entry.holds += 1

    async def _open(self, job: Job, work: Work, stored: tuple[int, int]) -> tuple[Run, Transcript]:
        self.size = work.size
        self._keys += job.logs
        self._run = run = await self._pipeline.open(work.generation, job.caller, self._journal)
        encoder = work.encoder(run, background=job.identity)
        has_logprobs = work.generation.sampling.logprobs is not None
        self._transcript = Transcript(encoder, has_logprobs=has_logprobs, stored=stored)
        return run, self._transcript

    async def _resume(self, takeovers: int, reread: Reread) -> None:
        if (kept := await self._ledger.load(self._keys[0])) is None:
            return  # It was deleted, as the next write will hear.
        job, self._journal, checksum = await inherit(kept, takeovers)
        self._inherited, self._batched_replies = len(kept.progress), len(self._journal.replies)
        self._hold(job.caller.entry)
        logger.warning("Request %s is taken over from another ingress", job.caller.request_id)
        if takeovers > limits.BACKGROUND_TAKEOVERS:
            message = f"{takeovers - 1} takeovers in a row did not get this response any further."
            raise RequestError(message, code="internal_error", status=500)
        work = await reread(job, kept.request)
        await self._open(job, work, (kept.events, checksum))
        await self._read(work)

    async def _read(self, work: Work) -> None:
        run, transcript = self._run, self._transcript
        assert run
        assert transcript
        while (steps := await run.read(None if transcript.has_begun else BATCH_S)) is not None:
            if self._journal.replies:
                transcript.begin()
            for count, (_, events) in enumerate(steps, 1):
                transcript.feed(events)
                if not count % _STEPS_AT_ONCE:
                    await asyncio.sleep(0)
        transcript.end()
        response = transcript.encoder.whole()
        self._end({**await work.record(response), "status": response["status"]})

    async def _store_beside(self, reading: Awaitable[None]) -> None:
        reader = asyncio.ensure_future(reading)
        reader.add_done_callback(self._reader_ended)
        ends_here = False
        try:
            ends_here = await self._store()
        finally:
            reader.cancel()
            self._journal.ends_here = ends_here
            if self._run:
                self._run.close()
            if ends_here and self._holds_entry:
                if not self._run:
                    self._entry.record.cancel()
                self._pipeline.release(self._entry)

    def _reader_ended(self, reader: asyncio.Future[None]) -> None:
        if reader.cancelled() or (error := reader.exception()) is None:
            return
        if not isinstance(error, RequestError):
            logger.error("A background response failed", exc_info=error)
            error = RequestError("The server failed", code="internal_error", status=500)
        if self._run is None and error.status in _PASSING:
            self._gives_up = True
        else:
            self._entry.record.fail(error)
            self._end({"status": "failed", "error": stored_error(error)})

    async def _store(self) -> bool:
        """Whether the response has ended with this writer."""
        written_at = time.monotonic()
        while not self._gives_up:
            with suppress(TimeoutError):
                async with asyncio.timeout(BATCH_S):
                    await self._urgent.wait()
            self._urgent.clear()
            self._seal()
            step, batches = self._step, self._batches[self._stored :]
            if step == "go" and not batches and time.monotonic() < written_at + RENEW_S:
                continue
            first = self._inherited + self._stored
            try:
                outcome = await self._ledger.write(
                    self._keys, self._name, step, first, batches, self._fields()
                )
            except RequestError:
                if step == "release" or time.monotonic() > written_at + self._ledger.expiry_s:
                    return False
                await asyncio.sleep(RENEW_S)
                continue
            written_at = time.monotonic()
            if outcome in ("ended", "lost") or step == "release":
                return outcome == "ended"
            if isinstance(outcome, int):
                self._stored = max(0, min(outcome - self._inherited, len(self._batches)))
            elif self._run:  # An heir first opens the run, which counts more exactly.
                self._end({})
        return False

    def _seal(self) -> None:
        """Replies are noted before their events are made, so no stored event lacks its tokens."""
        transcript, entry = self._transcript, self._entry
        if transcript is None or not transcript.has_caught_up:
            return
        frames, replies = transcript.take(), self._journal.replies[self._batched_replies :]
        if frames or replies:
            self._batched_replies += len(replies)
            age_s, takeovers = time.monotonic() - entry.started_at, entry.record.takeovers
            progress = encode(Progress(replies, transcript.checksum, age_s, takeovers))
            self._batches.append(Batch(zstandard.compress(frames, 1), transcript.events, progress))

    def _fields(self) -> Fields:
        if self._step == "end":
            return self._ending
        return {"status": "in_progress"} if self._transcript and self._transcript.has_begun else {}

    def _end(self, fields: Fields) -> None:
        if self._step != "end":
            self._step, self._ending = "end", fields
            self._urgent.set()
