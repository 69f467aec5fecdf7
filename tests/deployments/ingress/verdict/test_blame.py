"""When a guard trips."""

import pytest

from guiderail.deployments.ingress.record import Record
from guiderail.deployments.ingress.verdict.blame import judge, watches
from guiderail.deployments.ingress.verdict.conversations import Conversation, no_changes
from guiderail.deployments.settings import Guard

GUARD = Guard(canary="new", max_error_rate=0.02, max_misfit_rate=0.01, min_conversations=50)
FINE = {"calls": 1}
FAULTS = {
    "error": {"outcome": "error", "status": 500},
    "misfit": {"calls": 1, "misfit_calls": 1},
    "refusal": {"outcome": "refused", "status": 400},
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


def judged(*groups, one_tenant=False, turns=1):
    """A group is a number of conversations, their tenant and arm, and their records' fields."""
    changes = no_changes()
    for count, tenant, arm, fields in groups:
        conversation = Conversation()
        record = Record(**{"tenant": tenant, "arm": arm, "reached_arm": True} | fields)
        for watch in list(watches(record, "new", "tally")) * turns:
            conversation.watch(watch)
        conversation.count(count, changes)
    return judge(GUARD, changes["tally"], one_tenant=one_tenant)


@each_fault
def test_a_canary_that_fails_two_tenants_trips(fault):
    old = (100, "a", "old", FINE), (100, "b", "old", FINE)
    assert judged(*old, (45, "a", "new", fault), (5, "b", "new", fault)).trips
    assert not judged(*old, (44, "a", "new", fault), (5, "b", "new", fault)).trips


@each_fault
def test_one_tenant_cannot_trip_it_however_it_aims_its_bad_requests(fault):
    aimed = (5000, "a", "new", fault), (500, "a", "old", FINE)
    beside_another = judged(*aimed, (3, "b", "new", FINE))
    assert not beside_another.trips
    assert "one tenant" in beside_another.reason
    assert not judged(*aimed, (3, "b", "old", FINE)).trips
    assert not judged((5000, "a", "new", fault)).trips


@each_fault
@pytest.mark.parametrize("one_tenant", [True, False])
def test_a_tenant_alone_on_a_route_is_guarded_but_not_from_itself(fault, one_tenant):
    new = (40, None, "new", FINE), (20, None, "new", fault)
    assert judged(*new, (300, None, "old", FINE), one_tenant=one_tenant).trips
    everywhere = (200, None, "old", FINE), (100, None, "old", fault)
    assert not judged(*new, *everywhere, one_tenant=one_tenant).trips


def test_a_clusters_only_tenant_needs_no_traffic_on_the_other_arm():
    trips = [judged((50, "a", "new", fault), one_tenant=True).trips for fault in FAULTS.values()]
    assert trips == [True, True, False]


def test_a_canary_that_is_down_trips_though_its_callers_are_served():
    found = judged((50, "a", "old", {"placing": "fallback", "own_arm": "new"}))
    assert found == (True, 50, "its error rate is 100.0%, over 2%")


@pytest.mark.parametrize(
    "fields",
    [
        {"placing": "pinned", "outcome": "error"},
        {"placing": "fallback", "own_arm": "old", "outcome": "error"},
        {"outcome": "overloaded", "status": 429},
        {"outcome": "refused", "status": 429},
        {"outcome": "refused", "status": 400, "reached_arm": False},
    ],
    ids=str,
)
def test_what_says_nothing_about_the_canary_is_not_counted(fields):
    found = judged((99, "a", "new", fields), (99, "a", "old", FINE), one_tenant=True)
    assert found == (False, 0, None)


def test_neither_bad_luck_nor_one_long_conversation_trips_it():
    groups = (48, "a", "new", FINE), (2, "a", "new", FAULTS["error"])
    assert judged(*groups, one_tenant=True, turns=300) == (False, 50, None)


@each_fault
def test_a_tenant_that_is_always_refused_does_not_shield_a_failing_canary(fault):
    refused = (60, "a", "new", FAULTS["refusal"]), (60, "a", "old", FAULTS["refusal"])
    assert judged(*refused, (50, "b", "new", fault), (50, "b", "old", FINE)).trips
