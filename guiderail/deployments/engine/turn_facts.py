"""What a request's record needs to know from inside vLLM, whose metrics tell it only in sums."""

from typing import Any

from guiderail.deployments.engine.step_counts import source_name
from guiderail.deployments.messages import TurnFacts


def keep_sources(output_processor: Any) -> None:
    """Puts what `SourceScheduler` says of a request on its statistics, which each output carries.

    A field of the output itself would be lost when vLLM merges it with the next.
    """
    process = output_processor.process_outputs

    def process_and_keep(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            prefill = output.prefill_stats
            if prefill and (state := output_processor.request_states.get(output.request_id)):
                state.stats.sources = sources = {"gpu": prefill.num_local_cached_tokens}
                for source, tokens in (output.trace_headers or {}).items():
                    name = source_name(source)
                    sources[name] = sources.get(name, 0) + int(tokens)
        return process(outputs, *args, **kwargs)

    output_processor.process_outputs = process_and_keep


def turn_facts(output: Any) -> TurnFacts:
    stats = output.metrics
    prefill_s = max(0.0, stats.first_token_ts - stats.scheduled_ts)
    return TurnFacts(prefill_s, stats.num_preemptions, getattr(stats, "sources", None))
