"""The state machine of a turn: its retries, fallbacks and resumes. It does no I/O.

`TurnState.next` gives the step to take, or raises the turn's error. Its other methods say what
came of a step.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from guiderail.deployments.claims import PLAIN, Claim
from guiderail.deployments.ingress.routing.handover import Handover, Prefill, WakePrefillers
from guiderail.deployments.ingress.routing.replica_order import Need, pick, reason_for_move
from guiderail.deployments.ingress.routing.view import Outline, PoolView, ReplicaView
from guiderail.deployments.messages import Declined, EngineReply
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import ENGINES_LOST, RequestError

MOST_RESUMES = 3
# Time for an ingress and its preprocessors to hear of a model's new files.
_STALE_S = 1.0
_FIRST_REPORT_S = 2.0


class Prepare(NamedTuple):
    model: str


class Send(NamedTuple):
    replica: ReplicaView
    new_tokens: int
    """Those of the prompt that it seems not to have cached."""
    moves_for: str | None
    """Why the conversation leaves another replica, if it does."""


class Wait(NamedTuple):
    """For a change in the pool."""

    most_s: float


def engines_lost(count: int) -> RequestError:
    message = f"{count} engines failed while they served this request"
    return RequestError(message, code=ENGINES_LOST, status=500)


def overloaded(model: str) -> RequestError:
    return RequestError(f"The queue of {model!r} is full", code="overloaded", status=429)


@dataclass
class Course:
    """What the turns of one request share."""

    conversation: str
    arms: Mapping[str, PoolView]
    """The request's own arm, then those to fall back to."""
    settings: FrontSettings
    model: str
    accepted: bool = False
    """The client may have its headers: the arm is fixed, and nothing is refused as overload."""
    suspect: bool = False
    spared: str | None = None
    prefillers: Mapping[str, PoolView] = field(default_factory=dict)
    """By arm, for those that have `prefill`."""
    claim: Claim = PLAIN

    @property
    def pool(self) -> PoolView:
        return self.arms[self.model]

    @property
    def own_arm(self) -> str:
        return next(iter(self.arms))

    @property
    def may_move(self) -> bool:
        return len(self.arms) > 1 and not self.accepted and not self.suspect

    def spare_one(self, besides: str, now: float) -> None:
        """Keeps the request from the oldest replica, which then outlasts any harm that it does."""
        settings = self.settings.models[self.model]
        ages = {one.name: one.serving_since or 0 for one in self.pool.up(now)}
        ages.pop(besides, None)
        if settings.spare_replica and settings.replicas.max > 1 and self.spared not in ages:
            self.spared = min(ages, key=ages.__getitem__, default=None)


@dataclass
class TurnState:
    course: Course
    table_digest: str | None = None
    """Of the files that the prompt was tokenized with; None while it is not."""
    prompt: Outline = field(default_factory=Outline)
    is_held: bool = False
    """A replica has admitted the attempt that is under way."""
    resumed: bool = False
    losses: list[tuple[str, int]] = field(default_factory=list)
    """Each replica that was lost, and how many tokens the turn had then."""
    on_trial: bool = False
    handover: Handover = field(default_factory=Handover)
    _started: bool = False
    _declined: dict[str, str] = field(default_factory=dict)
    _stale_until: dict[str, float] = field(default_factory=dict)
    _deadline: float = math.inf
    _report_due: float = math.inf

    def next(self, now: float) -> Prepare | Prefill | WakePrefillers | Send | Wait:
        course = self.course
        if course.may_move and not self._can_serve(course.model, now):
            arm = next((arm for arm in course.arms if self._can_serve(arm, now)), course.own_arm)
            if arm != course.model:
                course.model, self.table_digest, self.resumed = arm, None, False
        if now >= self._deadline:
            patience_s = course.settings.models[course.model].wake_timeout_s
            message = f"No replica of {course.model!r} was ready within {patience_s:g} s"
            raise RequestError(message, code="unavailable", status=503)
        if now < self._stale_until.get(course.model, now):
            return self._wait(self._time_left(now))
        if self.table_digest is None:
            if course.pool.is_full(now, course.claim) and not self.resumed:
                raise overloaded(course.model)
            return Prepare(course.model)
        need = self._need(self.table_digest, now)
        picked = pick(course.pool.replicas.values(), need)
        if isinstance(picked, ReplicaView):
            new_tokens = picked.new_tokens(self.prompt, now)
            send = Send(picked, new_tokens, reason_for_move(course.pool, picked, need))
            return self._before(send, need) or send
        if picked & {"full", "busy"}:
            if not course.accepted and not self.resumed:
                raise overloaded(course.model)
            self._deadline = math.inf
            return self._wait(math.inf)  # as in an engine's queue, since this one moves too
        if "stale" in picked and not course.accepted:
            self.prepared(None, now)
            return self.next(now)
        return self._wait(self._time_left(now))

    def prepared(self, table_digest: str | None, now: float) -> None:
        """None says that the model's files are being changed."""
        self.table_digest, self.handover = table_digest, Handover()
        if table_digest is None:
            self._stale_until[self.course.model] = now + _STALE_S
            self._time_left(now)

    def prefilled(self, step: Prefill, replies: list[EngineReply], now: float) -> None:
        self.handover.ended(step, replies, now)
        self._deadline += now - step.since

    def served(self, *, by_delta: bool) -> bool:
        """For each reply of a replica that holds the turn. True once, when the turn has started.

        An engine admits turns for a moment after its death, so admission alone fixes no arm.
        And the other choices, which start next, find a leased prompt cached only once it is read.
        """
        self.is_held, self._deadline = True, math.inf
        if self._started or ((self.course.may_move or self.handover.is_leased) and not by_delta):
            return False
        self._started = self.course.accepted = True
        return True

    def gives_up(self, replica: ReplicaView, quiet_s: float, now: float) -> bool:
        """A node that loses power closes no connection. A live engine sends empty deltas."""
        is_gone = replica.name not in self.course.pool.replicas or not replica.is_up(now)
        too_quiet = quiet_s >= self.course.settings.silent_engine_timeout_s
        return too_quiet or (is_gone and not self.is_held)

    def declined(self, replica: ReplicaView, reply: Declined, tokens: int, now: float) -> None:
        """Ends an attempt that left the turn unfinished."""
        was_held, self.is_held = self.is_held, False
        self.resumed |= was_held
        self.handover.renew()
        self._time_left(now)
        if reply.reason == "full":
            replica.found_full(self.course.claim)
        if reply.reason in ("full", "busy", "stale"):
            self._declined[replica.name] = reply.reason
            return
        replica.shun(now)
        if was_held or reply.reason == "lost":
            self._lost(replica, reply.crashed, tokens, now)

    def _lost(self, replica: ReplicaView, crashed: bool, tokens: int, now: float) -> None:
        """A request that kills engines does so at the same token again. Twice may be bad luck."""
        course, at = self.course, [at for _, at in self.losses]
        if at[-2:] == [tokens, tokens] or len(at) == MOST_RESUMES:
            raise engines_lost(len(at) + 1)
        self.on_trial = at[-1:] == [tokens]
        self.losses.append((replica.name, tokens))
        if (crashed or at) and course.settings.models[course.model].spare_replica:
            course.spare_one(replica.name, now)
            # One that was draining gets no replacement, so the turn cannot wait for that.
            was_draining = replica.name not in course.pool.replicas and replica.serving_since
            course.suspect |= not was_draining

    def _before(self, send: Send, need: Need) -> Prefill | WakePrefillers | Wait | None:
        """A turn that may crash engines is kept from the prefillers too."""
        course = self.course
        if course.model not in course.prefillers or course.suspect or self.on_trial:
            return None
        if send.replica.report is None:  # It has just started, and a lease needs its clock.
            self._report_due = min(self._report_due, need.now + _FIRST_REPORT_S)
            return Wait(self._report_due - need.now) if need.now < self._report_due else None
        model, prefillers = course.settings.models[course.model], course.prefillers[course.model]
        written = self.losses[-1][1] if self.losses else 0
        return self.handover.next(model, prefillers, send.replica, need, written)

    def _can_serve(self, arm: str, now: float) -> bool:
        """Also when it is full, since another arm is for faults, not for load."""
        return now >= self._stale_until.get(arm, now) and bool(self.course.arms[arm].up(now))

    def _need(self, table_digest: str, now: float) -> Need:
        course = self.course
        spared = course.spared if course.suspect or len(course.pool.replicas) > 1 else None
        failed = [name for name, _ in self.losses]
        history = self.resumed, spared, failed, self._declined
        return Need(now, course.conversation, table_digest, *history, self.prompt, course.claim)

    def _wait(self, most_s: float) -> Wait:
        self._declined.clear()
        return Wait(most_s)

    def _time_left(self, now: float) -> float:
        """The clock starts at the first setback since a replica last held the turn."""
        if self._deadline == math.inf:
            self._deadline = now + self.course.settings.models[self.course.model].wake_timeout_s
        return self._deadline - now
