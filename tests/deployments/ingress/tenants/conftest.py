import pytest

from guiderail.deployments.ingress import spare_redis
from guiderail.deployments.ingress.tenants import ledger
from guiderail.deployments.settings import API_KEYS_VARIABLE, REDIS_URL_VARIABLE
from tests.support.redis_server import RedisServer


@pytest.fixture(autouse=True)
def quick_and_alone(monkeypatch):
    monkeypatch.delenv(API_KEYS_VARIABLE, raising=False)
    monkeypatch.delenv(REDIS_URL_VARIABLE, raising=False)
    monkeypatch.setattr(spare_redis, "_REST_S", 0.05)
    monkeypatch.setattr(ledger, "REWRITE_S", 0.1)
    monkeypatch.setattr(ledger, "_BETWEEN_WRITES_S", 0.03)
    monkeypatch.setattr(ledger, "_BETWEEN_COPIES_S", 0.1)


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server
