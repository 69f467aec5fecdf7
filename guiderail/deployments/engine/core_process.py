"""What we arrange in vLLM's EngineCore process, which a replica spawns."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from typing import Any, Self

import psutil

_CONFIG_KEY = "guiderail"
_PARENT_POLL_S = 0.25


@dataclasses.dataclass(frozen=True)
class CoreSetup:
    """Reaches our scheduler in vLLM's `additional_config`, where no request can."""

    source: str
    family: str | None
    grammar_drafts: bool
    warm_keys: int

    def added_to(self, additional_config: dict[str, Any]) -> dict[str, Any]:
        return additional_config | {_CONFIG_KEY: dataclasses.asdict(self)}

    @classmethod
    def of(cls, vllm_config: Any) -> Self:
        return cls(**vllm_config.additional_config[_CONFIG_KEY])


class ExecutorStarter:
    """Stands in for vLLM's executor class, and makes the process end with its replica.

    It is unpickled before any of vLLM's start-up runs, so the watch covers the loading of weights.
    An orphan would hold its GPUs while Ray gives them to the replacement.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (os.getpid(),)

    def __call__(self, vllm_config: Any) -> Any:
        from vllm.v1.executor import Executor

        # The dump of a crashed step spells out its requests: images, grammars, resumed text.
        logging.getLogger("vllm.logging_utils.dump_input").addFilter(_is_not_a_step_dump)
        return Executor.get_class(vllm_config)(vllm_config)


def _is_not_a_step_dump(record: logging.LogRecord) -> bool:
    return "scheduler output" not in str(record.msg)


def _arrive(parent: int) -> ExecutorStarter:
    if os.getpid() != parent:
        threading.Thread(target=_end_with, args=(parent,), name="parent-watch", daemon=True).start()
    return ExecutorStarter()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_S)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
