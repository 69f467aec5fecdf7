import pytest

from guiderail.deployments.ingress.routing.arms import order_arms
from tests.support.cluster import write_config
from tests.support.traffic import Stream, answer, body, endless, post, steady_traffic, wait_until


def replica_ids(cluster):
    return {
        (app_name, name): {replica["replica_id"] for replica in deployment["replicas"]}
        for app_name, app in cluster.serve_details()["applications"].items()
        for name, deployment in app["deployments"].items()
    }


def front_versions(cluster):
    deployments = cluster.serve_details()["applications"]["guiderail"]["deployments"]
    return [deployment["target_version"] for deployment in deployments.values()]


def slow_stream(cluster, model="smollm2", tokens=150):
    stream = Stream(cluster, endless(model, max_tokens=tokens))
    wait_until(lambda: stream.chunks)
    return stream


def test_new_weights_and_bounds_restart_nothing_and_drop_no_stream(cluster):
    original, changed = cluster.config, cluster.config
    weights = changed["routes"]["assistant"] = {"tiny-glm": 10, "tiny-k3": 90}
    changed["models"]["smollm2"] |= {"replicas": {"min": 1, "max": 3}, "max_queued": 70}
    before = replica_ids(cluster)
    stream = slow_stream(cluster, tokens=2000)

    cluster.apply(changed)

    for caller in (f"caller-{number}" for number in range(12)):
        served = answer(cluster, body("assistant", user=caller))["model"]
        assert served == order_arms("assistant", weights, caller)[0]
    assert replica_ids(cluster) == before
    seen = len(stream.chunks)
    wait_until(lambda: len(stream.chunks) > seen + 2, 30)
    stream.leave()
    cluster.apply(original)


def test_check_says_what_apply_would_change_and_changes_nothing(cluster):
    config, before = cluster.config, front_versions(cluster)
    config["models"]["tiny-k3"]["engine"] = {"max_model_len": 6000}
    config["models"]["smollm2"]["max_queued"] = 7
    config["models"]["added"] = config["models"].pop("sleepy")
    said = cluster.cli("check", write_config(cluster.state_dir, config)).stdout
    assert sorted(line.strip() for line in said.splitlines()[1:]) == [
        "guiderail changes in place",
        "model-added starts",
        "model-sleepy is removed",
        "model-smollm2 changes in place",
        "model-tiny-k3 reloads, for its engine",
    ]
    assert front_versions(cluster) == before


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"source": "/no/such/folder"}, "/no/such/folder"),
        ({"tensor_paralel": 2}, "tensor_parallel"),
    ],
)
def test_a_bad_config_changes_nothing(cluster, mistake, named):
    config, before = cluster.config, replica_ids(cluster)
    config["routes"]["added"] = {"smollm2": 1}
    config["models"]["tiny-k3"] |= mistake
    result = cluster.apply(config, check=False)
    assert result.returncode != 0 and named in result.stderr
    assert post(cluster, body("added")).status_code == 404
    assert replica_ids(cluster) == before


@pytest.mark.slow
def test_settings_that_fail_only_at_load_change_nothing(cluster):
    config, before, front = cluster.config, replica_ids(cluster), front_versions(cluster)
    config["routes"]["added"] = {"smollm2": 1}
    config["models"]["tiny-k3"]["engine"] = {"max_model_len": 10**7}

    with steady_traffic(cluster, lambda: body("tiny-k3")):
        result = cluster.apply(config, check=False)

    assert result.returncode == 1 and "max_model_len" in result.stderr
    assert "The cluster is back at its last config." in result.stderr
    assert (replica_ids(cluster), front_versions(cluster)) == (before, front)
    assert "Nothing to change." in cluster.apply(cluster.config).stdout


def test_a_changed_model_reloads_alone_after_its_streams_finish(cluster):
    config, before = cluster.config, replica_ids(cluster)
    config["models"]["tiny-k3"]["engine"] = {"max_model_len": 7000}
    stream = slow_stream(cluster, "tiny-k3", tokens=4000)

    with steady_traffic(cluster, lambda: body("tiny-k3")) as answered:
        cluster.apply(config)

    [new] = cluster.replicas("model-tiny-k3", "Engine")
    assert any(0 < at - new["start_time_s"] < 8 for at in answered), "none while it loaded"
    assert stream.finished().chunks[-1]["usage"]["completion_tokens"] == 4000
    assert f"{stream.response.headers['x-request-id']}-0 lost replica" not in cluster.logs()
    after = replica_ids(cluster)
    assert [name for name in before if before[name] != after[name]] == [("model-tiny-k3", "Engine")]
    refusal = post(cluster, body("tiny-k3", "tide " * 7500)).json()["error"]
    assert refusal["code"] == "context_length_exceeded" and "7000" in refusal["message"]
