import pytest

from guiderail.deployments.ingress import accounts
from guiderail.deployments.ingress.records import guards, inquiries, ledger
from tests.support.recorded_front import recorded_front
from tests.support.redis_server import RedisServer


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
async def front(tmp_path, redis, monkeypatch):
    """Two ingresses whose clocks run fifty times as fast."""
    for module in (accounts, inquiries):
        monkeypatch.setattr(module, "BATCH_S", 0.01)
    monkeypatch.setattr(inquiries, "_PAUSES_S", (0.01, 0.02, 0.05))
    monkeypatch.setattr(guards, "LOOK_S", 0.02)
    monkeypatch.setattr(ledger, "_RETRY_S", 0.02)
    monkeypatch.setattr("guiderail.deployments.ingress.spare_redis._REST_S", 0.05)
    async with recorded_front(tmp_path, redis.url) as started:
        yield started
