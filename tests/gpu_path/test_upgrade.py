import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.engines import DEVICE
from tests.support.redis_server import RedisServer


@pytest.mark.slow
@pytest.mark.skipif(
    DEVICE == "gpu" or version("xgrammar") == "0.2.8", reason="needs both releases of xgrammar"
)
def test_engines_of_both_versions_share_one_redis(tmp_path):
    def engine(**environment):
        command = [sys.executable, "-m", "tests.support.stored_grammar", redis.url]
        return json.loads(subprocess.check_output(command, env=os.environ | environment))

    with RedisServer(tmp_path) as redis:
        old, new, old_again = engine(PYTHONPATH=""), engine(), engine(PYTHONPATH="")
    assert [one["found"] for one in (old, new, old_again)] == [False, False, True]
    assert old["masks"] == new["masks"] == old_again["masks"]
    assert (old_again["counts"]["engine_loads"], old_again["counts"]["engine_compiles"]) == (3, 0)
