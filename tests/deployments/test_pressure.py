import pytest
from ray.serve.config import AutoscalingConfig, AutoscalingContext

from guiderail.deployments.messages import EngineLoad, Holdings
from guiderail.deployments.pressure import CALLS, PRESSURE, pressure, replicas_needed


def of(running=4, returning=0, has_preempted=False, **figures):
    holdings = Holdings(kv_tokens=1000, resident_tokens=1000, returning_tokens=returning)
    load = EngineLoad("", running, 0, 0, max_running=128, holdings=holdings, **figures)
    return pressure(load, has_preempted=has_preempted)


@pytest.mark.parametrize(
    "figures", [{"kv_use": 0.8}, {"returning": 850}, {"waiting": 1}, {"has_preempted": True}]
)
def test_each_thing_that_runs_out_asks_for_another_replica_long_before_the_batch_is_full(figures):
    assert of(**figures) > 1


def test_a_replica_with_room_asks_for_less_than_itself():
    assert 0.5 < of(kv_use=0.5, returning=700) < 1


def test_a_cache_full_of_requests_that_never_came_back_asks_for_nothing():
    assert of() == 0


def test_a_queue_behind_a_full_batch_is_left_to_the_count_of_requests():
    assert of(running=128, waiting=60) == 0


def test_one_replica_asks_for_two_at_most():
    assert of(running=1, waiting=100, returning=9000) == 2


def needed(requests, *pressures, calls=()):
    metrics = {PRESSURE: dict(enumerate(pressures))} if pressures else {}
    metrics |= {CALLS: dict(enumerate(calls))} if calls else {}
    config = AutoscalingConfig(max_replicas=9, target_ongoing_requests=96)
    rest = None, 0, 9, {}, None, None, None, config
    return replicas_needed(AutoscalingContext(*[None] * 3, 2, 2, [], requests, 0, metrics, *rest))[
        0
    ]


def test_a_pool_needs_the_greater_of_what_requests_and_pressure_ask_for():
    assert needed(46, 1.25, 1.25) == 2.5
    assert needed(288, 0.25, 0.25) == needed(288) == 3


def test_calls_over_links_count_as_requests():
    assert needed(48, calls=[96, 144]) == 3
    assert needed(0, 1.0, 1.0, calls=[0.01]) == 2


def test_an_idle_pool_may_sleep_whatever_it_has_cached():
    assert needed(0, 1.0, 1.0) == 0
