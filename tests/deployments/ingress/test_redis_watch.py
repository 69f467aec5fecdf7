import pytest

from guiderail.deployments.ingress import redis_watch
from guiderail.deployments.ingress.redis_watch import RedisWatch
from tests.support.ingress_pair import until
from tests.support.redis_server import RedisServer


@pytest.mark.parametrize(
    "url", ["redis://:hunter2/x@db", "db:6379", "redis://:hunter2@db?colour=red", "redis://db:0"]
)
async def test_a_malformed_url_is_refused_by_name_and_never_quoted(url):
    with pytest.raises(ValueError, match=r"^redis_url must be a redis://") as refusal:
        await RedisWatch().use({"redis_url": url})
    assert "hunter2" not in str(refusal.value) and refusal.value.__context__ is None


@pytest.mark.parametrize("mode", ["cluster", "sentinel"])
async def test_a_cluster_or_a_sentinel_is_refused(tmp_path, mode):
    refusal = f"responses_redis_url names a Redis {mode.title()}"
    with RedisServer(tmp_path, mode=mode) as server, pytest.raises(ValueError, match=refusal):
        await RedisWatch().use({"redis_url": None, "responses_redis_url": server.url})


async def test_a_redis_that_stops_is_shown_until_it_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr(redis_watch, "_PERIOD_S", 0.01)
    watch = RedisWatch()
    with RedisServer(tmp_path) as server:
        await watch.use({"redis_url": server.url})
        assert not watch.is_down
        server.stop()
        await until(lambda: watch.is_down)
        server.start()
        await until(lambda: not watch.is_down)
