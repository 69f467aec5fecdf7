"""What vLLM's offloading connector loads by name. The tiers use its private names only here."""

import logging
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu import shared_offload_region
from vllm.v1.kv_offload.cpu import spec as host_spec
from vllm.v1.kv_offload.tiering import spec as tiering_spec

from guiderail.deployments.engine.core.tiers import shared_memory
from guiderail.deployments.engine.core.tiers.host_copier import HostCopier


class Host(host_spec.CPUOffloadingSpec):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if not self.num_chunks:
            message = f"must hold a block of KV, of {self.kv_bytes_per_chunk:,} bytes for each rank"
            raise ValueError(f"kv_tiers.host_memory_gb {message}")

    def get_worker(self, kv_caches: Any) -> Any:
        if not current_platform.is_cpu():
            return super().get_worker(kv_caches)
        # All else, the shared memory included, is then as on a GPU.
        host_spec.CPUOffloadingWorker = tiering_spec.CPUOffloadingWorker = HostCopier
        return self.create_worker(kv_caches)

    def _uses_shared_region(self) -> bool:
        return bool(current_platform.is_cpu() or super()._uses_shared_region())


class HostAndDirectory(Host, tiering_spec.TieringOffloadingSpec):
    """Only here does the scheduler map the workers' memory too."""

    def get_worker(self, kv_caches: Any) -> Any:
        shared_memory.remove_orphans()
        shared_memory.hold(self.config.engine_id)
        logging.getLogger(shared_offload_region.__name__).addFilter(_is_not_about_a_removed_name)
        return super().get_worker(kv_caches)

    def get_manager(self) -> Any:
        if not shared_memory.exists(self.config.engine_id):
            # vLLM would make an empty one, and the directory would be filled from that.
            raise RuntimeError("The workers' host tier is not in this process's /dev/shm")
        try:
            return super().get_manager()
        finally:
            shared_memory.remove_names(self.config.engine_id)


def _is_not_about_a_removed_name(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Failed to unlink")
