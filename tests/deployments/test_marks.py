import pytest

from guiderail.deployments.marks import BLOCK_TOKENS, marks_of
from guiderail.deployments.messages import pack_ids


@pytest.mark.parametrize("salt", [None, "team"])
@pytest.mark.parametrize("opening", [0, 5, BLOCK_TOKENS, 2 * BLOCK_TOKENS + 1, 4 * BLOCK_TOKENS])
def test_marks_that_go_on_from_an_opening_equal_fresh_ones(opening, salt):
    ids = pack_ids(range(4 * BLOCK_TOKENS + 9))
    fresh = marks_of(ids, salt)
    assert len(set(fresh)) == 4
    assert marks_of(ids, salt, marks_of(pack_ids(range(opening)), salt)) == fresh
