"""One real cluster for every end-to-end test, since an engine takes half a minute to start.

To work on these tests, keep it running with `python -m tests.support.e2e_cluster DIR`, and set
GUIDERAIL_TEST_CLUSTER=DIR.
"""

import os
from pathlib import Path

import pytest

from tests.support.cluster import attach, running_cluster
from tests.support.e2e_cluster import e2e_config

# These change the cluster or break parts of it, so they come after the tests that only ask.
LAST = ("test_scaling", "test_parallel_speculation", "test_apply", "test_failover")


def pytest_collection_modifyitems(items):
    def turn(item):
        if item.path.parent != Path(__file__).parent:
            return -2  # the cluster is not up yet, so other tests have the machine to themselves
        return LAST.index(item.path.stem) if item.path.stem in LAST else -1

    items.sort(key=turn)


@pytest.fixture(scope="session")
def cluster():
    if state_dir := os.environ.get("GUIDERAIL_TEST_CLUSTER"):
        yield attach(state_dir)
    else:
        with running_cluster(e2e_config()) as started:
            yield started
