"""`guiderail up` when it cannot start, or is stopped while starting."""

import signal
import socket
import stat
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from guiderail.cluster.client.local_state import claim_state_dir, find_local_cluster
from guiderail.cluster.local.ports import free_ports
from tests.support.cluster import (
    GUIDERAIL,
    environment,
    launched,
    processes_of,
    wait_for_output,
    write_config,
)
from tests.support.model_files import smollm2_files

SMALL = {"source": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def refusal(folder, *args):
    result = subprocess.run(
        [GUIDERAIL, *map(str, args)],
        env=environment(folder) | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1
    assert processes_of(folder) == []
    [message] = result.stderr.splitlines()
    return message


def test_a_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: address already in use" in refusal(tmp_path, "up", "--port", port)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"models": {"m": {"source": "nobody/nothing"}}}, ":4: models.m.source: nobody/nothing"),
        ({"models": {"m": {"source": "/no/folder"}}}, "no model folder at /no/folder"),
        ({"models": {"m": SMALL | {"replica": {}}}}, ":5: models.m.replica: unknown key"),
        ({"models": {"m": SMALL}, "http": {"host": "0.0.0.0"}}, "there are no API keys"),
        ({"models": {"m": SMALL}, "auth": {"keys_file": "gone"}}, "gone: No such file"),
    ],
)
def test_a_config_that_cannot_run(tmp_path, config, words):
    path = write_config(tmp_path, config)
    assert words in refusal(tmp_path, "up", path, "--port", next(free_ports()))


def test_a_folder_without_weights(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for file in smollm2_files().glob("*.json"):
        (folder / file.name).symlink_to(file)
    path = write_config(tmp_path, {"models": {"m": {"source": folder}}})
    assert "has no weights" in refusal(tmp_path, "up", path, "--port", next(free_ports()))


def test_a_second_cluster_in_one_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GUIDERAIL_STATE_DIR", str(tmp_path))
    with claim_state_dir():
        assert "already running" in refusal(tmp_path, "up")


def test_status_without_a_cluster(tmp_path):
    assert "No local cluster is running" in refusal(tmp_path, "status")


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_nothing_outlives_the_launcher(tmp_path, number):
    with launched(None, tmp_path) as launcher:
        wait_for_output(launcher, tmp_path, "Loading")
        processes = psutil.Process(launcher.pid).children(recursive=True)
        assert {"redis-server", "gcs_server", "raylet"} <= {p.name() for p in processes}
        run_dir = Path((tmp_path / "logs/ray").readlink()).parents[1]
        for secret in ("cluster.json", "token", "redis/redis.conf"):
            assert stat.S_IMODE((tmp_path / secret).stat().st_mode) == 0o600

        launcher.send_signal(number)
        assert launcher.wait(60) == (0 if number == signal.SIGINT else -number)
        deadline = time.monotonic() + 60
        while processes_of(tmp_path) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert psutil.wait_procs(processes, timeout=10)[1] == []
    assert find_local_cluster(tmp_path) is None
    assert not run_dir.exists()
    assert (tmp_path / "logs/ray/raylet.out").is_file()


@pytest.mark.slow
def test_an_engine_that_fails_to_start(tmp_path):
    config = {"models": {"m": SMALL | {"engine": {"kv_cache_memory_bytes": 1 << 20}}}}
    with launched(config, tmp_path) as launcher:
        assert launcher.wait(540) == 1
    output = (tmp_path / "up.log").read_text()
    # These words are raised in vLLM's EngineCore, which tells the replica only that it failed.
    assert "error: model-m failed to start: Cannot auto-fit max_model_len" in output
    assert "Traceback" not in output
