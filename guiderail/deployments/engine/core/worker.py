"""vLLM's `worker_cls`: spreads a step's masks on the device, and lays grammar drafts there."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import async_tensor_h2d

from guiderail.deployments.engine.core.draft_rows import DraftRow
from guiderail.deployments.engine.core.nixl import share_the_cores
from guiderail.deployments.engine.core.process import CoreSetup
from guiderail.deployments.engine.core.step_masks import StepMasks
from guiderail.deployments.engine.vllm_version import uses_v2_runner


@cache
def __getattr__(name: str) -> type:
    """`a/b/Class` is our worker on top of `a.b.Class`, which the platform or the config chose."""
    if "/" not in name:
        raise AttributeError(name)
    return type("Worker", (_Worker, resolve_obj_by_qualname(name.replace("/", "."))), {})


class _Worker:
    vllm_config: Any
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        runner, setup = self.model_runner, CoreSetup.of(self.vllm_config)
        if setup.hands_off and runner.device.type == "cpu":
            share_the_cores()
        on_v2 = uses_v2_runner(self.vllm_config)
        self._spreads_masks = on_v2 and runner.batch_sharder is None
        self._has_generators = not on_v2
        self._drafts = None
        if on_v2:
            from vllm.v1.worker.gpu import structured_outputs

            structured_outputs.async_tensor_h2d = _to_device
            if setup.grammar_drafts and runner.speculator is not None:
                self._drafts = ForcedDrafts(runner, has_drafter=setup.own_drafts != 0)

    def whereabouts(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()

    def sample_tokens(self, grammar_output: Any) -> Any:
        masks = grammar_output and grammar_output.grammar_bitmask
        if isinstance(masks, StepMasks):  # vLLM's warm-up brings its own.
            if not self._spreads_masks:
                grammar_output.grammar_bitmask = masks.dense()
            if self._drafts is not None:
                self._drafts.expect(masks.draft_rows)
        with _seeds_at_rest(self.model_runner) if self._has_generators else nullcontext():
            return super().sample_tokens(grammar_output)  # type: ignore[misc]


@contextmanager
def _seeds_at_rest(runner: Any) -> Iterator[None]:
    """A seeded turn draws nothing while its prompt is read, at its start or after a pause.

    The V1 runner would draw and then wind the generator back, which on a CPU ends the engine.
    """
    generators, is_reading = runner.input_batch.generators, runner.discard_request_mask.np
    resting = {row: generators.pop(row) for row in list(generators) if is_reading[row]}
    try:
        yield
    finally:
        generators.update(resting)


def _to_device(data: Any, **where: Any) -> Any:
    if not isinstance(data, StepMasks):
        return async_tensor_h2d(data, **where)
    copied = partial(async_tensor_h2d, device=where["out"].device)
    return torch.index_select(copied(data.distinct), 0, copied(data.index), out=where["out"])


class ForcedDrafts:
    """Takes the place of the drafter's `propose`. Nothing here waits for the device."""

    def __init__(self, runner: Any, *, has_drafter: bool) -> None:
        self._runner = runner
        self._propose = runner.speculator.propose if has_drafter else None
        self._width: int = runner.num_speculative_steps
        self._own_width = 0
        self._table: dict[str, list[DraftRow]] = {}
        runner.speculator.propose = self._drafts

    def expect(self, table: dict[str, list[DraftRow]]) -> None:
        step = self._runner.execute_model_state
        self._table = table if step else {}
        if self._table:
            # The runner blanks the drafts past this number, and the drafter is asked for them all.
            self._own_width = step.num_spec_tokens_to_schedule
            wide = step._replace(num_spec_tokens_to_schedule=self._width)
            self._runner.execute_model_state = wide

    def _drafts(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        table, self._table = self._table, {}
        if table:
            kwargs["num_speculative_tokens"] = self._own_width
        if self._propose is None:
            drafts = self._runner.req_states.draft_tokens.new_zeros(
                input_batch.num_reqs, self._width
            )
        else:
            drafts = self._propose(input_batch, *args, **kwargs)
        if not table:
            return drafts
        # A place with no draft is still embedded, so it needs a real token.
        drafts = drafts.clamp(min=0)
        drafts[:, self._own_width :] = 0
        forced = self._forced(table, input_batch, num_sampled=args[4])
        return torch.where(forced > 0, forced - 1, drafts)

    def _forced(self, table: dict[str, list[DraftRow]], batch: Any, num_sampled: Any) -> Any:
        """For each request, the tokens of its matching row plus one, and zero where it has none."""
        rows = [(at, row) for at, name in enumerate(batch.req_ids) for row in table.get(name, ())]
        lines = np.zeros((len(rows), 3 + self._width), np.int64)
        for line, (at, row) in zip(lines, rows, strict=True):
            line[: 3 + len(row.forced)] = at, row.sampled, row.last_token, *row.forced
            line[3 : 3 + len(row.forced)] += 1
        sent = async_tensor_h2d(lines, device=num_sampled.device)
        at = sent[:, 0]
        last = self._runner.req_states.last_sampled_tokens[batch.idx_mapping[at], 0]
        matches = (num_sampled[at] == sent[:, 1]) & (last == sent[:, 2])
        forced = sent.new_zeros(batch.num_reqs, self._width)
        return forced.index_add_(0, at, sent[:, 3:] * matches[:, None])
