"""A budget that requests share fairly."""

import asyncio
import heapq
import itertools

from trtbuild.runtime.batching import Client


class FairSemaphore:
    """Fair queueing: whoever has asked for least goes first, so one request of many images delays no other.

    Use it from the event loop only.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used, self._clock = capacity, 0, 0
        self._waiting: list[tuple[int, int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    async def take(self, amount: int, client: Client) -> None:
        """More than the whole budget is granted when nothing else is held."""
        turn = client.next_turn(self, self._clock, amount)
        if not self._waiting and self._fits(amount):
            self._used, self._clock = self._used + amount, turn
            return
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (turn, next(self._arrivals), amount, granted))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self.give_back(0 if granted.cancelled() else amount)
            raise

    def give_back(self, amount: int) -> None:
        self._used -= amount
        self._grant()

    def _fits(self, amount: int) -> bool:
        return not self._used or self._used + amount <= self._capacity

    def _grant(self) -> None:
        while self._waiting:
            turn, _, amount, granted = self._waiting[0]
            if not granted.cancelled():
                if not self._fits(amount):
                    return
                self._used, self._clock = self._used + amount, max(self._clock, turn)
                granted.set_result(None)
            heapq.heappop(self._waiting)
