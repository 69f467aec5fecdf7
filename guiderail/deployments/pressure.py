"""How many replicas a pool needs, by what runs out first. Serve's autoscaler acts on it."""

from typing import TYPE_CHECKING, Any

from guiderail.deployments.messages import EngineLoad

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

PRESSURE = "pressure"
"""The name of a replica's figure among Serve's autoscaling metrics."""
CALLS = "calls"
"""And of its calls over links, or its background responses, which Serve does not see."""

# A big model takes minutes to load, so a pool grows before it is full.
_KV_USE_TARGET = 0.75
_RETURNING_TARGET = 0.8
_WHILE_PREEMPTING = 1.5
# One replica's queue says little about how many more would empty it.
_MOST = 2.0


def pressure(load: EngineLoad, *, has_preempted: bool) -> float:
    """The replicas that this one's work is worth."""
    needs = [load.kv_use / _KV_USE_TARGET, _WHILE_PREEMPTING if has_preempted else 0.0]
    # Between turns a conversation holds no block, yet it is dear to push out.
    if load.holdings and load.holdings.kv_tokens:
        needs.append(load.holdings.returning_tokens / load.holdings.kv_tokens / _RETURNING_TARGET)
    # Behind a full batch, `target_requests` decides.
    if load.waiting and load.running < load.max_running:
        needs.append(1 + load.waiting / max(1, load.running))
    return min(_MOST, max(needs))


def replicas_needed(context: "AutoscalingContext") -> tuple[float, dict[str, Any]]:
    """Serve adds the bounds and the delays. A cache alone keeps no idle pool awake."""
    if not context.current_num_replicas:
        return context.target_num_replicas, {}
    figures = context.aggregated_metrics or {}
    requests = context.total_num_requests + sum(figures.get(CALLS, {}).values())
    by_requests = requests / context.config.get_target_ongoing_requests()
    pressures = figures.get(PRESSURE, {})
    return max(by_requests, sum(pressures.values()) if requests else 0), {}
