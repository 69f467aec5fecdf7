"""The Redis that a local cluster brings along when the config names none."""

import json
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from guiderail.cluster.client.local_state import write_private
from guiderail.cluster.loopback import LOOPBACK


@dataclass(frozen=True)
class PrivateRedis:
    command: list[str]
    url: str = field(repr=False)


def prepare_redis(folder: Path, port: int) -> PrivateRedis | None:
    """Its data stays in `folder`, with the usage, for the next cluster. None: not installed."""
    program = shutil.which("redis-server")
    if program is None:
        return None
    folder.mkdir(mode=0o700, exist_ok=True)
    # With a log turned on Redis ignores its snapshot, which is all that earlier releases left.
    if (folder / "dump.rdb").exists() and not any(folder.glob("appendonly*")):
        shutil.copy(folder / "dump.rdb", folder / "appendonly.aof")
    password = secrets.token_hex(24)
    settings = {
        "bind": LOOPBACK,
        "port": port,
        "requirepass": password,
        "dir": json.dumps(str(folder), ensure_ascii=False),
        "save": "300 1",
        "appendonly": "yes",
        "stop-writes-on-bgsave-error": "no",
        "maxmemory": "1gb",
        "maxmemory-policy": "volatile-lru",
    }
    # A file, because a command line would show the password to every user.
    path = folder / "redis.conf"
    write_private(path, "".join(f"{name} {value}\n" for name, value in settings.items()))
    return PrivateRedis([program, str(path)], f"redis://:{password}@{LOOPBACK}:{port}/0")


def redis_error(url: str) -> str | None:
    import redis

    try:
        with redis.from_url(url, socket_timeout=5, socket_connect_timeout=5) as client:
            client.ping()
    except (redis.RedisError, ValueError) as error:
        return str(error)
    return None
