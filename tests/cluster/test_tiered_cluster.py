"""A pool of two with `kv_tiers`, from the API to `status` and the metrics."""

import random

import pytest

from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster
from tests.support.tiers import after_a_kill, host_tiers_in_shm
from tests.support.traffic import metric, wait_until


@pytest.mark.slow
def test_a_killed_replicas_conversations_go_on_from_the_directory(tmp_path):
    tiers = {"host_memory_gb": 0.1, "directory": str(tmp_path), "directory_gb": 1}
    model = {"source": str(tiny_glm()), "replicas": {"min": 2}, "kv_tiers": tiers}
    draw, before = random.Random(0), host_tiers_in_shm()
    openings = [" ".join(str(draw.randrange(100)) for _ in range(700)) for _ in range(4)]
    with running_cluster({"models": {"glm": model}}) as cluster:
        moves = after_a_kill(cluster, "glm", openings)
        assert all(one.has_same_answer for one in moves)
        assert all(one.cached_tokens >= 0.9 * one.prompt_tokens for one in moves)

        read = sum(one.cached_tokens for one in moves)
        counts = cluster.status()["models"]["glm"]["prompt_tokens"]
        assert counts["directory"] == read
        lines = [line.split() for line in cluster.cli("status").stdout.splitlines()]
        assert ["glm", *map(str, counts.values())] in lines
        name, labels = "guiderail_engine_prompt_tokens_total", {"model": "glm"}
        wait_until(lambda: metric(cluster, name, source="directory", **labels) == read, 40)
    assert host_tiers_in_shm() <= before
