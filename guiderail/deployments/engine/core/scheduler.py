"""vLLM's `scheduler_cls`: the seam at which EngineCore gets our grammars and their drafts."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from guiderail.deployments.engine.core.grammar_backend import CachedGrammarBackend
from guiderail.deployments.engine.core.grammar_drafts import GrammarDrafter
from guiderail.deployments.engine.core.process import CoreSetup
from guiderail.deployments.settings import redis_url_on_node
from guiderail.grammar_cache.loader import GrammarLoader
from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.registry import load_family
from guiderail.parsers.schema.arguments import common_rules

# Threads start on demand, one for each request that waits for its grammar, and admission bounds
# those. With vLLM's few, requests that wait for one costly grammar would hold up all others.
_GRAMMAR_THREADS = 4096


def create_scheduler(*, vllm_config: Any, structured_output_manager: Any, **rest: Any) -> Scheduler:
    """A function, not a class, because the right base class depends on the config."""
    setup = CoreSetup.of(vllm_config)
    vocabulary = load_family(setup.source, setup.family).vocabulary
    width, logits = len(vocabulary.table.tokens), vllm_config.model_config.get_vocab_size()
    if width != logits:
        # Otherwise the first constrained request would end the engine, on a mask of the wrong size.
        raise ValueError(f"{setup.source} has {width} token ids, but the model {logits} logits")
    loader = GrammarLoader(vocabulary.table, redis_url_on_node(None), common_rules())
    loader.warm(setup.warm_keys)
    manager = structured_output_manager
    manager.backend = CachedGrammarBackend(vllm_config, loader)
    manager.executor = ThreadPoolExecutor(_GRAMMAR_THREADS, thread_name_prefix="grammar")

    arguments = rest | {"vllm_config": vllm_config, "structured_output_manager": manager}
    if setup.grammar_drafts:
        return GrammarDraftScheduler(vocabulary, **arguments)
    if vllm_config.scheduler_config.async_scheduling:
        return AsyncScheduler(**arguments)
    return Scheduler(**arguments)


class GrammarDraftScheduler(Scheduler):
    def __init__(self, vocabulary: Vocabulary, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._drafter = GrammarDrafter(vocabulary, limit=self.num_spec_tokens)

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        """Called after each step. The base class keeps the proposals that the grammar allows."""
        super().update_draft_token_ids(draft_token_ids)
        for request_id in draft_token_ids.req_ids:
            request = self.requests.get(request_id)
            if request is None or request.is_finished() or request.is_prefill_chunk:
                continue
            if request.use_structured_output:
                matcher = request.structured_output_request.grammar.matcher
                drafts = self._drafter.drafts(matcher, request.spec_token_ids)
                if drafts is not request.spec_token_ids:
                    manager = self.structured_output_manager
                    request.spec_token_ids = manager.validate_tokens(request, drafts)
