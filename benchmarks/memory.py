"""Runs a command, and prints the most memory that it and all that it started held at once.

    python -m benchmarks.memory make test

The measure is summed PSS, which counts a page once however many processes share it.
"""

import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

SAMPLE_INTERVAL_S = 2
GB = 1e9


def bytes_by_program(processes):
    held = Counter()
    for process in processes:
        with suppress(psutil.Error):
            held[process.name()] += process.memory_full_info().pss
    return held


def main(command):
    started, peak, peak_s = time.monotonic(), Counter(), 0
    child = subprocess.Popen(command)
    root = psutil.Process(child.pid)
    family = {root}  # remembered, so that a process still counts after its parent has gone
    while child.poll() is None:
        with suppress(psutil.Error):
            family.update(root.children(recursive=True))
        family = set(filter(psutil.Process.is_running, family))
        held = bytes_by_program(family)
        if held.total() > peak.total():
            peak, peak_s = held, time.monotonic() - started
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            child.wait(SAMPLE_INTERVAL_S)
    print(f"Peak: {peak.total() / GB:.2f} GB, {peak_s:.0f} s after the start")
    for name, size in peak.most_common(12):
        print(f"{size / GB:8.2f}  {name}")
    return child.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
