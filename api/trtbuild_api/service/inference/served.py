"""One engine in service. Each request goes to its least busy replica."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from trtbuild import Result
from trtbuild.facade import LimitError, Replica, Thresholds, TiledImage, Window
from trtbuild_api.service import observe
from trtbuild_api.service.inference.batcher import LoopBatcher, Work
from trtbuild_api.service.inference.images import ImageFile, naming_the_limit
from trtbuild_api.service.inference.oip import Tensors
from trtbuild_api.service.inference.tiles import TileAllowance
from trtbuild_api.service.inference.turns import Asker, Turns
from trtbuild_api.service.inference.workshop import Workshop

ORDINARY_PIXELS = 2_200_000
"""Up to full HD, an image is decoded without first asking its size."""


class Served:
    """Make it on the event loop."""

    def __init__(self, replicas: Sequence[Replica], workshop: Workshop, max_pixels: int) -> None:
        self._replicas, self._workshop, self._max_pixels = replicas, workshop, max_pixels
        first = replicas[0].pipeline
        self.preprocess = functools.lru_cache(64)(first.preprocess)
        self.users = 0
        self._batchers = [LoopBatcher(replica.batcher) for replica in replicas]
        self._load = [0] * len(replicas)
        to_feed_every_lane = max((first.lanes + 1) * first.most_rows, 16) * len(replicas)
        turns = min(to_feed_every_lane, workshop.most_pixels // ORDINARY_PIXELS)
        self._ordinary = Turns(turns)
        self._tiles_at_once = max(min(first.lanes * first.most_rows, turns), 1)

    @property
    def memory_bytes(self) -> int:
        return max(replica.pipeline.memory_bytes for replica in self._replicas)

    @property
    def waiting(self) -> int:
        return sum(len(replica.batcher) for replica in self._replicas)

    async def predict(
        self, image: ImageFile, preprocess: Any, thresholds: Thresholds, asker: Asker
    ) -> Result:
        """A large image waits for room among the decoded pixels, and holds up no ordinary one meanwhile."""

        def prepare(most_pixels: int, replica: Replica) -> Work:
            started = time.perf_counter()
            work = replica.pipeline.prepare_image(*image, preprocess, most_pixels, thresholds)
            observe.DECODE.observe(time.perf_counter() - started)
            return work

        await self._ordinary.take(1, asker)
        try:
            return await self.run(functools.partial(prepare, min(ORDINARY_PIXELS, self._max_pixels)))
        except LimitError:
            pass
        finally:
            self._ordinary.give_back(1)
        async with self._workshop.room_for_file(image, asker):
            with naming_the_limit():
                return await self.run(functools.partial(prepare, self._max_pixels), is_long=True)

    async def predict_tiled(
        self, image: ImageFile, preprocess: Any, thresholds: Thresholds, asker: Asker, tiles: TileAllowance
    ) -> Result:
        """The image counts among the decoded pixels throughout, and each tile takes a turn as an image does."""
        async with self._workshop.room_for_file(image, asker):
            index = self._least_busy()
            pipeline = self._replicas[index].pipeline
            try:
                with naming_the_limit(), observe.DECODE.time():
                    pixels = await self._workshop.run(
                        lambda: pipeline.decode(*image, preprocess, self._max_pixels)
                    )
                tiles.take(*pixels.shape[:2])
                tiled = await self._workshop.run(
                    lambda: TiledImage(pipeline, pixels, preprocess, tiles.tiling, thresholds)
                )
                step = self._tiles_at_once
                for start in range(0, len(tiled.windows), step):
                    await self._run_tiles(index, tiled, tiled.windows[start : start + step], asker)
                return await self._workshop.run(tiled.result)
            finally:
                self._load[index] -= 1

    async def _run_tiles(
        self, index: int, tiled: TiledImage, windows: Sequence[Window], asker: Asker
    ) -> None:
        await self._ordinary.take(len(windows), asker)
        try:
            jobs = await self._workshop.run(lambda: [tiled.work(window) for window in windows], is_long=False)
            parts = await asyncio.gather(*(self._batchers[index].submit(*job) for job in jobs))
        finally:
            self._ordinary.give_back(len(windows))
        await self._workshop.run(lambda: tiled.add(parts))

    async def run(self, prepare: Callable[[Replica], Work], *, is_long: bool = False) -> Result:
        """`prepare` makes an image's job, on another thread."""
        index, future = self._least_busy(), asyncio.get_running_loop().create_future()
        try:
            prepare_here = functools.partial(prepare, self._replicas[index])
            work = functools.partial(self._batchers[index].prepare_and_submit, prepare_here, future)
            self._workshop.start(work, is_long=is_long)
            result: Result = await future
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
