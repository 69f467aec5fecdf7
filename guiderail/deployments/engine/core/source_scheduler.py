"""Counts the KV that a connector gave a request only once the request has its first token.

vLLM counts a read when it begins, so one that fails and is recomputed would look like a success.
"""

from collections import Counter
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


class SourceScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reads: dict[Any, tuple[Any, dict[Any, int]]] = {}
        sources_of = self.connector.get_external_cache_hit_sources

        def note_read(request: Any, tokens: int) -> Any:
            sources = sources_of(request, tokens)
            self._reads[request] = request.prefill_stats, sources
            return sources

        self.connector.get_external_cache_hit_sources = note_read

    def update_from_output(self, step: Any, result: Any) -> Any:
        """A request's first output also says where its KV was read, in a field that is unused."""
        reads = {request.request_id: sources for request, (_, sources) in self._reads.items()}
        by_client = super().update_from_output(step, result)
        for outputs in by_client.values() if reads else ():
            for output in outputs.outputs:
                if output.prefill_stats and output.prefill_stats.num_external_cached_tokens:
                    sources = reads.get(output.request_id, {}).items()
                    output.trace_headers = {source.value: str(count) for source, count in sources}
        return by_client

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        used: Counter[Any] = Counter()
        for request, (prefill, sources) in list(self._reads.items()):
            has_begun = request.prefill_stats is None
            if has_begun and prefill and prefill.num_external_cached_tokens:
                used.update(sources)
            if has_begun or request.is_finished():
                del self._reads[request]
        if (stats := super().make_stats(*args, **kwargs)) is not None:
            stats.connector_prefix_cache_stats.hits_by_source = dict(used)
        return stats
