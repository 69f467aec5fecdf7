"""Schemas beside llguidance, and xgrammar's lazy compilation: `python -m benchmarks.schemas`.

Times are this thread's CPU. The lazy rows need xgrammar 0.2.9: run it under `on-gpu-path 0.35`.
"""

import argparse
import inspect
import json
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import llguidance
import xgrammar

from guiderail.errors import RequestError
from guiderail.parsers.answer import plain_constraint
from guiderail.parsers.registry import load_family
from guiderail.parsers.schema.arguments import common_rules
from tests.support.grammars import answer, call_text, chat, tool
from tests.support.shared import SHARED

HAS_LAZY = "enable_dynamic_compilation" in inspect.signature(xgrammar.GrammarCompiler).parameters


def timed(work, *arguments):
    start = time.thread_time()
    return work(*arguments), 1e3 * (time.thread_time() - start)


def percentile(values, part):
    return sorted(values)[min(int(len(values) * part), len(values) - 1)]


class Xgrammar:
    """A new compiler for each grammar. An engine's has seen the primer, in the background."""

    def __init__(self, table, *, primed, lazy=False):
        self._info, self._primed = table.tokenizer_info(), primed
        self._options = {"enable_dynamic_compilation": True} if lazy else {}
        self._mask = xgrammar.allocate_token_bitmask(1, len(table.tokens))

    def compile(self, spec):
        compiler = xgrammar.GrammarCompiler(self._info, max_threads=1, **self._options)
        if self._primed:  # Serializing makes a lazy grammar work out all its masks.
            primer = compiler.compile_grammar(common_rules())
            _ = primer.serialize_json() if self._options else None
        return timed(compiler.compile_grammar, spec)

    def of_schema(self, schema):
        constraint, build_ms = timed(plain_constraint, answer("json_schema", schema))
        grammar, compile_ms = self.compile(constraint.spec)
        return grammar, build_ms + compile_ms

    def steps(self, grammar):
        matcher = xgrammar.GrammarMatcher(grammar)
        return lambda: matcher.fill_next_token_bitmask(self._mask), matcher.accept_token


class Llguidance:
    def __init__(self, vocabulary):
        table = vocabulary.table

        class Tokenizer(SimpleNamespace):
            def __call__(self, text):
                return vocabulary.encode_text(text + "")

        tokens = [token or b"\xff<unused>" for token in table.tokens]
        described = Tokenizer(tokens=tokens, eos_token_id=table.stop_ids[0], bos_token_id=None)
        described.special_token_ids = sorted(table.control_ids)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(described))

    def of_schema(self, schema):
        def compile_schema():
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
            return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)

        matcher, spent_ms = timed(compile_schema)
        if matcher.is_error():
            raise RequestError(matcher.get_error())
        return matcher, spent_ms

    def steps(self, grammar):
        matcher = grammar.deep_copy()
        return matcher.compute_bitmask, matcher.consume_token


def follow(engine, grammar, ids, mask_ms=None):
    """Whether the tokens are accepted. With `mask_ms`, it is given the time of each mask."""
    fill, accept = engine.steps(grammar)
    for token_id in ids:
        if mask_ms is not None:
            mask_ms.append(timed(fill)[1])
        if not accept(token_id):
            return False
    return True


def answers(engines, vocabulary, cases):
    def ids(value):
        text = json.dumps(value, ensure_ascii=False)
        return [*vocabulary.encode_text(text), vocabulary.table.stop_ids[0]]

    seen = {name: defaultdict(list) for name in engines}
    for case in cases:
        for name, engine in engines.items():
            try:
                grammar, compile_ms = engine.of_schema(case["schema"])
            except RequestError:
                continue
            mine = seen[name]
            mine["compile"].append(compile_ms)
            for number, value in enumerate(case["valid"]):
                masks = None if number else mine["mask"]
                mine["valid"].append(follow(engine, grammar, ids(value), masks))
            mine["invalid"] += [not follow(engine, grammar, ids(one)) for one in case["invalid"]]
    print(f"| {len(cases)} answers | Served | Valid accepted | Invalid masked ", end="")
    print("| Compile ms: median, 99th percentile | Mask ms: median, 99th percentile, longest |")
    for name, mine in seen.items():
        compiles = ", ".join(f"{percentile(mine['compile'], part):.0f}" for part in (0.5, 0.99))
        masks = ", ".join(f"{percentile(mine['mask'], part):.2g}" for part in (0.5, 0.99, 1))
        shares = f"{mean(mine['valid']):.1%} | {mean(mine['invalid']):.1%}"
        print(f"| {name} | {len(mine['compile'])} | {shares} | {compiles} | {masks} |", flush=True)


def tool_sets(engines, model, rows):
    """The first call under a new grammar, in which a lazy one works out its masks."""
    print("\n| Tools | Compiler | Compile ms | Masks of five calls, ms | Longest mask, ms |")
    for count in (5, 20, 100):
        offered = [row["tool"]["function"] for row in rows[:count]]
        tools = [tool(one["parameters"], f"f{n}") for n, one in enumerate(offered)]
        spec = model.constraint(chat(*tools), "full").spec
        for name, engine in engines.items():
            (grammar, compile_ms), masks = engine.compile(spec), []
            for number in range(0, count, count // 5):
                text = call_text(model.name, f"f{number}", rows[number]["valid"][0].items())
                follow(engine, grammar, model.vocabulary.encode_markup(text), masks)
            print(f"| {count} | {name} | {compile_ms:.0f} | {sum(masks):.0f} | {max(masks):.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=str(SHARED / "models/kimi-k3"), help="a folder with a tokenizer")
    add("--schemas", type=Path, default=SHARED / "corpus/schemas.jsonl")
    add("--tools", type=Path, default=SHARED / "corpus/tools.jsonl")
    add("--every", type=int, default=1, help="take every Nth schema")
    options = parser.parse_args()
    schemas, tools = (
        [json.loads(line) for line in path.read_bytes().splitlines()]
        for path in (options.schemas, options.tools)
    )
    model = load_family(options.model)
    table = model.vocabulary.table
    in_engine = {"primed": Xgrammar(table, primed=True)}
    if HAS_LAZY:
        in_engine["primed and lazy"] = Xgrammar(table, primed=True, lazy=True)
    tool_sets(in_engine, model, [row for row in tools if "mcp" in row["source"] and row["valid"]])
    engines = {"new compiler": Xgrammar(table, primed=False)} | in_engine
    cases = [case for case in schemas if case["where"] == "response_format"][:: options.every]
    answers(engines | {"llguidance": Llguidance(model.vocabulary)}, model.vocabulary, cases)


if __name__ == "__main__":
    main()
