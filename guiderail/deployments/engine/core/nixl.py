"""What NIXL needs in vLLM's processes before its connector starts."""

import importlib
import os
import socket
from typing import Any

_IDLE_POLL_US = 100_000


def choose_side_channel(rank: int) -> None:
    """In a rank's scheduler, which binds the port a moment later. vLLM adds the rank to it."""
    host = os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"]
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(probe.getsockname()[1] - rank)


def share_the_cores() -> None:
    """In a CPU worker. The connector would pin every engine to the last core, and spin there."""
    from vllm.distributed import nixl_utils
    from vllm.platforms import current_platform

    current_platform.discover_numa_topology = list
    bindings = importlib.import_module(nixl_utils.NixlWrapper.__module__).nixlBind
    spinning_agent = bindings.nixlAgent

    def sleeping_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _IDLE_POLL_US  # Traffic wakes its thread at once.
        return spinning_agent(name, config)

    bindings.nixlAgent = sleeping_agent
