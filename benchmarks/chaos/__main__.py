"""Kills and freezes a cluster's processes under load. `docs/reliability.md` gives the method."""

import argparse
import asyncio
import random
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import chain, filterfalse
from pathlib import Path

from benchmarks.chaos.faults import FAULTS, Fault, Server, is_gone
from benchmarks.chaos.rounds import Round, play, undisturbed
from benchmarks.chaos.soak import fill_bounded_stores, growth, soak
from benchmarks.servers import endpoint, vllm_serve
from guiderail.deployments.settings import ModelSettings
from tests.support.checkpoints import tiny_glm
from tests.support.cluster import running_cluster

MODEL = "tiny-glm"
HEADER = (
    "| Fault | Answers | Lost | Changed | Asked again | Longest pause, s | Whole after, s "
    "| `/health` showed |\n|---|---|---|---|---|---|---|---|"
)

show = partial(print, file=sys.stdout, flush=True)


def model() -> dict[str, object]:
    return {
        "source": str(tiny_glm()),
        "chat_template_kwargs": {"enable_thinking": False},
        "engine": {"kv_cache_memory_bytes": 80 << 20},
    }


def config() -> dict[str, object]:
    two = {"replicas": {"min": 2}}
    front = dict.fromkeys(("ingress", "preprocessor", "grammar_service"), two)
    # So that what Redis holds levels off early in a soak.
    expiry = {"response_expiry_s": 100, "grammars": {"expiry_s": 100}}
    return front | expiry | {"models": {MODEL: model() | two}}


def row(played: Round, expected: dict[str, object]) -> str:
    cells = (
        played.fault.name,
        *map(len, (played.answers, played.lost, played.changed(expected))),
        played.asked_again,
        f"{played.longest_pause_s:.1f}",
        "never" if played.whole_after_s is None else f"{played.whole_after_s:.0f}",
        ", ".join(sorted(played.shown)) or "nothing",
    )
    return f"| {' | '.join(map(str, cells))} |"


def on_guiderail(server: Server, faults: list[Fault], soak_s: float) -> Iterator[str]:
    """Prints its tables, and yields each broken promise."""
    expected = asyncio.run(undisturbed(server))
    if soak_s:
        fill_bounded_stores(server)
        soaked = Round(Fault("soak", asyncio.sleep), whole_after_s=0)
        samples = asyncio.run(soak(server, soak_s, soaked))
        lost, changed = len(soaked.lost), len(soaked.changed(expected))
        show(
            f"\nSoak of {soak_s:g} s: {len(soaked.answers)} answers, {lost} lost, {changed} changed"
        )
        yield from soaked.breaches(expected)
        show("\n| Processes | Early, MB | Late, MB |\n|---|---|---|")
        for kind, early, late, is_flat in growth(samples):
            show(f"| {kind} | {early:.0f} | {late:.0f} |")
            if not is_flat:
                yield f"soak: {kind} grew from {early:.0f} MB to {late:.0f} MB"
    show(f"\nGuiderail\n\n{HEADER}")
    for fault in (Fault("none", lambda _: asyncio.sleep(0)), *faults):
        played = asyncio.run(play(server, fault))
        show(row(played, expected))
        yield from played.breaches(expected)
        if played.whole_after_s is None:
            return


def on_vllm(faults: list[Fault]) -> None:
    """It is started again after each fault that ends it."""
    show(f"\n`vllm serve`\n\n{HEADER}")
    left = [fault for fault in faults if fault.applies_to_vllm]
    while left:
        with vllm_serve(MODEL, ModelSettings(**model()), "cpu", None) as (peer, _):
            expected = asyncio.run(undisturbed(server := Server(peer)))
            started = [*chain(*server.processes().values())]
            while left:
                played = asyncio.run(play(server, left.pop(0)))
                show(row(played, expected))
                if played.whole_after_s is None:
                    break
        for orphan in filterfalse(is_gone, started):
            orphan.kill()


def main() -> int:
    by_name = {fault.name.replace(" ", "-").lower(): fault for fault in FAULTS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--faults", nargs="*", choices=by_name, default=list(by_name))
    add("--seed", type=int, default=0, help="of the order of the faults")
    add("--soak", type=float, default=600, metavar="SECONDS")
    add("--servers", nargs="+", choices=("guiderail", "vllm"), default=("guiderail", "vllm"))
    add("--state", type=Path, help="keep the cluster's state and logs in this folder")
    options = parser.parse_args()
    faults, breaches = [by_name[name] for name in options.faults], 0

    with redirect_stdout(sys.stderr):
        if "guiderail" in options.servers:
            order = random.Random(options.seed).sample(faults, len(faults))
            with running_cluster(config(), options.state) as cluster:
                server = Server(endpoint(cluster, MODEL), cluster)
                for breach in on_guiderail(server, order, options.soak):
                    print(f"Broken: {breach}", flush=True)
                    breaches += 1
        if "vllm" in options.servers:
            on_vllm(faults)
    return int(breaches > 0)


if __name__ == "__main__":
    sys.exit(main())
