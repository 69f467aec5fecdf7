"""vLLM's `scheduler_cls`: the seam at which EngineCore gets our grammars, masks and drafts."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from guiderail.deployments.engine import vllm_version
from guiderail.deployments.engine.core.bounded_matcher import StepCost
from guiderail.deployments.engine.core.draft_rows import DraftRow, DraftRows
from guiderail.deployments.engine.core.fair_scheduler import FairScheduler
from guiderail.deployments.engine.core.grammar_backend import CachedGrammarBackend
from guiderail.deployments.engine.core.grammar_drafts import GrammarDrafter
from guiderail.deployments.engine.core.lease_scheduler import LeaseScheduler
from guiderail.deployments.engine.core.process import CoreSetup
from guiderail.deployments.engine.core.request_masks import Mask, MaskKit, RequestMasks
from guiderail.deployments.engine.core.source_scheduler import SourceScheduler
from guiderail.deployments.engine.core.step_masks import StepMasks
from guiderail.deployments.settings import redis_url_on_node
from guiderail.grammar_cache.loader import GrammarLoader
from guiderail.parsers.checkpoint.vocabulary import Vocabulary
from guiderail.parsers.registry import load_family
from guiderail.parsers.schema.arguments import common_rules

# Threads start on demand, one for each request that waits for its grammar, and admission bounds
# those. With vLLM's few, requests that wait for one costly grammar would hold up all others.
_GRAMMAR_THREADS = 4096
# A compile takes every core that it finds, and must leave the streams theirs.
_NICENESS = 10
_NO_DRAFT = -1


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
    vllm_version.install_backend(manager, backend := CachedGrammarBackend(vllm_config, loader))
    manager.executor = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar", os.nice, (_NICENESS,))

    ours: type = MaskScheduler
    if setup.grammar_drafts:
        on_v2 = vllm_version.uses_v2_runner(vllm_config)
        ours = DraftRowScheduler if on_v2 else GrammarDraftScheduler
    if vllm_config.kv_transfer_config:
        ours = type(f"Source{ours.__name__}", (SourceScheduler, ours), {})
    if setup.hands_off:
        ours = type(f"Lease{ours.__name__}", (LeaseScheduler, ours), {})
    if vllm_config.scheduler_config.async_scheduling:
        ours = type(f"Async{ours.__name__}", (ours, AsyncScheduler), {})
    made = ours(vocabulary, vllm_config=vllm_config, structured_output_manager=manager, **rest)
    made.step_cost = backend.step_cost
    return made


class MaskScheduler(FairScheduler):
    """Checks a step's drafts and makes its masks in one walk, where vLLM takes two."""

    step_cost: StepCost

    def __init__(self, vocabulary: Vocabulary, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._everything = MaskKit.of(vocabulary.table).everything

    def update_draft_token_ids_in_output(self, draft_token_ids: Any, step: Any) -> None:
        scheduled = step.scheduled_spec_decode_tokens
        for name, ids in zip(draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True):
            if width := len(scheduled.get(name, ())):
                scheduled[name] = (ids + [_NO_DRAFT] * width)[:width]

    def get_grammar_bitmask(self, step: Any) -> Any:
        self.step_cost.seconds = 0
        rows: list[Mask] = []
        valid_drafts: dict[str, int] = {}
        for name in step.num_scheduled_tokens if step.has_structured_output_requests else ():
            request = self.requests.get(name)
            if request and request.use_structured_output and not request.is_prefill_chunk:
                drafts = step.scheduled_spec_decode_tokens.get(name, ())
                masks = self._masks(request, drafts)
                valid_drafts[name] = len(masks) - 1
                unused = vllm_version.mask_rows(len(drafts), self.num_spec_tokens) - len(masks)
                rows += masks + [self._everything] * unused
        if not rows:
            return None
        step.valid_drafts = valid_drafts
        names, counts = list(valid_drafts), list(valid_drafts.values())
        return vllm_version.grammar_output(names, StepMasks.of(rows), counts)

    def update_from_output(self, step: Any, result: Any) -> Any:
        if step.scheduled_spec_decode_tokens:
            vllm_version.count_drafts(step, result, vars(step).get("valid_drafts", {}))
        return super().update_from_output(step, result)

    def _masks(self, request: Any, drafts: list[int]) -> list[Mask]:
        return _masks_of(request).along(drafts)


class DraftRowScheduler(MaskScheduler):
    """On the V2 runner a worker holds the drafts, and the scheduler chooses only their number."""

    def __init__(self, vocabulary: Vocabulary, **arguments: Any) -> None:
        super().__init__(vocabulary, **arguments)
        self._draft_rows = DraftRows(GrammarDrafter(vocabulary, limit=self.num_spec_tokens))
        self._own_drafts = CoreSetup.of(self.vllm_config).own_drafts
        self._table: dict[str, list[DraftRow]] = {}

    def _update_after_schedule(self, step: Any) -> None:
        if self._own_drafts is not None:
            step.num_spec_tokens_to_schedule = min(
                step.num_spec_tokens_to_schedule, self._own_drafts
            )
        self._own_width = step.num_spec_tokens_to_schedule
        self._table = {}
        super()._update_after_schedule(step)

    def get_grammar_bitmask(self, step: Any) -> Any:
        self._draft_rows.start_step()
        output = super().get_grammar_bitmask(step)
        if self._table:
            output.grammar_bitmask.draft_rows.update(self._table)
        if self.scheduler_config.async_scheduling:
            for name in self._table:
                self.requests[name].spec_token_ids = [_NO_DRAFT] * self._width(name)
        return output

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        """Called only where scheduling is synchronous."""
        for name, ids in zip(draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True):
            del ids[self._width(name) :]
        super().update_draft_token_ids(draft_token_ids)

    def _masks(self, request: Any, drafts: list[int]) -> list[Mask]:
        masks = super()._masks(request, drafts)
        if rows := self._draft_rows.of(_masks_of(request), drafts, masks):
            self._table[request.request_id] = rows
        return masks

    def _width(self, name: str) -> int:
        return max([self._own_width, *(len(row.forced) for row in self._table.get(name, ()))])


class GrammarDraftScheduler(MaskScheduler):
    """The V1 runner takes its drafts from the scheduler, which knows each step's tokens."""

    def __init__(self, vocabulary: Vocabulary, **arguments: Any) -> None:
        super().__init__(vocabulary, **arguments)
        self._drafter = GrammarDrafter(vocabulary, limit=self.num_spec_tokens)

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        """Called after each step. The base class keeps the proposals that the grammar allows."""
        super().update_draft_token_ids(draft_token_ids)
        for request_id in draft_token_ids.req_ids:
            request = self.requests.get(request_id)
            if request is None or request.is_finished() or request.is_prefill_chunk:
                continue
            if request.use_structured_output:
                grammar = request.structured_output_request.grammar
                drafts = self._drafter.drafts(grammar.matcher, request.spec_token_ids)
                if drafts is not request.spec_token_ids:
                    request.spec_token_ids = grammar.validate_tokens(drafts)


def _masks_of(request: Any) -> RequestMasks:
    masks: RequestMasks = request.structured_output_request.grammar.masks
    return masks
