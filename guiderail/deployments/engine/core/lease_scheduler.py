"""Keeps KV that was read after its lease from every answer and cache.

Once a lease has ended, a prefiller gives its blocks to other prompts, and a decoder that reads
them gets no error. vLLM uses and caches what it read only after `update_from_output` has seen the
read finish. So that is where a request is dropped if its time is up, whether it is still queued,
stuck at a frozen prefiller, or has just finished reading.
"""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from guiderail.deployments.engine.core.lease_terms import LAPSED, READ_BY, WORKED_S
from guiderail.deployments.engine.core.nixl import choose_side_channel

_ADDED_AT = "guiderail_added_at"


class LeaseScheduler(Scheduler):
    def __init__(self, *args: Any, vllm_config: Any, **kwargs: Any) -> None:
        choose_side_channel(vllm_config.parallel_config.data_parallel_index)
        super().__init__(*args, vllm_config=vllm_config, **kwargs)
        self._unread: dict[str, float] = {}

    def add_request(self, request: Any) -> None:
        if params := request.kv_transfer_params:
            params[_ADDED_AT] = time.monotonic()
            if READ_BY in params:
                self._unread[request.request_id] = params[READ_BY]
        super().add_request(request)

    def update_from_output(self, step: Any, result: Any) -> Any:
        now = time.monotonic()  # After each read in `result` ended, and before a lease begins.
        lapsed = self.finish_requests(self._overdue(now), RequestStatus.FINISHED_ABORTED)
        by_client = super().update_from_output(step, result)
        for name in self.finished_recving_kv_req_ids:
            self._unread.pop(name, None)
        for output in (one for outputs in by_client.values() for one in outputs.outputs):
            if output.kv_transfer_params and (leased := self.requests.get(output.request_id)):
                output.kv_transfer_params[WORKED_S] = now - leased.kv_transfer_params[_ADDED_AT]
        for request in lapsed:
            ending = EngineCoreOutput(
                request.request_id, [], finish_reason=FinishReason.ABORT, stop_reason=LAPSED
            )
            by_client.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(ending)
        return by_client

    def _overdue(self, now: float) -> list[str]:
        self._unread = {name: at for name, at in self._unread.items() if self._is_waiting(name)}
        return [name for name, read_by in self._unread.items() if now >= read_by]

    def _is_waiting(self, name: str) -> bool:
        """One that has run without a read found its prompt in this engine's own cache."""
        request = self.requests.get(name)
        if request is None or request.is_finished():
            return False
        return request.status != RequestStatus.RUNNING and not request.num_preemptions
