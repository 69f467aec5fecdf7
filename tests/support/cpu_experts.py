"""What vLLM's CPU build lacks to split experts between data-parallel ranks.

A test names `Extension` as `worker_extension_cls`, so that each worker imports this module.
"""

import torch
from torch import distributed
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


class Extension:
    pass


def _gather_uneven(self, given, dim=0, sizes=None):
    if not isinstance(given, torch.Tensor):
        return [_gather_uneven(self, tensor, dim) for tensor in given]
    by_rank = [None] * self.world_size
    distributed.all_gather_object(by_rank, given, group=self.cpu_group)
    return torch.cat(by_rank, dim)


def _own_part_of_sum(self, given, dim=-1, sizes=None):
    summed = _gather_uneven(self, given[None]).sum(0)
    return summed.split(sizes, dim)[self.rank_in_group]


def _apply_own_experts(self, **arguments):
    """The kernel knows no map of experts, so those of other ranks get no weight."""
    if (local_ids := arguments["expert_map"]) is not None:
        chosen = local_ids[arguments["topk_ids"].long()].to(arguments["topk_ids"].dtype)
        weights = arguments["topk_weights"].masked_fill(chosen < 0, 0)
        arguments |= {"topk_ids": chosen.relu(), "topk_weights": weights, "expert_map": None}
    return _apply_all_experts(self, **arguments)


_apply_all_experts = CPUUnquantizedExperts.apply
CPUUnquantizedExperts.apply = _apply_own_experts
CpuCommunicator.all_gatherv = _gather_uneven
CpuCommunicator.reduce_scatterv = _own_part_of_sum
