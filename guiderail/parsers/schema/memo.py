"""Remembers what was worked out from a client's JSON, within a bound on memory."""

from collections.abc import Callable
from threading import Lock
from typing import TypeVar

from cachetools import LRUCache, cached

_MAX_CHARACTERS = 4_000_000
_ENTRY_OVERHEAD = 1000

_Result = TypeVar("_Result")


def by_text(work: Callable[[str], _Result]) -> Callable[[str], _Result]:
    """A result is taken to weigh as much as the text that it came from."""

    @cached(LRUCache(_MAX_CHARACTERS, getsizeof=lambda entry: entry[0]), lock=Lock())
    def weighed(text: str) -> tuple[int, _Result]:
        return len(text) + _ENTRY_OVERHEAD, work(text)

    return lambda text: weighed(text)[1]
