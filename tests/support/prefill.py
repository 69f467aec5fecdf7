"""A model's decoder and prefiller, as real engines without a cluster."""

import time
from contextlib import ExitStack, contextmanager

import psutil
from msgspec.structs import replace

from guiderail.deployments.engine.config.prefill import pools_of
from guiderail.deployments.engine.config.prefill_checks import check_prefill
from guiderail.deployments.settings import EngineSettings, ModelSettings
from tests.support.engines import DEVICE, run, running_engine


@contextmanager
def running_engines_of(source, **given):
    """The decoder and the prefiller, each named for its role."""
    model = ModelSettings(source=str(source), **given)
    check_prefill(model, DEVICE)
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                running_engine(
                    replica_id=pool.handoff.role,
                    **pool.model_dump(include=set(EngineSettings.model_fields)),
                )
            )
            for pool in pools_of("test", model).values()
        ]


async def leased(prefiller, request):
    """The request for a decoder on this machine, after a prefill."""
    sent_at = time.monotonic()
    lease = (await run(prefiller, request)).deltas[-1].lease
    return replace(request, lease=lease, read_by=sent_at + lease.lasts_s)


def core_of(engine):
    [core] = engine._cores
    return psutil.Process(core.pid)


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()
