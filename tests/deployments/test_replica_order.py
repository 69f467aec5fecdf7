from collections import Counter

from guiderail.deployments.replica_order import order_replicas

from guiderail.deployments.ingress.routing.replica_order import Need, pick
from guiderail.deployments.ingress.routing.view import FRESH_S, Outline, PoolView
from guiderail.deployments.messages import EngineLoad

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


def report(running, taken_at=0, digest="files"):
    return taken_at, EngineLoad("", running, 0, 100, 0, 0, 0, 1.0, 4, 4, digest)


def picks(view, now=0, **need):
    needs = [Need(now, conversation, "files", **need) for conversation in CONVERSATIONS[:50]]
    return {pick(view.replicas.values(), one).name for one in needs}


def view_with(**reports):
    view = PoolView()
    view.update(reports, 0)
    return view


def test_a_replica_that_has_not_reported_is_not_taken_for_idle():
    assert picks(view_with(busy=report(7), unknown=None)) == {"busy"}
    assert picks(view_with(full=report(8), unknown=None)) == {"unknown"}


def test_a_report_expires_however_often_serve_repeats_it():
    view = view_with(busy=report(7), silent=report(0))
    assert picks(view) == {"silent"}
    view.update({"busy": report(7, taken_at=FRESH_S), "silent": report(0)}, FRESH_S)
    assert picks(view, FRESH_S) == {"busy"}


def test_when_all_reports_are_old_the_last_figures_still_count():
    assert picks(view_with(busy=report(7), idle=report(0)), 10 * FRESH_S) == {"idle"}


def test_a_resumed_turn_goes_where_it_need_not_queue_and_not_where_it_failed():
    view = view_with(queueing=report(4), free=report(3))
    prompt = Outline(conversation=1, tokens=5000)
    view.replicas["queueing"].expect(prompt.conversation, prompt.tokens, 0)
    assert picks(view, prompt=prompt) == {"queueing"}
    assert picks(view, prompt=prompt, resumed=True) == {"free"}
    assert picks(view, prompt=prompt, resumed=True, failed=["free"]) == {"queueing"}


def test_with_no_replica_to_pick_the_reasons_are_given():
    view = view_with(a=report(8), b=report(0, digest="other"), c=report(0), d=report(0), e=None)
    view.replicas["d"].shun(0)
    need = Need(0, "talk", "files", spared="c", declined={"e": "busy"})
    assert pick(view.replicas.values(), need) == {"full", "stale", "spared", "down", "busy"}
