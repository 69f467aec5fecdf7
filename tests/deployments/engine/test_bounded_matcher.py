import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import xgrammar

from guiderail.deployments.engine.core import bounded_matcher
from guiderail.deployments.engine.core.bounded_matcher import BoundedMatcher, StepCost
from guiderail.grammar_cache.compiling import compile_constraint
from guiderail.grammar_cache.constraint import Constraint, ConstraintType, Syntax
from tests.support.model_files import family_of, smollm2_files

AMBIGUOUS = Constraint(ConstraintType.EBNF, Syntax.EBNF, "root ::= s\ns ::= s s | [a-z ]")


@pytest.fixture(scope="module")
def vocabulary():
    return family_of(smollm2_files()).vocabulary


@pytest.fixture(scope="module")
def compiled(vocabulary):
    return compile_constraint(vocabulary.table.tokenizer_info(), AMBIGUOUS)


def masks(vocabulary):
    return xgrammar.allocate_token_bitmask(2, len(vocabulary.table.tokens))


def wait_for_late_threads():
    for thread in threading.enumerate():
        if thread.name == "mask":
            thread.join()


def test_masks_are_xgrammars_own_until_they_have_cost_too_much(vocabulary, compiled):
    plain = xgrammar.GrammarMatcher(compiled)
    bounded = BoundedMatcher(xgrammar.GrammarMatcher(compiled), AMBIGUOUS, set())
    rows, followed = masks(vocabulary), 0
    token_ids = vocabulary.encode_text("the quick brown fox " * 30)
    with mock.patch.multiple(bounded_matcher, ALLOWANCE_S=0.01, MASK_TIMEOUT_S=0.05):
        for token_id in token_ids:
            bounded.fill_next_token_bitmask(rows, 1)
            if not bounded.accept_token(token_id):
                break
            plain.fill_next_token_bitmask(rows, 0)
            assert rows[0].equal(rows[1])
            assert plain.accept_token(token_id)
            followed += 1
    assert 2 < followed < len(token_ids)


def test_accepting_tokens_counts_too(vocabulary, compiled):
    bounded = BoundedMatcher(xgrammar.GrammarMatcher(compiled), AMBIGUOUS, set())
    token_ids = vocabulary.encode_text("the quick brown fox " * 30)
    with mock.patch.multiple(bounded_matcher, ALLOWANCE_S=0.001, MASK_TIMEOUT_S=0.02):
        accepted = [bounded.accept_token(token_id) for token_id in token_ids]
    assert accepted[0]
    assert not accepted[-1]


def test_a_mask_that_takes_too_long_is_left_behind_and_its_grammar_remembered(vocabulary, compiled):
    slow, timed_out = xgrammar.GrammarMatcher(compiled), set()
    token_ids = vocabulary.encode_text("the quick brown fox " * 12)
    assert all(map(slow.accept_token, token_ids))
    first = BoundedMatcher(slow, AMBIGUOUS, timed_out)
    second = BoundedMatcher(xgrammar.GrammarMatcher(compiled), AMBIGUOUS, timed_out)
    rows = masks(vocabulary)
    with mock.patch.object(bounded_matcher, "MASK_TIMEOUT_S", 0.001):
        first.fill_next_token_bitmask(rows)
    assert not first.accept_token(token_ids[0])
    assert not second.accept_token(token_ids[0])
    wait_for_late_threads()
    assert not timed_out
    assert (rows == -1).all(), "the late thread wrote into a row that the batch has reused"


def test_many_ambiguous_grammars_share_one_steps_time_and_an_ordinary_one_goes_on(
    vocabulary, compiled
):
    def matcher(number):
        slow = xgrammar.GrammarMatcher(compiled)
        assert slow.accept_string("the quick brown fox " * 5)
        own = Constraint(ConstraintType.EBNF, Syntax.EBNF, f"{AMBIGUOUS.spec} # {number}")
        return BoundedMatcher(slow, own, set(), step)

    step, rows = StepCost(), masks(vocabulary)
    plain = Constraint(ConstraintType.EBNF, Syntax.EBNF, 'root ::= "the"+')
    easy = xgrammar.GrammarMatcher(compile_constraint(vocabulary.table.tokenizer_info(), plain))
    *ambiguous, ordinary = [*map(matcher, range(4)), BoundedMatcher(easy, plain, set(), step)]
    (the,) = vocabulary.encode_text("the")
    with mock.patch.object(bounded_matcher, "MASK_TIMEOUT_S", 0.02):
        for one in (*ambiguous, ordinary):
            one.fill_next_token_bitmask(rows)
        assert 0.02 <= step.seconds < 4 * 0.02
        assert [one.accept_token(the) for one in (*ambiguous, ordinary)] == [False] * 4 + [True]
    wait_for_late_threads()


def test_time_without_a_processor_ends_no_request():
    kept_waiting = SimpleNamespace(accept_token=lambda _: time.sleep(0.2) or True)
    with mock.patch.multiple(bounded_matcher, ALLOWANCE_S=0.001, MASK_TIMEOUT_S=0.02):
        assert BoundedMatcher(kept_waiting, AMBIGUOUS, set()).accept_token(1)
