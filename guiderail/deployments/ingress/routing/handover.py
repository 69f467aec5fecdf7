"""The part of a turn's state that says whether a prefiller reads its prompt first. It does no I/O.

Whatever goes wrong here, the turn goes on to its decoder without a lease.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from guiderail.deployments.claims import PLAIN, Claim
from guiderail.deployments.ingress.routing.replica_order import Need, pick
from guiderail.deployments.ingress.routing.view import PoolView, ReplicaView
from guiderail.deployments.messages import Declined, Delta, EngineReply, Lease, Refusal
from guiderail.deployments.settings import ModelSettings

OUTCOMES = ("leased", "costly", "refused", "full", "unavailable", "lost", "slow")
# A replica that lives sends something every five seconds.
_QUIET_S = 8.0
# How many tokens a prefiller may compute for each that it spares the decoder.
_MOST_WORK = 4


class Prefill(NamedTuple):
    pool: PoolView
    replica: ReplicaView
    new_tokens: int
    since: float
    until: float
    claim: Claim = PLAIN

    def gives_up(self, replies: list[EngineReply], quiet_s: float, now: float) -> bool:
        """A replica that drains leaves the view, and still finishes what it has admitted."""
        is_gone = self.replica.name not in self.pool.replicas or not self.replica.is_up(now)
        return now >= self.until or quiet_s >= _QUIET_S or (is_gone and not replies)


class WakePrefillers(NamedTuple):
    """The turn does not wait for them."""

    most_s: float


@dataclass
class Handover:
    outcomes: list[str] = field(default_factory=list)
    """One of `OUTCOMES` for each time that the turn had enough new tokens."""
    _is_settled: bool = False
    _lease: Lease | None = None
    _ends_at: float = 0.0
    _waited_s: float = 0.0
    _declined: dict[str, str] = field(default_factory=dict)

    def next(
        self, model: ModelSettings, pool: PoolView, decoder: ReplicaView, need: Need, written: int
    ) -> Prefill | WakePrefillers | None:
        """None once the turn is ready for `decoder`. It has `written` tokens beyond its prompt."""
        if model.prefill is None or self._is_settled:
            return None
        now, lacking = need.now, decoder.new_tokens(need.prompt, need.now) + written
        if lacking < model.prefill.min_new_tokens:
            return None
        # A resumed turn too is better off at its decoder than in a long queue here.
        need = need._replace(resumed=False, declined=self._declined)
        picked = pick((one for one in pool.replicas.values() if _pair(one, decoder, now)), need)
        if not isinstance(picked, ReplicaView):
            self._settle("full" if "full" in picked else "unavailable")
            return None if pool.replicas else WakePrefillers(model.wake_timeout_s)
        new_tokens = picked.new_tokens(need.prompt, now) + written
        may_read_it = model.kv_tiers is not None and model.kv_tiers.directory is not None
        if new_tokens > _MOST_WORK * lacking and not may_read_it:
            self._settle("costly")
            return None
        until = now + model.prefill.timeout_s - self._waited_s
        return Prefill(pool, picked, new_tokens, now, until, need.claim)

    def ended(self, step: Prefill, replies: list[EngineReply], now: float) -> None:
        """Takes all that the prefiller said before it finished, was lost or was given up on."""
        self._waited_s += now - step.since
        match replies:
            case [*_, Delta(lease=Lease() as lease)]:
                self._lease, self._ends_at = lease, step.since + lease.lasts_s
                self._settle("leased")
            case _ if now >= step.until:
                self._settle("slow")
            case [Declined(reason=reason)]:
                self._declined[step.replica.name] = reason
                if reason == "full":
                    step.replica.found_full(step.claim)
            case [*_, Refusal()]:
                self._settle("refused")
            case _:
                step.replica.shun(now)
                self._settle("lost")

    @property
    def is_leased(self) -> bool:
        return self._is_settled and self.outcomes[-1] == "leased"

    def offer(self, decoder: ReplicaView) -> tuple[Lease | None, float]:
        """The lease, and its end on the decoder's clock. Given once, as a read frees its blocks.

        That clock had passed its report's time when the report was heard, so the end errs early.
        """
        lease, self._lease = self._lease, None
        if lease is None or decoder.report is None:
            return None, 0.0
        return lease, decoder.report.clock + self._ends_at - decoder.heard_at

    def renew(self) -> None:
        """For another decoder. A turn that a prefiller has failed on stays away from them all."""
        if self._is_settled and self.outcomes[-1] not in ("refused", "lost", "slow"):
            self._is_settled = False
            self._declined.clear()

    def _settle(self, outcome: str) -> None:
        self.outcomes.append(outcome)
        self._is_settled = True


def _pair(prefiller: ReplicaView, decoder: ReplicaView, now: float) -> bool:
    if not (prefiller.report and decoder.report):
        return False
    is_same_kv = prefiller.report.pairing == decoder.report.pairing
    return is_same_kv and prefiller.is_fresh(now) and decoder.is_fresh(now)
