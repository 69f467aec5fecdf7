"""Holds vLLM's scheduler to `fair_order`, while an engine has turns of more than one claim.

A pause is vLLM's own preemption, which it makes only when running turns exhaust the cache. The
turn keeps its grammar, its sampler and its penalties, and its stream never notices.
"""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from guiderail.deployments.claims import CLAIM_ARGUMENT, Claim
from guiderail.deployments.engine.core.fair_order import (
    Contender,
    FairOrder,
    next_to_run,
    to_pause,
)

# Where no turn has come or gone, little changes from one step to the next.
_REVIEW_S = 0.05


class FairScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        kv_tokens = self.cache_config.kv_cache_size_tokens or 0
        self._fair = FairOrder(kv_tokens // self.max_num_active_reqs)
        self._contenders: dict[Any, Contender] = {}
        self._written_before: dict[Any, int] = {}
        self._is_reordered = False
        self._review_at = 0.0
        self._without_kv: Any = None
        allocate = self.kv_cache_manager.allocate_slots

        def note_refusal(request: Any, *args: Any, **kwargs: Any) -> Any:
            if (blocks := allocate(request, *args, **kwargs)) is None:
                self._without_kv = request
            return blocks

        self.kv_cache_manager.allocate_slots = note_refusal

    def add_request(self, request: Any) -> None:
        claim = Claim(*(request.sampling_params.extra_args or {}).get(CLAIM_ARGUMENT, ()))
        self._contenders[request] = Contender(claim, (request.priority, request.arrival_time))
        self._fair.add(self._contenders[request])
        self._review_at = 0
        super().add_request(request)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._observe(request)
        self._fair.remove(self._contenders.pop(request), time.monotonic())
        self._written_before.pop(request, None)
        self._review_at = 0
        return super()._free_request(request, *args, **kwargs)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        paused = self._review() if self._fair.is_contested or self._is_reordered else None
        refused, self._without_kv = self._without_kv, None
        step = super().schedule(*args, **kwargs)
        if self._without_kv not in (None, refused):
            self._review_at = 0
        if paused is not None:
            self.waiting.prepend_request(paused)
        return step

    def _review(self) -> Any:
        """Gives the request that it has paused, which no queue holds during this step."""
        if (now := time.monotonic()) < self._review_at:
            return None
        self._review_at = now + _REVIEW_S
        requests = {self._observe(request): request for request in self._contenders}
        self._is_reordered = self._fair.is_contested
        if not self._is_reordered:
            self._reorder({request: turn.order[0] for turn, request in requests.items()})
            return None
        line = self._fair.line(now)
        self._reorder({requests[place.turn]: rank for rank, place in enumerate(line)})
        waiting, is_full = next_to_run(line), len(self.running) >= self.max_num_active_reqs
        if waiting is None or not (is_full or requests[waiting.turn] is self._without_kv):
            return None
        if (turn := to_pause(line, waiting)) is None:
            return None
        if is_full:  # Freed KV may take some steps to come back, and a place takes none.
            self._review_at = 0
        return self._pause(requests[turn], now)

    def _observe(self, request: Any) -> Contender:
        turn = self._contenders[request]
        turn.is_running = request.status == RequestStatus.RUNNING
        turn.is_ready = self._is_ready(request)
        turn.tokens = request.num_tokens
        turn.written = request.num_output_tokens - self._written_before.get(request, 0)
        return turn

    def _is_ready(self, request: Any) -> bool:
        """vLLM itself looks at these only when it has a place free."""
        if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            return request.structured_output_request.grammar is not None
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            return request.request_id in self.finished_recving_kv_req_ids
        return True

    def _reorder(self, priorities: dict[Any, int]) -> None:
        """By these vLLM also chooses whom to preempt when the cache runs out."""
        queues = [(queue, list(queue)) for queue in (self.waiting, self.kv_holding_waiting)]
        for queue, requests in queues:
            queue.remove_requests(requests)
        for request, priority in priorities.items():
            request.priority = priority
        for queue, requests in queues:
            for request in sorted(requests):
                queue.add_request(request)

    def _pause(self, request: Any, now: float) -> Any:
        self.running.remove(request)
        self._preempt_request(request, now, drop_stale_output=self.requires_kv_delivery)
        self._written_before[request] = request.num_output_tokens
        # A worker cannot drop a request and take it up again in one step.
        self.waiting.remove_request(request)
        return request
