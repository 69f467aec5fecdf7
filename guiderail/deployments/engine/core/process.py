"""What we arrange in vLLM's EngineCore process, which a replica spawns."""

import contextlib
import copyreg
import dataclasses
import logging
import os
import threading
import time
from abc import ABCMeta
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
    speculative: dict[str, Any] | None
    """As in the config. A plugin's proposer reads its own options here."""
    own_drafts: int | None = None
    """What the drafter makes in a step, where grammar drafts have more room than that."""
    hands_off: bool = False
    """The engine is a prefiller, or a decoder that has them."""

    def added_to(self, additional_config: dict[str, Any]) -> dict[str, Any]:
        return additional_config | {_CONFIG_KEY: dataclasses.asdict(self)}

    @classmethod
    def of(cls, vllm_config: Any) -> Self:
        return cls(**vllm_config.additional_config[_CONFIG_KEY])


def guarded(executor_class: type) -> type:
    """A stand-in for vLLM's executor class, which guards the process that unpickles it.

    That is the only moment before vLLM's own start-up, so it also covers the loading of weights.
    """
    return _StandIn(executor_class.__name__, (executor_class,), {})


class _StandIn(ABCMeta):
    pass


def _depart(stand_in: _StandIn) -> Any:
    return _arrive, (os.getpid(), stand_in.__base__)


copyreg.pickle(_StandIn, _depart)


def _arrive(parent: int, executor_class: type) -> type:
    # An orphan would hold its GPUs while Ray gives them to the replica's replacement.
    threading.Thread(target=_end_with, args=(parent,), name="parent-watch", daemon=True).start()
    # The dump of a crashed step spells out its requests: images, grammars, resumed text.
    logging.getLogger("vllm.logging_utils.dump_input").addFilter(_is_not_a_step_dump)
    return executor_class


def _is_not_a_step_dump(record: logging.LogRecord) -> bool:
    return "scheduler output" not in str(record.msg)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_S)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
