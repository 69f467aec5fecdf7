import pytest

from guiderail.deployments.settings import API_KEYS_VARIABLE, REDIS_URL_VARIABLE
from tests.support.replayed_api import ReplayedApi


@pytest.fixture
def api(monkeypatch):
    monkeypatch.delenv(API_KEYS_VARIABLE, raising=False)
    monkeypatch.delenv(REDIS_URL_VARIABLE, raising=False)
    return ReplayedApi()
