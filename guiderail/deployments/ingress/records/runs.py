"""Writes what a run did into its request's record."""

import time

from guiderail.deployments.ingress.record import Entry, Phase, Record, Seconds, Tokens
from guiderail.deployments.ingress.streams.run import EngineRun


def note_run(entry: Entry, run: EngineRun) -> None:
    record, course, first = entry.record, run.course, run.turns[0]
    record.arm, record.reached_arm = run.model, True
    if run.model != course.own_arm:
        record.placing, record.own_arm, record.revision = "fallback", course.own_arm, None
    if run.failure:
        record.fail(run.failure)
    elif not (course.accepted and all(turn.choice.finished for turn in run.turns)):
        record.cancel()
    if first.assignments and (constraint := first.assignments[0].request.prepared.constraint):
        record.constraint = constraint.type.value
    _note_times(record, run, entry.started_at)
    replicas = list(first.timeline.replicas)
    for turn in run.turns:
        record.prefills += turn.state.handover.outcomes
        record.resumes += len(turn.state.losses)
        record.pauses += turn.pauses
        replicas += [name for name, _ in turn.state.losses]
        if turn.admitted:
            replicas.append(turn.admitted.replica)
    record.replicas = list(dict.fromkeys(replicas))
    if course.accepted:
        _note_output(record, run)


def _note_times(record: Record, run: EngineRun, start: float) -> None:
    timeline = run.turns[0].timeline
    timeline.end(time.monotonic())
    record.seconds = Seconds(**{name: rounded(s) for name, s in timeline.seconds.items()})
    if phases := timeline.phases:
        before = "elsewhere" if record.takeovers else "reading"
        record.timeline = [
            Phase(name, rounded(since - start), rounded(until - since), replica)
            for name, since, until, replica in [(before, start, phases[0][1], None), *phases]
        ]
    if run.first_token_at is not None:
        record.seconds.first_token = rounded(run.first_token_at - start)
        seconds = (run.last_token_at - run.first_token_at) * len(run.turns)
        record.seconds.generation = rounded(seconds)


def _note_output(record: Record, run: EngineRun) -> None:
    usage, record.choices = run.usage, len(run.turns)
    record.tokens = Tokens(
        prompt=usage.prompt_tokens,
        cached=usage.cached_tokens,
        completion=usage.completion_tokens,
        reasoning=usage.reasoning_tokens,
    )
    sources = record.tokens.sources
    for turn in run.turns[:: run.n]:
        if turn.choice.generated:
            held = turn.sources or {"gpu": turn.cached_tokens}
            computed = turn.prompt_tokens - sum(held.values())
            for name, count in (*held.items(), ("computed", computed)):
                if count > 0:
                    sources[name] = sources.get(name, 0) + count
    record.left_out = sorted({item.partition(":")[0] for item in run.left_out})
    record.moves = run.turns[0].moves  # Choices beyond the first spread out on purpose.
    for turn in run.turns:
        fit = turn.choice.fit
        if turn.choice.finish_reason:
            record.finish_reasons.append(turn.choice.finish_reason)
        record.calls += fit.calls
        record.answers += fit.answers
        for misfit in fit.misfits:
            record.misfit_answers += misfit.call_index is None
            record.misfit_calls += misfit.call_index is not None


def rounded(seconds: float) -> float:
    """To a microsecond, in a fifth of the time that `round` takes."""
    return int(seconds * 1e6) / 1e6
