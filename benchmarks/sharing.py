"""What replicas gain from each other: compiled grammars, and cached prefixes."""

import asyncio
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import httpx
import psutil

from benchmarks.figures import Row
from benchmarks.growth import text_of
from benchmarks.load import Endpoint, Reply, ask, chat, first_token_ms, session
from benchmarks.servers import endpoint
from benchmarks.tools import costly_answer
from guiderail.deployments.settings import ENGINE_DEPLOYMENT, FRONT_APP, engine_app
from tests.support.cluster import Cluster
from tests.support.redis_server import RedisServer
from tests.support.traffic import get, wait_until

Start = Callable[[dict[str, Any]], AbstractContextManager[Cluster]]


def restart(start: Start, name: str, model: dict[str, Any], rounds: int) -> Row:
    requests = [costly_answer() for _ in range(rounds)]
    waits = []
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as store:
        for _ in range(2):
            with start({"redis_url": store.url, "models": {name: model}}) as cluster:
                to = endpoint(cluster, name)
                plain_ms = min(first_token_ms(to, chat(max_tokens=2)) for _ in range(5))
                waits.append([first_token_ms(to, request) - plain_ms for request in requests])
                time.sleep(2)  # engines report their uses in batches
    work = "Wait added by a costly schema after a restart"
    return Row(work, "ms", waits[1], waits[0], "its first wait", at_most=0.2)


def prefix_affinity(cluster: Cluster, name: str, rounds: int) -> Row:
    to = endpoint(cluster, name)
    ours = [asyncio.run(_cached_percent(to)) for _ in range(rounds)]
    _use_rays_router(cluster, name)
    default = [asyncio.run(_cached_percent(to)) for _ in range(rounds)]
    replicas = len(cluster.replicas(engine_app(name), ENGINE_DEPLOYMENT))
    work = f"Cached prompt tokens, 5-turn conversations on {replicas} replicas"
    return Row(work, "%", ours, default, "Ray's default router")


async def _cached_percent(to: Endpoint) -> float:
    replies: list[Reply] = []

    async def converse() -> None:
        messages = []
        for turn in range(5):
            messages.append({"role": "user", "content": text_of(200 if turn else 800)})
            replies.append(await ask(http, to, chat(max_tokens=4, messages=messages)))
            messages.append({"role": "assistant", "content": "Noted."})
            await asyncio.sleep(random.random() / 5)

    async with session() as http:
        for _ in range(3):
            await asyncio.gather(*(converse() for _ in range(4)))
    cached = sum(reply.usage["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    return 100 * cached / sum(reply.usage["prompt_tokens"] for reply in replies)


def _use_rays_router(cluster: Cluster, name: str) -> None:
    def running() -> set[str]:
        deployments = cluster.serve_details()["applications"][engine_app(name)]["deployments"]
        # An application lists no deployments while Serve builds it anew.
        replicas = deployments.get(ENGINE_DEPLOYMENT, {}).get("replicas", [])
        return {one["replica_id"] for one in replicas if one["state"] == "RUNNING"}

    applications = cluster.serve_details()["applications"].values()
    configs = [application["deployed_app_config"] for application in applications]
    for config in configs:
        for deployment in config["deployments"]:
            deployment.pop("request_router_config", None)
    old = running()
    httpx.put(
        f"{cluster.local.dashboard_url}/api/serve/applications/",
        json={"applications": configs},
        headers={"Authorization": f"Bearer {cluster.local.token}"},
        timeout=120,
        trust_env=False,
    ).raise_for_status()
    wait_until(lambda: len(running() - old) == len(old), 900)

    # An ingress keeps the router that it first made for a pool, so it must start anew too.
    (ingress,) = cluster.replicas(FRONT_APP, "Ingress")
    psutil.Process(ingress["pid"]).kill()

    def replaced() -> bool:
        states = [(one.get("pid"), one["state"]) for one in cluster.replicas(FRONT_APP, "Ingress")]
        return any(pid != ingress["pid"] and state == "RUNNING" for pid, state in states)

    wait_until(replaced)
    wait_until(lambda: get(cluster, "/health").status_code == 200)
