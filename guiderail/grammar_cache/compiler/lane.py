"""A few places to work, and a bounded queue for them."""

import asyncio
from bisect import insort


class OverloadedError(Exception):
    """Too much other work stands before this."""


class Lane:
    """The lowest rank gets the next free place. A full queue turns away the highest."""

    def __init__(self, places: int, max_waiting: int) -> None:
        self._free = places
        self._max_waiting = max_waiting
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def is_wanted_before(self, rank: int) -> bool:
        return self.has_waiting and self._waiting[0][0] < rank

    def try_enter(self) -> bool:
        if self._free == 0:
            return False
        self._free -= 1
        return True

    async def enter(self, rank: int) -> None:
        if self.try_enter():
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        insort(self._waiting, (rank, turn), key=lambda waiter: waiter[0])
        if len(self._waiting) > self._max_waiting:
            _, last = self._waiting.pop()
            if not last.done():
                last.set_exception(OverloadedError())
        try:
            await turn
        except asyncio.CancelledError:
            if (rank, turn) in self._waiting:
                self._waiting.remove((rank, turn))
            elif not turn.cancelled() and turn.exception() is None:
                self.leave()
            raise

    def leave(self) -> None:
        while self._waiting:
            _, turn = self._waiting.pop(0)
            if not turn.done():
                turn.set_result(None)
                return
        self._free += 1
