"""The ingress, the preprocessor and the grammar service grow and shrink under traffic."""

import itertools

import pytest

from guiderail.cluster.manifests.serve_config import GRAMMAR_SERVICE, INGRESS, PREPROCESSOR
from guiderail.deployments.settings import FRONT_APP
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster
from tests.support.traffic import Stream, body, endless, steady_traffic, wait_until

pytestmark = pytest.mark.slow

TARGETS = {"ingress": 5, "preprocessor": 1, "grammar_service": 1}
BOUNDS = {"min": 1, "max": 2, "upscale_delay_s": 1, "downscale_delay_s": 3}
TOKENS = 8000


@pytest.fixture(scope="module")
def cluster():
    front = {key: {"replicas": BOUNDS | {"target_requests": n}} for key, n in TARGETS.items()}
    with running_cluster(front | {"models": {"tiny": {"source": str(tiny_glm())}}}) as started:
        yield started


def each_has(cluster, count):
    deployments = cluster.serve_details()["applications"][FRONT_APP]["deployments"]
    return all(
        [replica["state"] for replica in deployments[name]["replicas"]].count("RUNNING") == count
        for name in (INGRESS, PREPROCESSOR, GRAMMAR_SERVICE)
    )


def long_stream(cluster):
    stream = Stream(cluster, endless("tiny", max_tokens=TOKENS))
    wait_until(lambda: stream.chunks)
    return stream


def test_each_scales_up_and_down_and_no_request_notices(cluster):
    numbers = itertools.count()

    def unseen_grammar():
        """All three hold this request while its grammar compiles."""
        return body("tiny", regex=f"{next(numbers)}[a-z ]{{1,30}}[a-z0-9]{{1,30}}")

    with steady_traffic(cluster, lambda: body("tiny", regex="yes|no"), pause_s=0.5):
        first = long_stream(cluster)
        with steady_traffic(cluster, unseen_grammar, clients=8, pause_s=0):
            wait_until(lambda: each_has(cluster, 2))
            assert first.running, "it had to outlast HAProxy's reload"
        # HAProxy gives each to the ingress with the fewest, so the one that stops has some.
        later = [long_stream(cluster) for _ in range(2)]
        wait_until(lambda: each_has(cluster, 1))
        assert all(stream.running for stream in later)
        assert len(cluster.replicas(FRONT_APP, INGRESS)) == 2, "one had to be draining"

        for stream in (first, *later):
            assert stream.finished().chunks[-1]["usage"]["completion_tokens"] == TOKENS
        front = (INGRESS, PREPROCESSOR, GRAMMAR_SERVICE)
        wait_until(lambda: all(len(cluster.replicas(FRONT_APP, name)) == 1 for name in front))
