"""`names.txt` has a line for each module of the released main: its path, then its public names."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

RELEASED = [line.split() for line in Path(__file__).with_name("names.txt").read_text().splitlines()]


@pytest.mark.parametrize(("path", "names"), [(path, names) for path, *names in RELEASED])
def test_released_names_import_from_their_old_paths(path, names):
    module = import_module(path)
    assert [name for name in names if not hasattr(module, name)] == []
    assert not hasattr(module, "never_released")


def test_a_moved_program_runs_under_its_old_name():
    command = [sys.executable, "-m", "guiderail.cluster.node"]
    assert "NodePlan" in subprocess.run(command, capture_output=True, text=True).stderr
