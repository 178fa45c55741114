"""One engine in service. Each request goes to its least busy replica."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

from trtbuild import Result
from trtbuild.facade import LimitError, Replica
from trtbuild_api import observe
from trtbuild_api.serving.batcher import LoopBatcher
from trtbuild_api.serving.oip import Tensors


class Served:
    """Make it on the event loop."""

    def __init__(self, replicas: Sequence[Replica], decoding: Executor, max_pixels: int) -> None:
        self._replicas, self._decoding, self._max_pixels = replicas, decoding, max_pixels
        first = replicas[0].pipeline
        self.memory_bytes, self.recipe = first.memory_bytes, first.recipe
        self.users = 0
        self._batchers = [LoopBatcher(replica.batcher) for replica in replicas]
        self._load = [0] * len(replicas)
        # Decoded images are large. This many keep every lane fed.
        self._decoded = asyncio.Semaphore(max((first.lanes + 1) * first.most_rows, 8) * len(replicas))

    @property
    def waiting(self) -> int:
        return sum(len(replica.batcher) for replica in self._replicas)

    async def predict(self, content: bytes, label: str, recipe: Any) -> Result:
        async with self._decoded:
            index = self._least_busy()
            try:
                work = await asyncio.get_running_loop().run_in_executor(
                    self._decoding, self._prepare, self._replicas[index], content, label, recipe
                )
                result: Result = await self._batchers[index].submit(*work)
                return result
            finally:
                self._load[index] -= 1

    async def infer(self, tensors: Tensors) -> tuple[Tensors, str]:
        """The outputs, and the device that made them."""
        index = self._least_busy()
        try:
            pipeline = self._replicas[index].pipeline
            return await self._batchers[index].submit(*pipeline.prepare_tensors(tensors)), pipeline.device
        finally:
            self._load[index] -= 1

    def close(self) -> None:
        """Blocks until running work is done."""
        for replica in self._replicas:
            replica.close()

    def _least_busy(self) -> int:
        index = self._load.index(min(self._load))
        self._load[index] += 1
        return index

    def _prepare(self, replica: Replica, content: bytes, label: str, recipe: Any) -> tuple[Any, Any, int]:
        started = time.perf_counter()
        try:
            work = replica.pipeline.prepare_image(content, label, recipe, self._max_pixels)
        except LimitError as error:
            raise LimitError(f"{error} The limit is TRTBUILD_MAX_PIXELS.") from None
        observe.DECODE.observe(time.perf_counter() - started)
        return work
