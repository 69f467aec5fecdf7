"""The state machine's rules that the scripted pools seldom reach, one step at a time."""

import pytest

from guiderail.deployments.engine.trial import Trial
from guiderail.deployments.ingress.routing.turn_state import Course, Send, TurnState, Wait
from guiderail.deployments.ingress.routing.view import PoolView
from guiderail.deployments.messages import Admitted, Declined, Delta, EngineLoad
from guiderail.deployments.settings import FrontSettings
from guiderail.errors import RequestError


def show(view, *names, digest="files", at=0):
    load = EngineLoad("", 0, 0, 100, 0, 0, 0, 1.0, 4, 4, digest)
    view.update(dict.fromkeys(names, (at, load)), at)


def sent(arms="a", **model):
    """A turn, and the replica that it was sent to."""
    views = {arm: PoolView() for arm in arms}
    for view in views.values():
        show(view, "one", "two")
    models = {arm: {"source": arm, "replicas": {"min": 2}} | model for arm in arms}
    state = TurnState(Course("talk", views, FrontSettings(models=models), "a"), "files")
    return state, state.next(0).replica


@pytest.mark.parametrize("is_held", [False, True])
def test_a_replica_that_drains_keeps_only_a_turn_that_it_holds(is_held):
    state, replica = sent()
    if is_held:
        state.served(by_delta=False)
    assert not state.gives_up(replica, 0, 0)
    show(state.course.pool)
    assert state.gives_up(replica, 0, 0) is not is_held


def test_a_request_that_kills_replicas_before_they_admit_it_is_stopped():
    state, replica = sent()
    with pytest.raises(RequestError, match="3 engines failed"):
        for _ in range(3):
            state.declined(replica, Declined(replica.name, "lost"), 0, 0)


def test_a_turn_that_was_held_once_waits_for_a_place_though_its_client_has_no_headers():
    state, _ = sent("ab")
    state.served(by_delta=False)
    for one in state.course.pool.replicas.values():
        state.declined(one, Declined(one.name, "busy"), 0, 0)
    assert not state.course.accepted
    assert isinstance(state.next(0), Wait)


def test_a_stream_is_never_tokenized_again_for_other_files():
    state, replica = sent()
    state.served(by_delta=True)
    state.declined(replica, Declined(replica.name, "dead"), 5, 0)
    show(state.course.pool, "new", digest="other files", at=1)
    assert isinstance(state.next(1), Wait)
    show(state.course.pool, "old", at=5)
    assert isinstance(state.next(5), Send)


@pytest.mark.parametrize("spare_replica", [True, False])
def test_only_with_a_spare_replica_is_a_request_kept_from_one(spare_replica):
    crashing, replica = sent(spare_replica=spare_replica)
    crashing.served(by_delta=True)
    crashing.declined(replica, Declined(replica.name, "dead", crashed=True), 5, 0)
    assert crashing.course.suspect is spare_replica
    with_choices, replica = sent(spare_replica=spare_replica)
    with_choices.course.spare_one(replica.name, 0)
    assert (with_choices.course.spared is not None) is spare_replica


@pytest.mark.parametrize("ending", ["a token", "leaving"])
async def test_a_trial_ends_with_the_turns_next_token_or_with_the_turn(ending):
    async def replies():
        yield Admitted("one", 1, 9)
        yield Delta([7])

    trial = Trial("one")
    first = trial.of(replies())
    await anext(first)
    assert [reply async for reply in trial.of(replies())] == [Declined("one", "busy")]
    await (anext(first) if ending == "a token" else first.aclose())
    assert len([reply async for reply in trial.of(replies())]) == 2
