"""Marks the tests that `make test-quick` leaves out, so that a new test classes itself."""

import inspect
import re
from functools import cache
from pathlib import Path

import pytest

TESTS = Path(__file__).parent

# The helpers through which tests start Ray or vLLM. They count for every test of a file that names
# one, and for every test that takes a fixture from such a file.
STARTERS = re.compile(r"\b(running_cluster|launched|running_engine\w*|placement_probe)\b")
# A new process, or vLLM in this one, takes seconds to import. These count in a test's own code and
# in that of its fixtures.
COSTLY_NAMES = {"subprocess", "create_subprocess_exec", "Workers", "engine_environment"}
LENGTHY_FILES = {
    "test_round_trip",
    "test_commands",
    "test_service_and_client",
    "test_huge",
    "test_model_files",
    "test_check",
    "test_limits",
    "test_prefill_config",
    "test_kubernetes",
    "test_replay",
    "test_slim",
    "test_request_masks",
    "test_engine_sampling",
    "test_names",
    "test_directory",
    "test_bounded_matcher",
    "test_grammar_drafts",
    "test_arguments",
    "test_custom_inputs",
    "test_sdk_fields",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "serving: may start a cluster or an engine")
    config.addinivalue_line("markers", "lengthy: takes seconds")


def pytest_ignore_collect(collection_path, config):
    """Only to import the files that are left out whole would take a quarter of the time."""
    is_quick = "not serving and not lengthy" in config.option.markexpr
    if is_quick and collection_path.match("test_*.py"):
        return collection_path.stem in LENGTHY_FILES or _names_a_starter(collection_path) or None
    return None


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = [
            definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()
        ]
        codes = [inspect.unwrap(function).__code__ for function in (item.function, *fixtures)]
        ours = [code for code in codes if code.co_filename.startswith(str(TESTS))]
        if any(map(_names_a_starter, {str(item.path), *(code.co_filename for code in ours)})):
            item.add_marker("serving")
        if item.path.stem in LENGTHY_FILES or any(COSTLY_NAMES & {*c.co_names} for c in ours):
            item.add_marker("lengthy")


@cache
def _names_a_starter(path):
    return bool(STARTERS.search(Path(path).read_text()))
