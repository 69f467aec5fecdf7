"""The front's replicas, as Serve's controller pushes them. It uses private names of Ray's."""

import asyncio
from functools import partial
from typing import Any

from ray.serve._private.common import DeploymentID
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.context import _get_global_client

from guiderail.deployments.settings import FRONT_APP

_DEPLOYMENTS = ("Ingress", "Preprocessor", "GrammarService")


class Census:
    def __init__(self) -> None:
        self._running: dict[str, int] = {}
        self._least: dict[str, int] = {}

    def follow(self) -> None:
        listeners = {}
        for name in _DEPLOYMENTS:
            key = DeploymentID(name, FRONT_APP)
            listeners[LongPollNamespace.DEPLOYMENT_TARGETS, key] = partial(self._count, name)
            listeners[LongPollNamespace.DEPLOYMENT_CONFIG, key] = partial(self._bound, name)
        controller = _get_global_client()._controller
        LongPollClient(controller, listeners, asyncio.get_running_loop(), "census")

    def missing(self) -> list[str]:
        """The deployments that have fewer running replicas than their `min`."""
        return [name for name, count in self._running.items() if count < self._least.get(name, 0)]

    def ingresses(self) -> int:
        return self._running.get("Ingress") or 1

    def _count(self, name: str, targets: Any) -> None:
        self._running[name] = len(targets.running_replicas)

    def _bound(self, name: str, config: Any) -> None:
        scaling = config.autoscaling_config
        self._least[name] = scaling.min_replicas if scaling else config.num_replicas
