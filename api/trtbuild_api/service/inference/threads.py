"""The threads that decode and encode. The store uses none of them, so its troubles cannot fill them."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from trtbuild.runtime.batching import Client
from trtbuild_api.service.inference.images import ImageFile
from trtbuild_api.service.inference.semaphore import FairSemaphore
from trtbuild_api.service.settings import Settings

Done = TypeVar("Done")


class ThreadPools:
    """Use it from the event loop only. Long work has threads of its own, so that short work never waits for it."""

    def __init__(self, settings: Settings) -> None:
        self._count = min(settings.share(os.cpu_count() or 1), 16)
        self._short = ThreadPoolExecutor(self._count, "short")
        self._long = ThreadPoolExecutor(max(self._count, 4), "long")
        self.most_pixels = settings.share(settings.max_decoded_pixels)
        self._pixels, self._max_pixels = FairSemaphore(self.most_pixels), settings.max_pixels
        self._arrived: list[Callable[[], None]] = []

    def start_long(self, work: Callable[[], None]) -> None:
        """For work that reports for itself, and never raises. Any thread may call it."""
        self._long.submit(work)

    def start_short(self, work: Callable[[], None]) -> None:
        """Likewise, from the event loop. The work goes to the threads in batches."""
        if not self._arrived:
            asyncio.get_running_loop().call_soon(self._hand_over)
        self._arrived.append(work)

    async def run(self, work: Callable[[], Done], *, is_long: bool = True) -> Done:
        return await asyncio.get_running_loop().run_in_executor(self._long if is_long else self._short, work)

    @asynccontextmanager
    async def room_for_file(self, image: ImageFile, client: Client) -> AsyncIterator[None]:
        """Wait until the image fits among those that are being decoded."""
        if (pixels := math.prod(await self.run(image.sides, is_long=False))) > self._max_pixels:
            pixels = 0  # it will be refused
        async with self.room_for(pixels, client):
            yield

    @asynccontextmanager
    async def room_for(self, pixels: int, client: Client) -> AsyncIterator[None]:
        await self._pixels.take(pixels, client)
        try:
            yield
        finally:
            self._pixels.give_back(pixels)

    def close(self) -> None:
        for threads in (self._short, self._long):
            threads.shutdown(cancel_futures=True)

    def _hand_over(self) -> None:
        arrived, self._arrived = self._arrived, []
        for first in range(min(self._count, len(arrived))):
            self._short.submit(_run_each, arrived[first :: self._count])


def _run_each(batch: list[Callable[[], None]]) -> None:
    for work in batch:
        work()
