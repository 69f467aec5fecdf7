"""Installs outside the checkout, by the commands in docs/first-run.md. Each takes gigabytes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.cluster import running_cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]


def uv(folder, *args, **variables):
    program = shutil.which("uv") or shutil.which("uv", path=ROOT / ".tools/uv/bin")
    assert program, "uv is missing; `make test-tools` installs it"
    inherited = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    subprocess.run(
        [program, *map(str, args)],
        input=b"torch==2.13.0\n",
        cwd=folder,
        env=inherited | {name: str(value) for name, value in variables.items()},
        check=True,
    )


def assert_generates(command):
    # An install with the wrong torch imports well, and fails only when an engine starts.
    with running_cluster(None, command=str(command), env={"PYTHONPATH": ""}) as cluster:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = httpx.post(
            f"{cluster.url}/v1/chat/completions",
            json={"model": "smollm2", "messages": messages, "temperature": 0, "max_tokens": 20},
            headers={"x-api-key": cluster.api_key},
            timeout=120,
        )
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]


def test_from_a_wheel(tmp_path):
    uv(tmp_path, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    uv(tmp_path, "venv", "--python", sys.executable)
    uv(tmp_path, "pip", "install", "--overrides", "-", f"{wheel}[cpu]")
    assert_generates(tmp_path / ".venv/bin/guiderail")


def test_from_a_git_url(tmp_path):
    requirement = f"guiderail[cpu] @ git+{ROOT.as_uri()}"
    arguments = ["tool", "install", "--python", sys.executable, "--overrides", "-", requirement]
    uv(tmp_path, *arguments, UV_TOOL_DIR=tmp_path / "tools", UV_TOOL_BIN_DIR=tmp_path / "bin")
    assert_generates(tmp_path / "bin/guiderail")
