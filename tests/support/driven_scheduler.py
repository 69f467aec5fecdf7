"""vLLM's step loop and our scheduler, with a worker whose model writes given tokens."""

import random
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import torch
import xgrammar
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from guiderail.deployments.claims import PLAIN
from guiderail.deployments.engine.core.scheduler import create_scheduler
from guiderail.deployments.engine.startup import vllm_config
from guiderail.deployments.engine.vllm_request import sampling_params
from guiderail.deployments.engine.vllm_version import has_v1_runner, mask_rows
from guiderail.deployments.messages import EngineRequest, Prepared
from guiderail.deployments.settings import EngineSettings
from guiderail.parsers.sampling import Sampling
from tests.support.engines import DEVICE, engine_environment
from tests.support.model_files import family_of

BLOCK = 32
PROMPT = [500] * 20
WRONG_DRAFT = 501


def _done(value):
    future = Future()
    future.set_result(value)
    return future


class ScriptedWorker:
    """Holds every mask that a token is sampled under against a matcher of its own."""

    def __init__(self, scheduler, accuracy):
        self.scripts, self.counts = {}, Counter()
        self._scheduler, self._accuracy = scheduler, accuracy
        self._random = random.Random(0)
        self._written, self._unread, self._drafts, self._batch = {}, {}, {}, []

    def execute_model(self, step, non_block):
        self._step = step
        self.counts["preempted"] += len(step.preempted_req_ids or ())
        for new in step.scheduled_new_reqs:
            self._written[new.req_id] = len(new.prefill_token_ids) - len(PROMPT)
            self._unread[new.req_id] = len(new.prefill_token_ids) - new.num_computed_tokens
            self._drafts[new.req_id] = []
        return _done(None if step.total_num_scheduled_tokens else _result([], []))

    def take_draft_token_ids(self):
        names = self._batch if has_v1_runner() else list(self._drafts)
        return DraftTokenIds(names, [list(self._drafts[name]) for name in names])

    def sample_tokens(self, masks, non_block):
        step, rows, start = self._step, {}, 0
        for name in masks.structured_output_request_ids if masks else ():
            drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
            end = start + mask_rows(drafts, self._scheduler.num_spec_tokens)
            rows[name] = masks.grammar_bitmask.distinct[masks.grammar_bitmask.index[start:end]]
            start = end
        table = masks.grammar_bitmask.draft_rows if masks else {}
        self._batch, sampled = list(step.num_scheduled_tokens), []
        for name, count in step.num_scheduled_tokens.items():
            drafts = step.scheduled_spec_decode_tokens.get(name, [])
            self._unread[name] -= count - len(drafts)
            sampled.append([] if self._unread[name] else self._sample(name, drafts, rows.get(name)))
            if sampled[-1]:
                self._unread[name] = 1
                self._draft(name, sampled[-1], table.get(name, ()))
        verified = [len(step.scheduled_spec_decode_tokens.get(name, ())) for name in self._batch]
        return _done(_result(self._batch, sampled, verified))

    def _sample(self, name, drafts, rows):
        script, expected = self.scripts[name]
        start = end = self._written[name]
        if start >= len(script):
            return [WRONG_DRAFT]  # a step that was scheduled before the last one's stop was known
        for draft in [*drafts, None]:
            assert np.array_equal(rows[end - start], expected[end]), f"{name} at token {end}"
            end += 1
            if end == len(script) or draft != script[end - 1]:
                break
        self._written[name] = end
        self.counts.update(steps=1, tokens=end - start, slots=len(drafts))
        return script[start:end]

    def _draft(self, name, sampled, rows):
        ahead = self.scripts[name][0][self._written[name] :]
        own = self._step.num_spec_tokens_to_schedule
        drafts = [t if self._random.random() < self._accuracy else WRONG_DRAFT for t in ahead[:own]]
        drafts += [0] * (self._scheduler.num_spec_tokens - len(drafts))
        for row in rows:
            if (row.sampled, row.last_token) == (len(sampled), sampled[-1]):
                drafts[: len(row.forced)] = row.forced
        self._drafts[name] = drafts


def _result(names, sampled, verified=()):
    if has_v1_runner():
        return ModelRunnerOutput(names, {name: at for at, name in enumerate(names)}, sampled)
    counts = {"num_drafted_tokens_per_req": verified, "num_verified_tokens_per_req": verified}
    return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **counts)


class DrivenCore:
    """What `EngineCore.step_with_batch_queue` needs of an EngineCore."""

    is_mm_encoder_only = is_pooling_model = False
    deferred_step, num_executed_steps = None, 0

    def __init__(self, config, scheduler, table, accuracy):
        self.scheduler, self._table = scheduler, table
        self.model_executor = self.worker = ScriptedWorker(scheduler, accuracy)
        self.batch_queue, self.batch_queue_size = deque(), config.max_concurrent_batches
        self.check_for_draft_tokens = config.speculative_config is not None
        self.outputs, self.finished, self.drafts = {}, {}, Counter()

    def __getattr__(self, hook):
        if hook in ("log_error_detail", "capture_iteration_details"):
            return lambda _: nullcontext()
        return Future.result if hook == "_wait_for_output" else lambda *_: None

    def add(self, constraint, script, *, written=0, priority=0, claim=PLAIN):
        """`written` tokens of the script are replayed, as after a failover."""
        name = f"request-{len(self.outputs)}"
        prepared = Prepared(b"", "", constraint)
        turn = EngineRequest(name, prepared, Sampling(), script[:written], claim=claim)
        keywords = {"max_tokens": len(script) + 8, "stop_token_ids": list(self._table.stop_ids)}
        params = sampling_params(turn, keywords)
        params._validate_structured_outputs()
        request = Request(name, PROMPT + script[:written], params, None, priority=priority)
        self.scheduler.structured_output_manager.grammar_init(request)
        request.structured_output_request._grammar.result()
        self.scheduler.add_request(request)
        self.outputs[name] = script[:written]
        compiled = request.structured_output_request.grammar.ctx
        self.worker.scripts[name] = script, masks_along(compiled, script, self._table)
        return request

    def run(self, until=lambda: False):
        while (self.scheduler.has_requests() or self.batch_queue) and not until():
            for batch in (EngineCore.step_with_batch_queue(self)[0] or {}).values():
                for output in batch.outputs:
                    self.outputs[output.request_id] += output.new_token_ids
                    if output.finish_reason is not None:
                        self.finished[output.request_id] = str(output.finish_reason)
                if stats := batch.scheduler_stats and batch.scheduler_stats.spec_decoding_stats:
                    self.drafts.update(all=stats.num_draft_tokens, kept=stats.num_accepted_tokens)


def masks_along(compiled, token_ids, table):
    matcher = xgrammar.GrammarMatcher(compiled)
    masks = xgrammar.allocate_token_bitmask(len(token_ids), len(table.tokens))
    for position, token_id in enumerate(token_ids):
        matcher.fill_next_token_bitmask(masks, position)
        if not matcher.accept_token(token_id):
            raise ValueError(f"the script leaves its grammar at token {position}")
    return masks.numpy()


def _one_layer():
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if has_v1_runner():
        return kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**shape))
    policy = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return kv.KVCacheGroup({"layer": kv.AttentionSpec(**shape)}, policy, BLOCK)


@contextmanager
def driven_core(source, *, stages=1, blocks=4096, accuracy=0.8, engine=None, **given):
    """`accuracy` is the share of the drafter's guesses that are right."""
    arguments = {"max_model_len": 4096, "block_size": BLOCK, "enable_prefix_caching": False}
    settings = EngineSettings(source=str(source), engine=arguments | (engine or {}), **given)
    with engine_environment(settings):
        config = vllm_config("driven", settings, DEVICE, warm_keys=0)
    config.parallel_config.pipeline_parallel_size = stages
    config.cache_config.num_gpu_blocks = blocks
    manager = StructuredOutputManager(config)
    scheduler = create_scheduler(
        vllm_config=config,
        structured_output_manager=manager,
        kv_cache_config=kv.KVCacheConfig(blocks, [], [_one_layer()]),
        block_size=BLOCK,
        **{"log_stats" if has_v1_runner() else "collect_stats": True},
    )
    try:
        yield DrivenCore(config, scheduler, family_of(source).vocabulary.table, accuracy)
    finally:
        manager.clear_backend()


def step_with(drafts):
    """A step of these requests, as far as the making of masks reads it."""
    return SimpleNamespace(
        has_structured_output_requests=True,
        num_scheduled_tokens={name: 1 + len(ids) for name, ids in drafts.items()},
        scheduled_spec_decode_tokens={name: [-1] * len(ids) for name, ids in drafts.items()},
    ), DraftTokenIds(list(drafts), [list(ids) for ids in drafts.values()])
