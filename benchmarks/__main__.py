"""Measures Guiderail beside `vllm serve`. `docs/performance.md` gives the method."""

import argparse
import json
import sys
from itertools import chain
from pathlib import Path

from benchmarks.figures import HEADER, Row
from benchmarks.plot import plot
from benchmarks.suites import NAMES, Suites
from guiderail.cluster.client.preflight import installed_device
from guiderail.cluster.config.cluster_config import Config
from tests.support.shared import SHARED


def where_present(relative: str) -> Path | None:
    return SHARED / relative if (SHARED / relative).exists() else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("config", nargs="?", type=Path, help="measure this config's models, not the small ones")
    add("--only", nargs="+", choices=NAMES, default=NAMES, help="without a config: these suites")
    add("--rounds", type=int, default=5)
    add("--peer-gpus", help="CUDA_VISIBLE_DEVICES for the peer, which runs beside the cluster")
    add("--plot", type=Path, help="also draw the rows that have a peer")
    toolsets, ranks = map(where_present, ("corpus/toolsets.jsonl", "models/kimi-k3/tiktoken.model"))
    add("--toolsets", type=Path, default=toolsets, help='JSON lines of {"id", "tools"}')
    add("--ranks", type=Path, default=ranks, help="Kimi's tiktoken.model, for a full vocabulary")
    trace = where_present("corpus/conversations.jsonl.gz")
    add("--trace", type=Path, default=trace, help="conversations, as benchmarks/placement.py reads")
    options = parser.parse_args()

    lines = options.toolsets.read_text().splitlines() if options.toolsets else []
    tools = [json.loads(line)["tools"] for line in lines]
    device = installed_device(Config(models={}))
    suites = Suites(options.rounds, device, tools, options.ranks, options.peer_gpus, options.trace)
    if options.config:
        results = suites.of_config(options.config)
    else:
        results = chain.from_iterable(getattr(suites, name)() for name in options.only)

    rows, notes = [], []
    print(HEADER, flush=True)
    for result in results:
        if isinstance(result, Row):
            rows.append(result)
            print(result.markdown(), flush=True)
        else:
            notes.append(result)
    sys.stdout.writelines(f"\n{note}\n" for note in notes)
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
