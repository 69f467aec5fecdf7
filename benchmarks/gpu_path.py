"""Masks and grammar drafts at the real scheduler, on the path that GPUs take. No model runs.

Run from the repository's root: scripts/on-gpu-path 0.35 python -m benchmarks.gpu_path
"""

import argparse
import json
import random
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from benchmarks.figures import Row
from benchmarks.wide_glm import wide_glm
from tests.support.checkpoints import tiny_k3
from tests.support.driven_scheduler import driven_core, step_with
from tests.support.grammars import call_text, chat, tool, xtml
from tests.support.model_files import cache_folder, family_of
from tests.support.shared import SHARED

REQUESTS, DRAFTS = 128, 8
TEXT = {"type": "string"}
EDITS = {"type": "array", "items": {"type": "object", "properties": {"old": TEXT, "line": {}}}}
WRITE = {"properties": {"text": TEXT, "lines": {"type": "array", "items": TEXT}, "edits": EDITS}}
PROSE = "The tide turns at six, so the boat must leave the harbour well before that. " * 8
_CALL = 'Hm.«/think»«response»«/response»«tools»«call tool="write" index="1"»«argument key='


def prose(_: random.Random) -> str:
    return PROSE


def edits(chance: random.Random) -> str:
    """Each request has values of its own, so that only the shape can be met again."""
    olds = (" ".join(chance.choices(PROSE.split(), k=chance.randint(1, 6))) for _ in range(16))
    return json.dumps([{"old": old, "line": chance.randrange(2000)} for old in olds])[1:]


# What each request has written, what it writes on, and the target.
PLACES = {
    "reasoning": ("Let me see.", prose, 0.25),
    "a string argument": (_CALL + '"text" type="string"»Dear', prose, 0.25),
    "a string inside JSON": (_CALL + '"lines" type="array"»["Dear', prose, 0.5),
    "JSON of short values": (_CALL + '"edits" type="array"»[', edits, 0.5),
}


def wide_k3(files: Path) -> Path:
    """K3's own vocabulary and format on the tiny Llama."""
    copy = partial(shutil.copytree, files, copy_function=shutil.copyfile, dirs_exist_ok=True)

    def build(folder: Path) -> None:
        copy(folder)
        folder.chmod(0o755)
        config = json.loads((files / "config.json").read_text())
        sizes = {key: config["text_config"][key] for key in ("vocab_size", "eos_token_id")}
        (folder / "config.json").write_text(json.dumps(config | sizes))

    return tiny_k3(cache_folder("wide-k3-files", Path(__file__).read_bytes(), build))


def mask_costs(source: Path, toolset: list[dict], rounds: int) -> Iterator[Row]:
    """Each round is a later step, at which each request stands at another token of the text."""
    family = family_of(source)
    tools = [tool(one["function"].get("parameters"), one["function"]["name"]) for one in toolset]
    constraint = family.constraint(chat(*tools, tool(WRITE, "write"), thinking=True), "full")
    speculative = {"method": "ngram_gpu", "num_speculative_tokens": DRAFTS}
    for place, (opening, text, target) in PLACES.items():
        written = family.vocabulary.encode_markup(xtml(opening))
        with driven_core(
            source, speculative=speculative, engine={"max_num_seqs": REQUESTS}
        ) as core:
            rest = {}
            for number in range(REQUESTS):
                script = written + family.vocabulary.encode_text(text(random.Random(number)))
                start = len(written) + number % 16
                rest[core.add(constraint, script[: start + 1], written=start)] = script[start:]
            ours, stock = [], []
            for _ in range(1 + rounds):
                drafts = {one.request_id: script[:DRAFTS] for one, script in rest.items()}
                for side, cost in zip(
                    (ours, stock), _one_step(core.scheduler, drafts), strict=True
                ):
                    side.append(1e3 * cost)
                for request, script in rest.items():
                    grammar = request.structured_output_request.grammar
                    assert grammar.accept_tokens(request.request_id, script[:3])
                    del script[:3]
        work = f"Masks of {REQUESTS} requests with {DRAFTS} drafts, in {place}"
        yield Row(work, "CPU ms a step", ours[1:], stock[1:], "vLLM's filling", at_most=target)


def _one_step(scheduler: Scheduler, drafts: dict[str, list[int]]) -> tuple[float, float]:
    masks = []

    def cost(kind: type) -> float:
        step, proposed = step_with(drafts)
        start = time.thread_time()
        kind.update_draft_token_ids_in_output(scheduler, proposed, step)
        masks.append(kind.get_grammar_bitmask(scheduler, step).grammar_bitmask)
        return time.thread_time() - start

    ours = cost(type(scheduler))
    # vLLM gets its own grammar class on the bare matcher, without the clock that bounds ours.
    holders = [scheduler.requests[name].structured_output_request for name in drafts]
    grammars = [holder.grammar for holder in holders]
    for holder, one in zip(holders, grammars, strict=True):
        holder.grammar = XgrammarGrammar(one.vocab_size, one.matcher._matcher, one.ctx)
    stock = cost(Scheduler)
    for holder, one in zip(holders, grammars, strict=True):
        holder.grammar = one
    assert np.array_equal(masks[0].dense(), masks[1]), "the masks differ"
    return ours, stock


def steps_a_token(name: str, source: Path, rows: list[dict]) -> Row:
    """Each call is forced, with four other tools on offer. Nothing but the grammar drafts."""
    family = family_of(source)
    stop = family.vocabulary.table.stop_ids[0]
    with driven_core(source, grammar_drafts=True) as core:
        calls = 0
        for number, row in enumerate(rows):
            functions = {one["tool"]["function"]["name"]: one for one in rows[number::-1][:5][::-1]}
            tools = [tool(one["tool"]["function"]["parameters"], n) for n, one in functions.items()]
            constraint = family.constraint(chat(*tools, tool_choice="required"), "full")
            text = call_text(family.name, row["tool"]["function"]["name"], row["valid"][0].items())
            core.add(constraint, [*family.vocabulary.encode_markup(text), stop])
            core.run()
            calls += 1
    counts = core.worker.counts
    work = f"{calls} real calls, {counts['tokens']:,} tokens, as {name} writes them"
    steps = [counts["steps"] / counts["tokens"]]
    return Row(work, "steps a token", steps, [1], "no drafts", at_most=0.6)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_path", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--corpus", type=Path, default=SHARED / "corpus")
    parser.add_argument("--k3", type=Path, default=SHARED / "models/kimi-k3", help="its tokenizer")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    def show(row: Row) -> None:
        print(json.dumps(asdict(row)) if options.json else row.markdown(), flush=True)

    def read(name: str) -> list[dict]:
        return [json.loads(line) for line in (options.corpus / name).read_text().splitlines()]

    k3, glm = wide_k3(options.k3), wide_glm(options.k3 / "tiktoken.model")
    toolset = min((one["tools"] for one in read("toolsets.jsonl")), key=lambda t: abs(len(t) - 20))
    # The other sources' arguments were generated, not written for a task.
    calls = [
        row for row in read("tools.jsonl") if row["source"].startswith("bfcl") and row["valid"]
    ]
    for row in mask_costs(k3, toolset, options.rounds):
        show(row)
    for name, source in (("Kimi K3", k3), ("GLM-4.7", glm)):
        show(steps_a_token(name, source, calls))


if __name__ == "__main__":
    main()
