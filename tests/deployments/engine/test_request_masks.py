"""Masks that were not filled equal those that xgrammar fills, along random turns and drafts."""

import json
import random
from unittest import mock

import numpy as np
import pytest
import xgrammar

from guiderail.deployments.engine.core.bounded_matcher import BoundedMatcher
from guiderail.deployments.engine.core.request_masks import GrammarMemory, MaskKit, RequestMasks
from guiderail.deployments.engine.core.step_masks import StepMasks
from tests.support.grammars import FAMILIES, Grammar, answer, call_text, chat, tool, xtml

TEXT = {"type": "string"}
MIXED = {
    "type": "object",
    "properties": {
        "text": TEXT,
        "long": TEXT | {"minLength": 3},
        "pairs": {"type": "object", "properties": {"a": TEXT, "b": TEXT}, "required": ["a", "b"]},
        "items": {"type": "array", "items": TEXT, "maxItems": 3},
    },
    "required": ["long", "pairs"],
}
TURNS = {
    "tools": chat(tool(MIXED, strict=True), tool(MIXED, "g"), thinking=True),
    "schema": chat(answer=answer("json_schema", MIXED), thinking=True),
    "counted": chat(answer=answer("regex", "[a-z ]{3,9}(<[^>]*>){1,2}")),
}


def shared_by_requests(grammar):
    return MaskKit.of(grammar.vocabulary.table), GrammarMemory()


def masks_of(grammar, shared=None):
    matcher = BoundedMatcher(xgrammar.GrammarMatcher(grammar.compiled), grammar.constraint, set())
    return RequestMasks(matcher, *shared or shared_by_requests(grammar))


def commit(masks, token_ids):
    masks.note(token_ids)
    assert all(map(masks.matcher.accept_token, token_ids))


def filled_along(grammar, matcher, drafts):
    rows, taken = [grammar.allowed(matcher)], 0
    for token_id in drafts:
        if token_id < 0 or matcher.is_terminated() or not matcher.accept_token(token_id):
            break
        taken += 1
        rows.append(np.ones_like(rows[0]) if matcher.is_terminated() else grammar.allowed(matcher))
    matcher.rollback(taken)
    return np.array(rows)


def assert_same_masks(grammar, masks, reference, drafts):
    sent = StepMasks.of(masks.along(drafts)).dense()
    bits = np.unpackbits(sent.view(np.uint8), axis=1, bitorder="little")
    assert np.array_equal(bits, filled_along(grammar, reference, drafts))


def wordy_turn(grammar):
    """Random turns leave free text at once."""
    prose, name = "The tide turns at six, and < is no <tool at all. ", grammar.model.name
    arguments = {"text": prose, "long": prose, "pairs": {"a": prose, "b": ""}, "items": [prose] * 2}
    leave_think = xtml("«/think»«response»") if name == "kimi_k3" else "</think>"
    reasoning = prose + leave_think if grammar.model.thinks(TURNS["tools"]) else ""
    text = reasoning + prose + call_text(name, "f", arguments.items())
    return [*grammar.vocabulary.encode_markup(text), grammar.stop]


@pytest.mark.parametrize("kind", TURNS)
@pytest.mark.parametrize("family", FAMILIES)
def test_masks_equal_xgrammars_along_right_and_wrong_drafts(family, kind):
    grammar, rng = Grammar(family, TURNS[kind]), random.Random(0)
    shared = shared_by_requests(grammar)
    strays = [-1, *grammar.vocabulary.encode_text('", a <tool_call> é"}')]
    strays += sorted(grammar.vocabulary.table.control_ids)
    turns = [turn for _ in range(3) if (turn := grammar.sample(rng))]
    if kind == "tools":
        turns += [wordy_turn(grammar)] * 2
    assert turns
    for turn in turns:
        masks, reference = masks_of(grammar, shared), xgrammar.GrammarMatcher(grammar.compiled)
        while turn:
            drafts = [right if rng.random() < 0.8 else rng.choice(strays) for right in turn[:6]]
            assert_same_masks(grammar, masks, reference, drafts)
            count = rng.randint(1, 4)
            commit(masks, turn[:count])
            assert all(map(reference.accept_token, turn[:count]))
            turn = turn[count:]


@pytest.mark.parametrize("parallel", [False, True])
def test_a_glm_value_that_quotes_markers_and_is_never_closed_is_still_free_text(parallel):
    grammar = Grammar("glm", chat(tool(MIXED), parallel_tool_calls=parallel))
    value = "One '</arg_value>', two </tool_call> or <arg_key>a key</arg_key> and more words"
    begun = f"<tool_call>f<arg_key>text</arg_key><arg_value>{value}"
    turn = grammar.vocabulary.encode_markup(f"{begun}</tool_call>")
    masks, reference = masks_of(grammar), xgrammar.GrammarMatcher(grammar.compiled)
    for start, token_id in enumerate(turn):
        assert_same_masks(grammar, masks, reference, turn[start : start + 6])
        was_free = masks.along([])[0].is_free_text
        commit(masks, [token_id])
        assert reference.accept_token(token_id)
    assert was_free


def test_a_mask_from_after_a_rejected_draft_is_not_kept():
    """Both strings start at the same byte under the same rule, but end in different ways."""
    either = [{"prefixItems": [{"const": 1}, TEXT], "items": False}]
    either.append({"prefixItems": [{"const": 2}, TEXT, TEXT], "minItems": 3})
    schema = {"anyOf": [one | {"type": "array"} for one in either]}
    grammar = Grammar("smollm2", chat(answer=answer("json_schema", schema)))
    drafted, written = (grammar.vocabulary.encode_text(f'[{n}, "ab') for n in (1, 2))
    masks = masks_of(grammar, shared := shared_by_requests(grammar))
    assert len(masks.along(drafted)) == len(drafted) + 1
    commit(masks, written)
    assert_same_masks(grammar, masks, grammar.after(written), [])
    for turn in (drafted, written):
        commit(resumed := masks_of(grammar, shared), turn)
        assert_same_masks(grammar, resumed, grammar.after(turn), [])


def follow(grammar, shared, text):
    """A turn whose drafts are all right. Returns the number of fills."""
    turn, masks = grammar.vocabulary.encode_text(text), masks_of(grammar, shared)
    reference = xgrammar.GrammarMatcher(grammar.compiled)
    with mock.patch.object(masks, "_filled", wraps=masks._filled) as filled:
        for start in range(0, len(turn), 4):
            assert_same_masks(grammar, masks, reference, turn[start : start + 3])
            commit(masks, turn[start : start + 4])
            assert all(map(reference.accept_token, turn[start : start + 4]))
    return filled.call_count


def test_a_turn_of_the_same_shape_with_other_strings_costs_no_fill():
    grammar = Grammar("smollm2", chat(answer=answer("json_schema", MIXED)))
    shared = shared_by_requests(grammar)
    shape = '{"text": "A %s", "long": "The very %s", "pairs": {"a": "A %s", "b": "A %s"}}'
    assert follow(grammar, shared, shape % ("boat", "tide", "day", "sea")) > 10
    assert follow(grammar, shared, shape % ("ship at sea", "long wait", "dog", "big red hat")) == 0


@pytest.mark.parametrize("most", [3, 300])
def test_one_place_at_other_depths_and_counts_has_other_masks(most):
    nested = {"type": "array", "items": {"anyOf": [TEXT, {"$ref": "#"}]}, "maxItems": most}
    grammar = Grammar("smollm2", chat(answer=answer("json_schema", nested)))
    shared = shared_by_requests(grammar)
    for value in (["a"] * most, [["a"], [["a", "a"]], "a"], [[[["a"]]]], [["a"] * most, "a"]):
        follow(grammar, shared, json.dumps(value))


@pytest.mark.parametrize("inside", ["reasoning", "a string", "JSON"])
def test_text_costs_no_fill_and_travels_once(inside):
    grammar = Grammar("glm", TURNS["tools"])
    pairs = {"a string": [("text", "Dear§")], "JSON": [("items", ["Dear§"])]}.get(inside)
    opening = "Hm" + (call_text("glm47", "g", pairs).partition("§")[0] if pairs else "")
    words = grammar.vocabulary.encode_text(" the tide turns at six")
    masks = masks_of(grammar)
    commit(masks, grammar.vocabulary.encode_markup(opening))
    masks.along([])
    commit(masks, words)
    with mock.patch.object(BoundedMatcher, "fill_next_token_bitmask") as fill:
        sent = StepMasks.of(masks.along(words))
    assert (fill.call_count, len(sent.distinct), len(sent.index)) == (0, 1, len(words) + 1)
