"""One fork server serves all of these tests, since starting one imports torch."""

import pytest
import pytest_asyncio

from guiderail.grammar_cache.cache import GrammarCache
from guiderail.grammar_cache.compiler.children import Workers
from guiderail.grammar_cache.compiler.pool import CompilerPool
from guiderail.grammar_cache.loader import GrammarLoader
from tests.support.cache_cases import LIMITS, made_up_table
from tests.support.redis_server import RedisServer


@pytest.fixture
def table():
    return made_up_table()


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def shared_workers():
    workers = Workers()
    yield workers
    workers.close()


@pytest_asyncio.fixture(loop_scope="session")
async def workers(shared_workers):
    await shared_workers.set_tables({it.digest: it for it in (made_up_table(), made_up_table(1))})
    return shared_workers


@pytest_asyncio.fixture(loop_scope="session")
async def new_cache(workers):
    """Each call gives what one replica of the grammar service holds."""
    caches = []

    def make(redis_url, *, limits=LIMITS, expiry_s=3600, capacity=None):
        caches.append(GrammarCache(CompilerPool(workers, capacity), redis_url, limits, expiry_s))
        return caches[-1]

    yield make
    for cache in caches:
        await cache.close()


@pytest.fixture
def new_loader():
    """Each call gives what one engine holds."""
    loaders = []

    def make(redis_url, table=None):
        loaders.append(GrammarLoader(table or made_up_table(), redis_url))
        return loaders[-1]

    yield make
    for loader in loaders:
        loader.close()
