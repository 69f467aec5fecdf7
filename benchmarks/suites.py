"""Which rows run on which servers. Each suite starts its own, and stops them."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import (
    chat,
    extremes,
    failover,
    flood,
    growth,
    huge,
    overhead,
    parsing,
    placement,
    prefill,
    sharing,
    tools,
)
from benchmarks.figures import Row
from benchmarks.load import Endpoint
from benchmarks.servers import Pair, endpoint, vllm_serve
from benchmarks.tools import THERMOSTAT, Tools
from benchmarks.wide_glm import wide_glm
from guiderail.cluster.config.cluster_config import load_config
from guiderail.deployments.settings import Device, ModelSettings
from tests.support.checkpoints import idle_model, tiny_glm
from tests.support.cluster import Cluster, running_cluster
from tests.support.model_files import SMOLLM2
from tests.support.traffic import loads

Model = dict[str, Any]
Results = Iterator[Row | str]

NAMES = (
    *("smollm2", "tiny_glm", "overhead", "long_turns", "drafts", "unseen_tools"),
    *("parsing", "growth", "restart", "affinity", "failover", "placement", "prefill", "gpu_path"),
    *("flood", "extremes"),
)
_NGRAM = {"method": "ngram", "num_speculative_tokens": 8}


@dataclass(frozen=True)
class Suites:
    rounds: int
    device: Device
    toolsets: list[Tools]
    ranks: Path | None
    peer_gpus: str | None = None
    trace: Path | None = None

    def smollm2(self) -> Results:
        with self._pair("smollm2", {"source": SMOLLM2}) as pair:
            yield from chat.plain_chat(pair, least=0.97, slowest_start=None)
            yield tools.grammar_cost(pair, [THERMOSTAT])

    def tiny_glm(self) -> Results:
        with self._pair("tiny-glm", {"source": str(tiny_glm())}) as pair:
            yield from chat.plain_chat(pair, least=0.8, slowest_start=2)
            yield tools.grammar_cost(pair, self._tools_near(5))
            yield from tools.bystander(pair)
            yield from huge.bystander(pair)

    def overhead(self) -> Results:
        with self._three("idle", {"source": str(idle_model(512))}) as ends:
            yield from overhead.tokens_and_requests(ends, self.rounds)

    def long_turns(self) -> Results:
        """On a real vocabulary, since tokenizing is most of the peers' work."""
        front = {"preprocessor": {"replicas": {"min": 3}}}
        with self._three("idle", {"source": str(idle_model())}, front) as ends:
            yield from overhead.long_turns(ends, self.rounds, [THERMOSTAT])

    def drafts(self) -> Results:
        """On real weights: random ones spell a call in odd tokens, and the peer's never end it."""
        model = {"source": SMOLLM2, "grammar_drafts": True}
        with self._pair("smollm2", model) as pair:
            yield tools.forced_calls(pair)
            with self._peer("smollm2", model | {"speculative": _NGRAM}) as (peer, _):
                with_ngram = Pair(pair.cluster, pair.ours, peer, self.rounds)
                yield tools.forced_calls(with_ngram, "vllm serve with ngram")

    def unseen_tools(self) -> Results:
        if not (self.ranks and self.toolsets):
            yield "Unseen tools: not measured, for want of --toolsets and --ranks."
            return
        with self._pair("wide-glm", {"source": str(wide_glm(self.ranks))}) as pair:
            yield from self._unseen_tools(pair)

    def parsing(self) -> Results:
        for case, ours, peer in parsing.measure():
            work = f"Parsing, {case}"
            yield Row(work, "CPU ms", [1e3 * ours], [1e3 * peer], "vLLM's parsers", at_most=0.333)

    def growth(self) -> Results:
        """On the wide GLM if there is one, whose prompts stay short however many the tools."""
        source = wide_glm(self.ranks) if self.ranks else tiny_glm()
        with self._cluster({"models": {"glm": {"source": str(source)}}}) as cluster:
            to, meter = endpoint(cluster, "glm"), growth.Meter(cluster, "glm")
            agents_tools = self._tools_near(20)
            yield growth.unit_costs(meter, cluster, to, agents_tools)
            many = self._tools_near(100) if self.ranks else agents_tools
            yield from growth.tenfold(meter, to, many, min(self.rounds, 3))
            yield growth.long_run(meter, to, [THERMOSTAT])

    def extremes(self) -> Results:
        def start(config: dict[str, Any]) -> AbstractContextManager[Cluster]:
            models = {name: self._sized(model) for name, model in config["models"].items()}
            return self._cluster(config | {"models": models})

        yield from extremes.beside_images(start, self.rounds)
        yield extremes.stored_conversation(start)
        yield extremes.admission(min(self.rounds, 3))

    def restart(self) -> Results:
        yield sharing.restart(self._cluster, "tiny-glm", {"source": str(tiny_glm())}, 3)

    def affinity(self) -> Results:
        engine = {"kv_cache_memory_bytes": 80 << 20, "block_size": 32}
        model = {"source": str(tiny_glm()), "replicas": {"min": 3}, "engine": engine}
        config = {"ingress": {"replicas": {"min": 2}}, "models": {"tiny-glm": model}}
        with self._cluster(config) as cluster:
            kv_tokens = sum(load["kv_tokens"] for load in loads(cluster, "tiny-glm"))
            yield from placement.live(endpoint(cluster, "tiny-glm"), kv_tokens, min(self.rounds, 3))

    def failover(self) -> Results:
        with tempfile.TemporaryDirectory() as directory:
            tiers = {"host_memory_gb": 0.25, "directory": directory, "directory_gb": 1}
            model = {"source": str(tiny_glm()), "replicas": {"min": 2}, "kv_tiers": tiers}
            with self._cluster({"models": {"tiny-glm": model}}) as cluster:
                yield from failover.from_directory(cluster, "tiny-glm")

    def placement(self) -> Results:
        if self.trace:
            yield from placement.simulated(placement.read_trace(self.trace))
        else:
            yield "Simulated placement: not measured, for want of --trace."

    def prefill(self) -> Results:
        """On real weights, since the tiny GLM reads a prompt in no time."""
        with self._cluster({"models": prefill.models(self._sized({"source": SMOLLM2}))}) as cluster:
            yield from prefill.bystander(cluster, min(self.rounds, 3))

    def flood(self) -> Results:
        with tempfile.TemporaryDirectory() as folder:
            (keys := Path(folder, "keys")).write_text(flood.KEYS)
            config = {
                "ingress": {"replicas": {"min": 2}},
                "models": {"tiny-glm": {"source": str(tiny_glm())} | flood.PLACES},
                "auth": {"keys_file": str(keys)},
                "tenants": {"flood": {}, "short": {}},
            }
            with self._cluster(config) as cluster:
                yield from flood.beside_a_flood(endpoint(cluster, "tiny-glm"), self.rounds)

    def gpu_path(self) -> Results:
        """In a process of its own, which on a CPU has vLLM 0.35 in front of the installed one."""
        if not (self.ranks and self.toolsets):
            yield "Masks and steps a token: not measured, for want of --toolsets and --ranks."
            return
        command = [sys.executable, "-m", "benchmarks.gpu_path", "--json", "--k3", self.ranks.parent]
        if self.device == "cpu":
            command = [Path(__file__).parents[1] / "scripts/on-gpu-path", "0.35", *command]
        lines = subprocess.check_output(command, text=True).splitlines()
        yield from (Row(**json.loads(line)) for line in lines if line.startswith('{"work"'))

    def of_config(self, path: Path) -> Results:
        """The rows that have a peer, for each model of a config in turn, on one replica."""
        for name, settings in load_config(path).models.items():
            model = settings.model_dump(exclude_unset=True, exclude={"replicas"})
            with self._pair(name, model) as pair:
                yield from chat.plain_chat(pair, least=0.95, slowest_start=2)
                yield from self._unseen_tools(pair)
                yield from tools.bystander(pair)
                if settings.grammar_drafts:
                    yield tools.forced_calls(pair)
                yield tools.grammar_cost(pair, [THERMOSTAT])

    def _unseen_tools(self, pair: Pair) -> Results:
        tools.warm_up(pair)  # A replica also reports its context only a moment after it starts.
        fitting = [one for one in self.toolsets if tools.fits(pair.ours, one)]
        if too_long := len(self.toolsets) - len(fitting):
            yield f"Unseen tools: {too_long} sets are too long for {pair.ours.model}'s context."
        if fitting:
            yield from tools.unseen_tools(pair, fitting)

    def _tools_near(self, count: int) -> Tools:
        return min(self.toolsets or [[THERMOSTAT]], key=lambda one: abs(len(one) - count))

    def _sized(self, model: Model) -> Model:
        """On a CPU, `vllm serve` would take nearly all of the host's memory for its KV cache."""
        cache = {"kv_cache_memory_bytes": 1 << 30} if self.device == "cpu" else {}
        return model | {"engine": cache | model.get("engine", {})}

    def _cluster(self, config: dict[str, Any]) -> AbstractContextManager[Cluster]:
        return running_cluster(config | {"device": self.device}, timeout_s=3600)

    def _peer(
        self, name: str, model: Model, *meanwhile: Any, rust: bool = False
    ) -> AbstractContextManager[Any]:
        settings = ModelSettings(**self._sized(model))
        return vllm_serve(name, settings, self.device, self.peer_gpus, *meanwhile, rust=rust)

    @contextmanager
    def _three(
        self, name: str, model: Model, front: Model | None = None
    ) -> Iterator[dict[str, Endpoint]]:
        """Ours and both of vLLM's front ends."""
        engine = {"max_num_seqs": overhead.STREAMS, "gpu_memory_utilization": 0.2}
        model = model | {"engine": engine}
        ours = partial(self._cluster, {"models": {name: self._sized(model)}} | (front or {}))
        both = partial(self._peer, name, model, ours)
        with self._peer(name, model, both, rust=True) as (rust, (peer, cluster)):
            yield {
                "Guiderail": endpoint(cluster, name),
                "vllm serve": peer,
                "its Rust front end": rust,
            }

    @contextmanager
    def _pair(self, name: str, model: Model) -> Iterator[Pair]:
        start_cluster = partial(self._cluster, {"models": {name: self._sized(model)}})
        with self._peer(name, model, start_cluster) as (peer, cluster):
            yield Pair(cluster, endpoint(cluster, name), peer, self.rounds)
