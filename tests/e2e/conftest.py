"""One real cluster for every end-to-end test, since an engine takes half a minute to start.

To work on these tests, keep it running with `python -m tests.support.e2e_cluster DIR`, and set
GUIDERAIL_TEST_CLUSTER=DIR.
"""

import os

import pytest

from tests.support.cluster import attach, running_cluster
from tests.support.e2e_cluster import e2e_config

# These change the cluster or break parts of it, so they come after the tests that only ask.
LAST = ("test_scaling.py", "test_parallel_speculation.py", "test_apply.py", "test_failover.py")
LAST += ("test_monitoring.py",)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: LAST.index(item.path.name) if item.path.name in LAST else -1)


@pytest.fixture(scope="package")
def cluster():
    if state_dir := os.environ.get("GUIDERAIL_TEST_CLUSTER"):
        yield attach(state_dir)
    else:
        with running_cluster(e2e_config()) as started:
            yield started
