"""What an ingress that takes a response over makes of the earlier writers' batches."""

import asyncio
from typing import NamedTuple

import msgspec

from guiderail.deployments.ingress.background.ledger import Job, Kept, Progress
from guiderail.deployments.ingress.journal import Journal
from guiderail.deployments.messages import Admitted

_BATCHES_AT_ONCE = 256

_jobs = msgspec.msgpack.Decoder(Job)
_progress = msgspec.msgpack.Decoder(Progress)


class Inheritance(NamedTuple):
    job: Job
    journal: Journal
    checksum: int


async def inherit(kept: Kept, takeovers: int) -> Inheritance:
    """The job's record gets what has happened so far, as the response may end before it runs."""
    job = _jobs.decode(kept.job)
    entry, record = job.caller.entry, job.caller.entry.record
    entry.take_over()
    if job.arm and job.arm.model != record.arm:
        record.placing, record.own_arm, record.arm = "fallback", record.arm, job.arm.model
        record.revision = None
    journal = Journal(job.arm, taken_over=True, ends_here=False)
    for count, packed in enumerate(kept.progress, 1):
        progress = _progress.decode(packed)
        journal.replies += progress.replies
        for reply in progress.replies:
            if isinstance(reply, Admitted):
                record.tokens.prompt = reply.prompt_tokens
            else:
                record.tokens.cached = reply.cached_tokens
                record.tokens.completion += len(reply.token_ids)
                journal.first_token_at = journal.first_token_at or entry.started_at + progress.age_s
        if not count % _BATCHES_AT_ONCE:
            await asyncio.sleep(0)
    record.takeovers = progress.takeovers + takeovers
    return Inheritance(job, journal, progress.checksum)
