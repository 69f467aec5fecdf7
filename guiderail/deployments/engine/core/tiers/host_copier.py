"""Moves KV between a CPU engine's cache and its host tier. vLLM has only a copier for GPUs."""

import ctypes
from collections.abc import Iterator
from itertools import islice
from typing import Any

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult

from guiderail.deployments.engine import vllm_version


class HostCopier(OffloadingWorker):
    """Takes the arguments of vLLM's copier. A copy has ended when its call returns."""

    def __init__(self, *, kv_caches: Any, mmap_region: Any, **_: Any) -> None:
        self._caches, self._region = kv_caches, mmap_region
        sizes = (one.page_size_bytes for one in kv_caches.tensors)
        self._host = list(map(mmap_region.create_next_worker_view, sizes))
        self._finished: list[Any] = []

    def submit_store(self, job_id: int, blocks: Any, rows: Any) -> bool:
        for in_cache, in_host, size in self._pages(blocks, rows):
            ctypes.memmove(in_host, in_cache, size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id: int, rows: Any, blocks: Any, **_: Any) -> bool:
        for in_cache, in_host, size in self._pages(blocks, rows):
            ctypes.memmove(in_cache, in_host, size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self) -> list[Any]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        pass

    def shutdown(self) -> None:
        self._host = []
        self._region.cleanup()

    def _pages(self, blocks: Any, rows: Any) -> Iterator[tuple[int, int, int]]:
        """Each page's address in the cache, its address in the host tier, and its size."""
        counts, addresses = vllm_version.page_addresses(blocks, self._caches)
        in_cache, all_rows = iter(addresses), iter(rows.block_ids.tolist())
        for count, layers in zip(counts, self._caches.group_data_refs, strict=True):
            groups_rows = list(islice(all_rows, count))
            for layer in layers:
                for row in groups_rows:
                    in_host = self._host[layer.tensor_idx][row].data_ptr()
                    yield next(in_cache), in_host, layer.page_size_bytes
