from collections import Counter

import pytest

from guiderail.deployments.ingress.contract import Caller, PackedPrompt
from guiderail.deployments.ingress.routing.arms import (
    conversation_name,
    opening,
    order_arms,
    served_name,
)
from guiderail.deployments.settings import ServingSettings
from guiderail.errors import RequestError
from guiderail.parsers.conversation import Conversation, Message

CALLERS = [f"caller {number}" for number in range(10_000)]


def arms_of(weights, route="assistant"):
    return [order_arms(route, weights, caller)[0] for caller in CALLERS]


def test_traffic_splits_by_weight():
    shares = Counter(arms_of({"a": 70, "b": 20, "c": 10}))
    assert [shares[arm] / len(CALLERS) for arm in "abc"] == pytest.approx(
        [0.7, 0.2, 0.1], abs=0.015
    )


@pytest.mark.parametrize(
    ("before", "after", "share"),
    [
        ({"a": 90, "b": 10}, {"a": 75, "b": 25}, 0.15),
        ({"a": 40, "c": 40, "b": 20}, {"a": 25, "c": 25, "b": 50}, 0.30),
        ({"a": 1, "c": 1}, {"a": 1, "c": 1, "b": 2}, 0.50),
    ],
)
def test_new_weights_move_only_the_share_that_must_move(before, after, share):
    moves = [new for old, new in zip(arms_of(before), arms_of(after), strict=True) if old != new]
    assert set(moves) == {"b"}
    assert len(moves) / len(CALLERS) == pytest.approx(share, abs=0.015)


def test_callers_keep_their_arms_from_release_to_release():
    assert "".join(arms_of({"a": 1, "b": 1})[:24]) == "bbbbbabbbbbabbaababbbaab"


def test_two_routes_split_their_callers_independently():
    even = {"a": 1, "b": 1}
    same = sum(x == y for x, y in zip(arms_of(even, "one"), arms_of(even, "two"), strict=True))
    assert same / len(CALLERS) == pytest.approx(0.5, abs=0.02)


def test_an_arm_of_weight_zero_is_not_even_a_fallback():
    assert sorted(order_arms("r", {"a": 1, "b": 0, "c": 1}, "caller")) == ["a", "c"]


def test_later_turns_have_the_opening_of_the_first():
    start = (Message("system", ("Be brief.",)), Message("user", ("Hello",)))
    later = (*start, Message("assistant", ("Hi",)), Message("user", ("More",)))
    other = (start[0], Message("user", ("Good day",)))
    assert opening(Conversation(start)) == opening(Conversation(later))
    assert opening(Conversation(start)) != opening(Conversation(other))


@pytest.mark.parametrize("absent", range(4))
def test_the_first_name_that_is_present_names_a_conversation(absent):
    names = [None] * absent + ["session", "agent", "cache key", "opening"][absent:]
    caller = Caller("id", session=names[0], agent_session=names[1])
    prompt = PackedPrompt(b"", b"", opening=names[3], huge=False)
    assert conversation_name(caller, prompt, names[2]) == names[absent]


ALIASES = {"big": ["claude-*", "gpt-4.1"], "small": ["claude-*haiku*", "gpt-4.1*"], "claude-2": []}
SERVED = ServingSettings(
    models={name: {"source": name, "aliases": aliases} for name, aliases in ALIASES.items()},
    routes={"claude-route": {"big": 1}},
)


@pytest.mark.parametrize(
    ("asked", "served"),
    [
        ("claude-opus-4-5[1m]", "big"),
        ("claude-3-5-haiku-latest", "small"),
        ("gpt-4.1", "big"),
        ("gpt-4.1-mini", "small"),
        ("claude-2", "claude-2"),
        ("claude-route", "claude-route"),
    ],
)
def test_a_name_outranks_an_alias_and_the_closest_alias_wins(asked, served):
    assert served_name(SERVED, asked) == served


@pytest.mark.parametrize("asked", ["gpt-4x1", "Claude-3", "my-claude-3", "*", ""])
def test_any_other_name_is_a_404(asked):
    with pytest.raises(RequestError, match="Served: big, small") as refusal:
        served_name(SERVED, asked)
    assert (refusal.value.status, refusal.value.param) == (404, "model")
