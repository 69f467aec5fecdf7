"""What a turn would cost at each replica, in seconds. `docs/internals.md` explains the terms."""

from collections.abc import Sequence
from statistics import median

from guiderail.deployments.claims import PLAIN, Claim
from guiderail.deployments.ingress.routing.view import Outline, ReplicaView

# A prefill also stalls the replica's other streams, and the prefills that come behind it.
_PREFILL_WEIGHT = 4
# A newcomer to a full cache pushes out others, which then have to be prefilled again.
_ROOM_WEIGHT = 16
# It will grow, however much of its opening is there already.
_MOST_GROWTH_TOKENS = 32_768
# How much longer a turn takes in a full batch than alone.
_CROWDING = 0.25
_NEGLIGIBLE_TOKENS = 512


def cheapest(
    replicas: Sequence[ReplicaView], prompt: Outline, now: float, claim: Claim = PLAIN
) -> list[ReplicaView]:
    """The replicas between which there is little to choose."""
    # A pool's replicas are alike, so their measurements differ by noise.
    token_s = median(replica.holdings.prefill_token_s for replica in replicas)
    turn_s = median(replica.holdings.turn_s for replica in replicas)

    def cost(replica: ReplicaView) -> float:
        new_tokens = replica.new_tokens(prompt, now)
        tokens: float = _PREFILL_WEIGHT * new_tokens
        if not replica.is_home_of(prompt, now):
            brought = new_tokens + min(prompt.tokens, _MOST_GROWTH_TOKENS)
            tokens += _ROOM_WEIGHT * brought * replica.fill
        crowd_s = turn_s * _crowd(replica, claim)
        return tokens * token_s + replica.backlog_s(token_s, now) + crowd_s

    costs = list(map(cost, replicas))
    most_s = min(costs) + _NEGLIGIBLE_TOKENS * token_s
    return [replica for replica, cost_s in zip(replicas, costs, strict=True) if cost_s <= most_s]


def _crowd(replica: ReplicaView, claim: Claim) -> float:
    """In turns: the slower steps of a larger batch, and the wait for a place in it."""
    if not replica.report or not (batch := replica.report.max_running):
        return 0
    ahead = replica.load + 1 - batch if replica.would_queue(claim) else 0
    return (_CROWDING * replica.load + ahead) / batch
