"""Scale maps and choose their labels on the GPU, so that one value for each pixel crosses the bus."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.upsampling import RESTORED, map_dtype, map_taps
from trtbuild.core.tasks import task_for
from trtbuild.core.tasks.maps import planes
from trtbuild.runtime.device.buffers import Allocator
from trtbuild.runtime.runner import ImageJob
from trtbuild.runtime.tensorrt.calls import CapturedCall
from trtbuild.runtime.tensorrt.slot import Binding, Buffer, ExecutionSlot
from trtbuild_plugins.cuda import Program
from trtbuild_plugins.launch import THREADS, Launch, ceil_div, kernel

# A larger image goes in parts, so no image needs more memory.
_ROWS, _COLUMNS = 1280, 2048
_TABLE_BYTES = (_ROWS + _COLUMNS) * 16 * 8  # two bicubic steps have 16 taps


class MapCall(CapturedCall):
    """For a `MapTask`. Its kernel follows the graph, because each image has a size of its own."""

    def __init__(self, slot: ExecutionSlot, allocator: Allocator, manifest: Manifest) -> None:
        super().__init__(slot, allocator, manifest)
        task = task_for(manifest)
        self._output, self._labels = task.outputs[0], task.has_classes
        size = _TABLE_BYTES + _ROWS * _COLUMNS * (2 if self._labels else 4)
        self._on_device, self._pinned = allocator.device(size), allocator.pinned(size)

    @property
    def device_bytes(self) -> int:
        return super().device_bytes + self._pinned.nbytes

    def outputs(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> dict[str, Any]:
        maps = self._run(jobs, preprocess, batch).outputs[self._output]
        return {RESTORED: [self._restored(maps, index, job.at) for index, job in enumerate(jobs)]}

    def _ending(self, binding: Binding, preprocess: Preprocess, batch: int) -> Callable[[], None]:
        return lambda: None

    def _restored(self, maps: Buffer, index: int, at: Placement) -> NDArray[Any]:
        shape, stream = planes(maps.staged[index]).shape, self._slot.stream
        result: NDArray[Any] = np.empty((at.height, at.width), map_dtype(shape[0], self._labels))
        variant = kernel("maps", maps.staged.dtype.name, 1, LABEL_BYTES=result.itemsize * self._labels)
        table, pixels = self._on_device.address, self._on_device.address + _TABLE_BYTES
        for top, left in itertools.product(range(0, at.height, _ROWS), range(0, at.width, _COLUMNS)):
            window = slice(top, top + _ROWS), slice(left, left + _COLUMNS)
            part, taps = (
                result[window],
                [x.part(y) for x, y in zip(map_taps(at, shape[1:]), window, strict=True)],
            )
            words = np.concatenate([np.dstack([x.cells, x.weights.view(np.int32)]).ravel() for x in taps])
            self._pinned[: words.nbytes] = words.view(np.uint8)
            numbers = index, *shape, *part.shape, *(x.cells.shape[1] for x in taps)
            program = Program([Launch(variant, ceil_div(part.size, THREADS), (0, 1, 2), numbers)])
            try:
                stream.copy(table, self._pinned.ctypes.data, words.nbytes)
                program.enqueue([maps.address, table, pixels], stream.handle)
                stream.copy(self._pinned.ctypes.data + _TABLE_BYTES, pixels, part.nbytes)
            finally:
                stream.synchronize()
            part[:] = np.ndarray(part.shape, part.dtype, self._pinned, _TABLE_BYTES)
        return result
