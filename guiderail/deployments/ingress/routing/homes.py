"""Tells the other ingresses where a conversation has just gone, until its replica reports it."""

import time

from guiderail.deployments.ingress.routing.view import EXPECTED_S, Outline, PoolView
from guiderail.deployments.ingress.spare_redis import SpareRedis


class Homes(SpareRedis):
    def __init__(self) -> None:
        super().__init__("Placing conversations", wait_s=0.25)

    async def recall(self, model: str, pool: PoolView, prompt: Outline) -> None:
        if len(pool.replicas) > 1 and not pool.homes_of(prompt, time.monotonic()):
            record = await self.ask(lambda redis: redis.get(_key(model, prompt)))
            name, _, tokens = (record or b"").decode().partition(" ")
            if replica := pool.replicas.get(name):
                replica.expect(prompt.conversation, int(tokens), time.monotonic())

    def announce(self, model: str, replica: str, prompt: Outline) -> None:
        key, record = _key(model, prompt), f"{replica} {prompt.tokens}"
        self.tell(lambda redis: redis.set(key, record, ex=EXPECTED_S))


def _key(model: str, prompt: Outline) -> str:
    return f"guiderail:home:v1:{model}:{prompt.conversation:x}"
