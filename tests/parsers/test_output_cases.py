"""Every case of outputs.jsonl, whose expected values are model-labelled, however it arrives."""

import json
import random
from itertools import repeat
from pathlib import Path

import pytest

from tests.support.model_files import family_of, glm_files, k3_files
from tests.support.turns import asking, read_turn

LINES = Path(__file__).with_name("outputs.jsonl").read_text(encoding="utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]
FILES = {"glm47": glm_files, "kimi_k3": k3_files}
every_case = pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])


def setting(case):
    family = family_of(FILES[case["family"]]())
    return family, asking(*case["tools"], thinking=case["thinking"])


def assert_never_made_valid(turn):
    if turn.unfinished:
        assert turn.unfinished[1]
        with pytest.raises(ValueError):
            json.loads(turn.unfinished[1])


@every_case
def test_whole_by_token_and_in_groups(case):
    family, conversation = setting(case)
    cut, expect = case["engine_finish"] == "length", case["expect"]
    whole = read_turn(family, conversation, case["output"], cut=cut)

    assert (whole.reasoning or None) == expect["reasoning"]
    assert (whole.content or None) == expect["content"]
    calls = [{"name": name, "arguments": arguments} for name, arguments in whole.parsed_calls]
    assert json.dumps(calls, sort_keys=True) == json.dumps(expect["tool_calls"], sort_keys=True)
    assert cut or whole.unfinished is None
    assert_never_made_valid(whole)
    rng = random.Random(case["id"])
    for sizes in (repeat(1), *[iter(lambda: rng.randint(1, 7), None)] * 3):
        assert read_turn(family, conversation, case["output"], cut=cut, sizes=sizes) == whole


@every_case
def test_a_cut_anywhere_gives_the_start_of_the_whole_and_no_marker(case):
    family, conversation = setting(case)
    token_ids = family.vocabulary.encode_markup(case["output"])
    whole = read_turn(family, conversation, token_ids, cut=case["engine_finish"] == "length")
    for length in range(len(token_ids) + 1):
        turn = read_turn(family, conversation, token_ids[:length], cut=True)
        assert whole.reasoning.startswith(turn.reasoning)
        assert whole.content.startswith(turn.content)
        assert turn.calls == whole.calls[: len(turn.calls)]
        assert_never_made_valid(turn)


@every_case
def test_the_text_may_be_split_into_other_tokens(case):
    family, conversation = setting(case)
    vocabulary, cut = family.vocabulary, case["engine_finish"] == "length"
    token_ids = []
    for position, piece in enumerate(vocabulary.marker_pattern.split(case["output"])):
        for part in [piece] if position % 2 else piece:
            token_ids += vocabulary.encode_markup(part)
    usual = read_turn(family, conversation, case["output"], cut=cut)
    turn = read_turn(family, conversation, token_ids, cut=cut)
    assert (turn.reasoning, turn.content, turn.calls) == (
        usual.reasoning,
        usual.content,
        usual.calls,
    )
