import subprocess
import sys

import psutil

OWNER = """
import subprocess
from guiderail.cluster.local.processes import adopt_orphans, stop_descendants

adopt_orphans()
daemon = "trap '' TERM; setsid sleep 60 >/dev/null & echo $!"
print(subprocess.check_output(["sh", "-c", daemon], text=True), end="", flush=True)
input()
stop_descendants()
"""


def test_an_orphan_in_its_own_session_that_ignores_sigterm_is_stopped():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        orphan = psutil.Process(int(owner.stdout.readline()))
        assert orphan.ppid() == owner.pid
        owner.communicate("\n", timeout=40)
    assert not orphan.is_running()
