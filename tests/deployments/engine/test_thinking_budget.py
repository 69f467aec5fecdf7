import pytest

from guiderail.deployments.engine.thinking_budget import BudgetKeeper
from guiderail.deployments.messages import Delta, ThinkingBudget, TokenLogprobs
from guiderail.parsers.conversation import Conversation
from tests.support.model_files import family_of, glm_files, k3_files

THINKING = Conversation((), thinking=True)


@pytest.fixture(params=[(glm_files, "</think>"), (k3_files, "<|close|>think<|sep|>")])
def wire(request):
    files, close = request.param
    family = family_of(files())
    thoughts = family.vocabulary.encode_text("one two three four five six")
    return family, thoughts, family.vocabulary.encode_markup(close)


@pytest.mark.parametrize("resumed_at", [0, 2, 3])
def test_the_budget_is_exact_and_ends_with_the_whole_marker(wire, resumed_at):
    family, thoughts, close = wire
    keeper = BudgetKeeper(family, ThinkingBudget(3, THINKING), tuple(thoughts[:resumed_at]))
    rest = thoughts[resumed_at:]
    kept = keeper.within_budget(Delta(rest, "length", logprobs=[TokenLogprobs(-1)] * len(rest)))
    assert (kept.token_ids, kept.finish_reason) == (thoughts[resumed_at:3], None)
    assert len(kept.logprobs) == len(kept.token_ids)
    assert keeper.spent
    assert keeper.close_reasoning(max_tokens=100) == Delta(close)
    assert keeper.generated == thoughts[:3] + close and not keeper.spent


def test_a_turn_that_ends_its_own_reasoning_is_left_alone(wire):
    family, thoughts, close = wire
    keeper = BudgetKeeper(family, ThinkingBudget(3, THINKING), ())
    delta = Delta(thoughts[:2] + close + thoughts, "stop")
    assert keeper.within_budget(delta) == delta and not keeper.spent


def test_the_close_never_passes_max_tokens(wire):
    family, thoughts, close = wire
    keeper = BudgetKeeper(family, ThinkingBudget(3, THINKING), tuple(thoughts[:3]))
    assert keeper.close_reasoning(max_tokens=4) == Delta(close[:1])
