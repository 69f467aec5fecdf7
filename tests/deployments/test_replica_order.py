from collections import Counter

from guiderail.deployments.ingress.routing.replica_order import order_replicas

IDLE = dict.fromkeys("abcd", 0)
CONVERSATIONS = [f"conversation {number}" for number in range(1000)]


def first(loads, affinity, avoid=()):
    return order_replicas(loads, affinity, avoid)[0]


def test_conversations_spread_evenly_and_ignore_the_order_of_replicas():
    homes = [first(IDLE, conversation) for conversation in CONVERSATIONS]
    assert all(200 < count < 300 for count in Counter(homes).values())
    assert homes == [first(dict.fromkeys("dcba", 0), one) for one in CONVERSATIONS]


def test_a_new_replica_takes_only_its_own_share():
    for conversation in CONVERSATIONS:
        assert first(IDLE | {"e": 0}, conversation) in ("e", first(IDLE, conversation))


def test_a_conversation_stays_until_its_replica_is_much_busier():
    home = first(IDLE, "talk")
    assert first(IDLE | {home: 3}, "talk") == home
    assert first(IDLE | {home: 4}, "talk") != home
    busy = dict.fromkeys(IDLE, 100)
    assert first(busy | {home: 120}, "talk") == home
    assert first(busy | {home: 140}, "talk") != home


def test_a_failed_replica_comes_last_however_idle_it_is():
    home = first(IDLE, "talk")
    loads = dict.fromkeys(IDLE, 50) | {home: 0}
    assert order_replicas(loads, "talk", [home])[-1] == home
    assert order_replicas({home: 0}, "talk", [home]) == [home]


def test_without_a_conversation_the_idlest_replica_is_first():
    assert order_replicas({"a": 2, "b": 0, "c": 1}, None, ()) == ["b", "c", "a"]
