"""What a Redis URL must be. No message here quotes one, as it may hold a password."""

from contextlib import suppress
from urllib.parse import urlsplit


def check_redis_url(url: str, name: str = "") -> None:
    """Raises ValueError. It opens no connection."""
    import redis.asyncio

    with suppress(ValueError, TypeError, redis.RedisError):
        if urlsplit(url).port != 0 and redis.asyncio.ConnectionPool.from_url(url).make_connection():
            return
    raise ValueError(f"{name} must be a redis://, rediss:// or unix:// URL".lstrip())
