"""What vLLM needs to take its GPU path on a CPU. `scripts/on-gpu-path` has each process load it."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


def _leave_scheduling_alone(module):
    original = module.CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        chosen = config.scheduler_config.async_scheduling
        original(config)
        config.scheduler_config.async_scheduling = chosen

    module.CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


def _truncate_with_torch(module):
    """Triton's interpreter fails on the kernel for top-k and top-p."""
    module.HAS_TRITON = False


_AFTER_IMPORT = {
    "vllm.platforms.cpu": _leave_scheduling_alone,
    "vllm.v1.sample.ops.topk_topp_sampler": _truncate_with_torch,
}


class _Patching(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in _AFTER_IMPORT else None
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        _AFTER_IMPORT[self.name](module)


sys.meta_path.insert(0, _Patching)
