"""One engine in service: a replica and a batcher on each device."""

import asyncio
import functools
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from trtbuild import Model, Result
from trtbuild.bundle.preparation import Letterbox
from trtbuild.errors import LimitError
from trtbuild.model import stages_of
from trtbuild.runtime.engine import LANES
from trtbuild.runtime.pictures import JpegDecoder
from trtbuild.runtime.pipeline import Stages
from trtbuild.vision.decode import decode_image
from trtbuild.vision.letterbox import Placed, place
from trtbuild_api import observe
from trtbuild_api.serving.batcher import Batcher
from trtbuild_api.serving.oip import Tensors

# A larger picture is decoded on the CPU, so that a queue of them cannot fill the GPU's memory.
_MOST_GPU_PIXELS = 25_000_000


class Served:
    """Make it on the event loop, from replicas that are already warm."""

    def __init__(
        self, replicas: Sequence[Model], decoding: Executor, jpeg: dict[str, JpegDecoder], max_pixels: int
    ) -> None:
        self._replicas, self._stages = replicas, stages_of(replicas[0])
        self.manifest, self.memory_bytes = self._stages.manifest, self._stages.memory_bytes
        self.users = 0
        self._decoding, self._jpeg, self._max_pixels = decoding, jpeg, max_pixels
        self._most_rows = self.manifest.options.max_batch if self.manifest.batchable else 1
        lanes = 1 if replicas[0].device == "cpu" else LANES
        self._batchers = {
            model.device: Batcher([functools.partial(_run, stages_of(model))] * lanes, self._most_rows)
            for model in replicas
        }
        self._load = dict.fromkeys(self._batchers, 0)
        # Decoded pictures are large. This many keep every lane fed.
        self._decoded = asyncio.Semaphore(max((lanes + 1) * self._most_rows, 8) * len(replicas))

    @property
    def waiting(self) -> int:
        return sum(map(len, self._batchers.values()))

    def recipe(self, size: str | None) -> Letterbox:
        return self._stages.recipe(size)

    async def predict(self, content: bytes, label: str, recipe: Letterbox) -> Result:
        async with self._decoded:
            device = self._least_busy()
            try:
                placed = await asyncio.get_running_loop().run_in_executor(
                    self._decoding, self._prepare, content, label, recipe, device
                )
                result: Result = await self._batchers[device].submit(recipe, placed, 1)
                return result
            finally:
                self._load[device] -= 1

    async def infer(self, tensors: Tensors) -> tuple[Tensors, str]:
        """The outputs, and the device that made them."""
        self._stages.check(tensors)
        rows = {x.shape[:1] for x in tensors.values()}
        shares = self.manifest.batchable and len(rows) == 1
        kind = tuple(tensors[info.name].shape[1:] for info in self.manifest.inputs) if shares else object()
        device = self._least_busy()
        try:
            return await self._batchers[device].submit(
                kind, tensors, rows.pop()[0] if shares else self._most_rows
            ), device
        finally:
            self._load[device] -= 1

    def close(self) -> None:
        """Blocks until running work is done."""
        for model in self._replicas:
            self._batchers[model.device].close()
            model.close()

    def _least_busy(self) -> str:
        device = min(self._load, key=self._load.__getitem__)
        self._load[device] += 1
        return device

    def _prepare(self, content: bytes, label: str, recipe: Letterbox, device: str) -> Placed:
        started = time.perf_counter()
        decoder = self._jpeg.get(device) if recipe.fit == "pad" else None  # only the CPU can crop
        on_gpu = decoder.decode(content, min(self._max_pixels, _MOST_GPU_PIXELS)) if decoder else None
        try:
            placed = place(on_gpu or decode_image(content, label, self._max_pixels), recipe)
        except LimitError as error:
            raise LimitError(f"{error} The limit is TRTBUILD_MAX_PIXELS.") from None
        observe.DECODE.observe(time.perf_counter() - started)
        return placed


def _run(stages: Stages, kind: Any, payloads: list[Any]) -> list[Any]:
    if isinstance(kind, Letterbox):
        return stages.run(payloads, kind, stages.compiled_batch(len(payloads)))
    if not isinstance(kind, tuple):
        return [stages.executor.infer(payloads[0])]
    ends = list(itertools.accumulate(len(next(iter(tensors.values()))) for tensors in payloads))
    spare = stages.compiled_batch(ends[-1]) - ends[-1]
    if len(payloads) == 1 and not spare:
        return [stages.executor.infer(payloads[0])]
    joined = {}
    for name, first in payloads[0].items():
        joined[name] = np.concatenate([*(tensors[name] for tensors in payloads), *[first[:1]] * spare])
    outputs = stages.executor.infer(joined)
    return [
        {name: y[start:end] for name, y in outputs.items()} for start, end in itertools.pairwise([0, *ends])
    ]
