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
LAST = (
    *("test_apply", "test_agents", "test_scaling", "test_background"),
    *("test_parallel_speculation", "test_failover", "test_outages"),
)
# Most of these add engines, which take the memory of a model that none of them uses.
WITHOUT_SMOLLM2 = LAST[1:]

KEPT_CLUSTER = os.environ.get("GUIDERAIL_TEST_CLUSTER")


def pytest_collection_modifyitems(items):
    def turn(item):
        if item.path.parent != Path(__file__).parent:
            return len(LAST)  # they leave gigabytes in this process, so the cluster goes first
        return LAST.index(item.path.stem) if item.path.stem in LAST else -1

    items.sort(key=turn)


@pytest.fixture(scope="package")
def cluster():
    if KEPT_CLUSTER:
        yield attach(KEPT_CLUSTER)
    else:
        with running_cluster(e2e_config()) as started:
            yield started


@pytest.fixture(scope="package")
def without_smollm2(cluster):
    original, smaller = cluster.config, cluster.config
    smaller["models"].pop("smollm2", None)
    cluster.apply(smaller)
    yield
    if KEPT_CLUSTER:
        cluster.apply(original)


@pytest.fixture(scope="module", autouse=True)
def room_for_more_engines(request):
    if request.path.stem in WITHOUT_SMOLLM2:
        request.getfixturevalue("without_smollm2")


@pytest.fixture(autouse=True)
def room_for_a_reload(request):
    """A reload runs two copies of a model. That test comes after those that use SmolLM2."""
    if request.path.stem == "test_apply" and "reloads" in request.function.__name__:
        request.getfixturevalue("without_smollm2")
