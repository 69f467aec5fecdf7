"""The names in vLLM that the tiers replace. Python would let us set one that is gone."""

from guiderail.deployments.settings import EngineSettings
from tests.support.engines import engine_environment


def test_vllm_still_uses_them():
    with engine_environment(EngineSettings(source="none")):
        from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
        from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

    assert "_uses_shared_region" in CPUOffloadingSpec.create_worker.__code__.co_names
    for spec in (CPUOffloadingSpec, TieringOffloadingSpec):
        assert "CPUOffloadingWorker" in spec.create_worker.__code__.co_names
