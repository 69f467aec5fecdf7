import random

import pytest

from guiderail.deployments.marks import BLOCK_TOKENS, marks_of, tokens_up_to
from guiderail.deployments.messages import pack_ids

IDS = random.Random(0).choices(range(160_000), k=4 * BLOCK_TOKENS + 9)


def shared_tokens(ids, salt=None):
    shared = set(marks_of(pack_ids(IDS), None)) & set(marks_of(pack_ids(ids), salt))
    return tokens_up_to(max(shared, default=0))


@pytest.mark.parametrize("opening", [0, 5, BLOCK_TOKENS, 2 * BLOCK_TOKENS + 1, 4 * BLOCK_TOKENS])
def test_an_opening_has_the_first_marks_of_the_whole(opening):
    whole = marks_of(pack_ids(IDS), "team")
    assert marks_of(pack_ids(IDS[:opening]), "team") == whole[: opening // BLOCK_TOKENS]


def test_no_mark_is_shared_past_one_changed_id():
    for at in range(len(IDS)):
        assert shared_tokens([*IDS[:at], IDS[at] + 1, *IDS[at + 1 :]]) == at - at % BLOCK_TOKENS


@pytest.mark.parametrize("size", [1, BLOCK_TOKENS], ids=["ids", "blocks"])
def test_order_counts(size):
    assert shared_tokens([*IDS[size : 2 * size], *IDS[:size], *IDS[2 * size :]]) == 0


def test_another_salt_shares_nothing():
    assert shared_tokens(IDS, "team") == 0
