import pytest

from guiderail.deployments.ingress.background import ledger, writer, writers
from guiderail.deployments.ingress.http import follower
from guiderail.deployments.settings import API_KEYS_VARIABLE, REDIS_URL_VARIABLE
from tests.support.ingress_pair import Site
from tests.support.redis_server import RedisServer


@pytest.fixture
async def site(tmp_path, monkeypatch):
    """Everything is quick, but a lease ends only when the test says so."""
    monkeypatch.delenv(API_KEYS_VARIABLE, raising=False)
    monkeypatch.delenv(REDIS_URL_VARIABLE, raising=False)
    monkeypatch.setattr(ledger, "LEASE_S", 600)
    monkeypatch.setattr(writer, "BATCH_S", 0.004)
    monkeypatch.setattr(writer, "RENEW_S", 0.02)
    monkeypatch.setattr(writers, "LOOK_S", 0.005)
    monkeypatch.setattr(follower, "POLL_S", 0.005)
    monkeypatch.setattr(follower, "RETRY_S", 0.02)
    with RedisServer(tmp_path) as redis:
        await (site := Site(redis)).configure()
        yield site
        await site.close()
