"""What `apply` sends, given what Serve reports. test_deploying.py runs it on a cluster."""

import pytest

from guiderail.cluster.client.apply import split_applications
from guiderail.cluster.client.failures import last_exception, root_cause
from guiderail.cluster.errors import ClusterError

OURS = {"name": "model-old", "import_path": "guiderail.cluster.manifests.applications:engine_pool"}
THEIRS = {"name": "theirs", "import_path": "their.module:app"}


def reported(config, route=None, status="RUNNING"):
    return {"status": status, "route_prefix": route, "deployed_app_config": config}


def test_other_peoples_applications_are_sent_again():
    details = {
        "model-old": reported(OURS),
        "theirs": reported(THEIRS, "/theirs"),
        "from-serve-run": reported(None, "/run"),
        "leaving": reported(THEIRS, status="DELETING"),
    }
    ours, others = split_applications({"applications": details}, {"guiderail": {}})
    assert (ours, others) == ({"model-old": OURS}, {"theirs": THEIRS})


@pytest.mark.parametrize(
    ("name", "app", "taken"),
    [("default", reported(None, "/"), "route /"), ("model-a", reported(THEIRS), "name")],
)
def test_nothing_of_theirs_is_taken_over(name, app, taken):
    with pytest.raises(ClusterError, match=f"`{name}` has the {taken}"):
        split_applications({"applications": {name: app}}, {"model-a": {}})


def test_a_failure_is_told_by_the_end_of_its_traceback():
    message = (
        "A replica failed to start with exception. Retrying 2 more time(s). Error:\n"
        "\x1b[36mray::ServeReplica:model-a:Engine.initialize()\x1b[39m\n"
        "RuntimeError: Traceback (most recent call last):\n"
        '  File "engine.py", line 1, in __init__\n'
        "    raise ValueError(message)\n"
        "pydantic_core.ValidationError: 1 validation error for ModelConfig\n  too long"
    )
    assert last_exception(message) == "1 validation error for ModelConfig\n  too long"


def test_the_cause_is_found_in_the_process_that_failed_first():
    worker = "(Worker_TP0 pid=7) ERROR 01-02 03:04:05 [multiproc_executor.py:9]"
    core = "(EngineCore pid=5) ERROR 01-02 03:04:06 [core.py:1]"
    log = (
        f"{worker} Traceback (most recent call last):\n"
        f"{worker} torch.OutOfMemoryError: CUDA out of memory.\n"
        f"{core} Exception: WorkerProc initialization failed. See stack trace for root cause.\n"
    )
    assert root_cause(log) == "CUDA out of memory."
    assert root_cause("INFO 01-02 03:04:05 [core.py:1] started") is None
