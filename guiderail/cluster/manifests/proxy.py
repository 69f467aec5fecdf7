"""Serve's proxy, with what its settings cannot reach. It uses private names of the pinned Ray."""

import asyncio
import re
from typing import Any

from ray.serve._private import haproxy

from guiderail import limits

TEMPLATE_CHANGES = {
    # Splicing hides that a client has left, if a small body came after its headers.
    r" *option splice-request\n": "",
    # Connections that never finish their headers would use up all that there are.
    r"option abortonclose\n": rf"\g<0>    timeout http-request {limits.HEADERS_S}s\n",
    # A client that kept its connection could hold a draining proxy, and so its node, for ever.
    r"\ndefaults\n": (
        r"\g<0>    {% if not config.pass_health_checks %}option httpclose{% endif %}\n"
    ),
    # The ingress takes every path, so no match means that a new proxy has not heard of it yet.
    r"return status 404 .*": (
        'return status 503 content-type text/plain string "Starting" hdr retry-after 1'
    ),
}
_LOOK_S = 0.1
_ServesManager: Any = haproxy.HAProxyManager.__ray_actor_class__


class HAProxyManager(_ServesManager):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for old, new in TEMPLATE_CHANGES.items():
            haproxy.HAPROXY_CONFIG_TEMPLATE = re.sub(old, new, haproxy.HAPROXY_CONFIG_TEMPLATE)
        super().__init__(*args, **kwargs)
        self._keeper = self.event_loop.create_task(self._keep_running())

    async def shutdown(self) -> None:
        self._keeper.cancel()
        await super().shutdown()

    async def _keep_running(self) -> None:
        """Serve would notice at its third health check, and then start a whole new actor."""
        await self._haproxy_start_task
        while True:
            await asyncio.sleep(_LOOK_S)
            async with self._reload_lock:
                if not self._haproxy._is_running():
                    await self._haproxy.start()
