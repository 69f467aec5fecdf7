"""What an engine has done so far, from the statistics of its steps."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from guiderail.deployments.engine.vllm_version import preemptions_in
from guiderail.deployments.messages import PROMPT_SOURCES

_TIERS = {"host": "host", "disk": "directory"}


def source_name(in_vllm: str) -> str:
    return _TIERS.get(in_vllm, "transferred")


class StepCounts(StatLoggerBase):
    def __init__(self) -> None:
        self._by_rank: dict[int, Any] = {}
        self.steps = 0
        """Those that gave tokens."""
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.preemptions = 0
        self.prompt_tokens = dict.fromkeys(PROMPT_SOURCES, 0)

    @property
    def running(self) -> int:
        return sum(stats.num_running_reqs for stats in self._by_rank.values())

    @property
    def waiting(self) -> int:
        return sum(stats.num_waiting_reqs for stats in self._by_rank.values())

    @property
    def kv_use(self) -> float:
        """Of the fullest rank, since a turn cannot use another's cache."""
        return max((stats.kv_cache_usage for stats in self._by_rank.values()), default=0.0)

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, *_: Any, engine_idx: int = 0, **__: Any
    ) -> None:
        self.preemptions += preemptions_in(scheduler_stats, iteration_stats)
        if iteration_stats is not None:
            self.steps += bool(iteration_stats.num_generation_tokens)
            self.prompt_tokens["gpu"] += iteration_stats.prompt_token_stats.local_cache_hit
            self.prompt_tokens["computed"] += iteration_stats.prompt_token_stats.computed
        if scheduler_stats is not None:
            self._by_rank[engine_idx] = scheduler_stats
            if (drafts := scheduler_stats.spec_decoding_stats) is not None:
                self.drafted_tokens += drafts.num_draft_tokens
                self.accepted_tokens += drafts.num_accepted_tokens
            if (reads := scheduler_stats.connector_prefix_cache_stats) is not None:
                for source, tokens in reads.hits_by_source.items():
                    self.prompt_tokens[source_name(source.value)] += tokens

    def log_engine_initialized(self) -> None:
        pass
