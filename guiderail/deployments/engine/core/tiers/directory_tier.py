"""The directory, as a tier of vLLM's offloading connector.

vLLM's own file tier uses a zeroed file, never removes one, and waits for ever on a hung mount.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.kv_offload.base import LookupResult, Medium, OffloadPolicy
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager

from guiderail.deployments.engine import vllm_version
from guiderail.deployments.engine.core.tiers.directory import Directory
from guiderail.deployments.engine.core.tiers.errand import Crew, Errand
from guiderail.deployments.engine.core.tiers.identity import identity_of

# A prompt that is new from some point on needs no look at the rest.
_MOST_MISSES = 64


@dataclass
class _Search:
    """For one request's blocks."""

    found: dict[bytes, bool] = field(default_factory=dict)
    wanted: dict[bytes, None] = field(default_factory=dict)
    errand: Errand | None = None
    has_failed: bool = False

    def take_results(self) -> None:
        if self.errand and self.errand.is_over():
            self.found |= self.errand.results
            self.has_failed = self.errand.is_given_up
            self.wanted, self.errand = {}, None


class DirectoryTier(SecondaryTierManager):
    """The scheduler's thread calls the public methods, and none but `drain_jobs` waits."""

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        primary_kv_view: memoryview,
        *,
        path: str,
        limit: int,
        model: dict[str, Any],
        **arguments: Any,
    ) -> None:
        super().__init__(offloading_spec, primary_kv_view, **arguments)
        identity = identity_of(model, offloading_spec.config)
        self._directory = Directory(path, limit, identity, self.block_size_bytes)
        self._host = np.asarray(primary_kv_view).view(np.uint8)
        self._seekers = Crew("search", is_patient=True)
        self._readers = Crew("read", is_patient=True)
        # A write holds its blocks in host memory, and the next turn offers them again.
        self._writers = Crew("write", is_patient=False)
        self._searches: defaultdict[str, _Search] = defaultdict(_Search)
        self._jobs: list[tuple[Any, Errand]] = []

    def on_new_request(self, req_context: Any) -> Any:
        # So a turn offers its cached blocks too. Otherwise a long conversation's opening, which
        # only the GPU is asked for, would be the first thing that a sweep removes.
        return vllm_version.tier_request(OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: Any) -> None:
        self._searches.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        search = self._searches[req_context.req_id]
        if key in search.found:
            # Each block is offered once. A request would otherwise read for ever if its file is
            # bad, or if host memory is so small that its blocks push each other out.
            is_here, search.found[key] = search.found[key], False
            return LookupResult.HIT if is_here else LookupResult.MISS
        if search.has_failed:
            return LookupResult.MISS
        search.wanted[key] = None
        return LookupResult.RETRY

    def on_schedule_end(self, context: Any) -> None:
        for name in context.preempted_req_ids:
            self._searches.pop(name, None)
        for search in self._searches.values():
            if search.wanted and not search.errand:
                search.errand = self._seekers.start(self._seek, [*search.wanted], in_parts=False)

    def submit_load(self, job_metadata: Any) -> None:
        rows = _rows(job_metadata)

        def read(errand: Errand, keys: Sequence[bytes]) -> None:
            for key in keys:
                block = self._directory.read(key)
                with errand.step():
                    if block is not None:
                        self._host[rows[key]] = np.frombuffer(block, np.uint8)
                        errand.results[key] = True

        self._jobs.append((job_metadata, self._readers.start(read, [*rows])))

    def submit_store(self, job_metadata: Any) -> None:
        rows = _rows(job_metadata)

        def write(errand: Errand, keys: Sequence[bytes]) -> None:
            def block_of(key: bytes) -> memoryview:
                with errand.step():
                    return memoryview(self._host[rows[key]].copy())

            self._directory.keep(keys, block_of)
            with errand.step():
                errand.results |= dict.fromkeys(keys, True)

        # A block is of use only after all those before it.
        keys = sorted(rows, key=lambda k: job_metadata.req_context.get_offload_key_position(k) or 0)
        self._jobs.append((job_metadata, self._writers.start(write, keys)))

    def get_finished_jobs(self) -> Iterator[Any]:
        """vLLM calls it before a step's first lookup."""
        for search in self._searches.values():
            search.take_results()
        jobs, self._jobs = self._jobs, []
        for job, errand in jobs:
            if errand.is_over():
                is_whole, done = len(errand.results) == len(job.keys), tuple(errand.results)
                yield JobResult(job.job_id, is_whole, done if job.is_promotion else None)
            else:
                self._jobs.append((job, errand))

    def drain_jobs(self) -> None:
        while not all(errand.is_over() for _, errand in self._jobs):
            time.sleep(0.01)

    def shutdown(self) -> None:
        for _, errand in self._jobs:
            errand.give_up()
        del self._host  # vLLM cannot unmap it while we hold it.

    def _seek(self, errand: Errand, keys: Sequence[bytes]) -> None:
        misses = 0
        for key in keys:
            is_here = self._directory.has(key)
            with errand.step():
                errand.results[key] = is_here
            if (misses := misses + (not is_here)) == _MOST_MISSES:
                break


def _rows(job: Any) -> dict[bytes, int]:
    """Where each of a job's blocks is in host memory."""
    return dict(zip(job.keys, job.chunk_ids.tolist(), strict=True))
