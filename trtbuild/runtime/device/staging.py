"""A batch's images on their way into an engine's input: staged in pinned memory, uploaded and preprocessed.

All that differs between calls is data, in a table in pinned memory, so one CUDA graph serves each input shape.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.image import HostImage, Image, Window
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import scaled
from trtbuild.core.images.resampling import is_vertical_first, spans, taps
from trtbuild.runtime.device.buffers import Allocator, aligned
from trtbuild.runtime.device.images import DeviceImage
from trtbuild.runtime.device.stream import Stream, copy_and_wait
from trtbuild.runtime.device.yuv import YuvImage
from trtbuild_plugins.cuda import Program
from trtbuild_plugins.launch import Launch
from trtbuild_plugins.preprocessing import (
    IMAGE,
    NOT_YUV,
    TRANSFER,
    paired_rows,
    preprocess_launch,
    upload_launch,
)

_NO_IMAGE = bytes(IMAGE.size)
# Antialiasing reads every pixel. Past these bounds the CPU scales, to spare pinned memory and the kernel.
_MOST_BATCH_BYTES, _MOST_IMAGE_BYTES, _MOST_STEP = 256 << 20, 64 << 20, 40


def preprocessing(batch: int, preprocess: Preprocess) -> Launch:
    mean, deviation = ((*each, 1, 1)[:3] for each in preprocess.by_plane())
    scaling = (preprocess.divide_by, *mean, *deviation) if preprocess.layout == "NCHW" else ()
    return preprocess_launch(
        batch,
        preprocess.size,
        fill=preprocess.fill,
        scaling=scaling,
        bgr=preprocess.channels == "BGR",
        planes=preprocess.planes,
    )


class Staging:
    """For one execution slot. Call it with the GPU's context current."""

    def __init__(
        self, allocator: Allocator, stream: Stream, rows: int, size: int, row_bytes: int = 0
    ) -> None:
        """It starts with room for `size` bytes of images. Each row has `row_bytes` of the caller's in `extras`."""
        self._allocator, self._stream = allocator, stream
        self._most_bytes = min(_MOST_BATCH_BYTES // rows, _MOST_IMAGE_BYTES)
        extras_at = TRANSFER.size + rows * IMAGE.size
        self._pinned_table = allocator.pinned(aligned(extras_at + rows * row_bytes))
        self._pinned_table[:] = 0
        self._table, self._table_on_device = (
            self._pinned_table.data,
            allocator.device(self._pinned_table.size),
        )
        self.extras, self.extras_address = self._table[extras_at:], self._table_on_device.address + extras_at
        self._make_room(size)

    def kernels(self, preprocess: Preprocess, batch: int, address: int) -> Callable[[], None]:
        """What enqueues the upload, and the preprocessing into the engine's input at `address`."""
        table, pinned, stream = self._table_on_device.address, self._pinned_table, self._stream.handle
        upload, fit = Program([upload_launch(pinned.size)]), Program([preprocessing(batch, preprocess)])

        def enqueue() -> None:
            upload.enqueue([pinned.ctypes.data, table], stream)
            fit.enqueue([table + TRANSFER.size, address], stream)

        return enqueue

    def copy_table(self) -> None:
        """In place of the kernels, for a call that has only `extras`."""
        self._stream.copy(
            self._table_on_device.address, self._pinned_table.ctypes.data, self._pinned_table.size
        )

    def stage(self, images: Sequence[tuple[Any, ...]], batch: int) -> None:
        """Each item starts with an `Image` and its `Placement`. The batch's other rows get only the fill."""
        while True:
            self._used, entry = 0, TRANSFER.size
            for item in images:
                IMAGE.pack_into(self._table, entry, *self._entry(item[0], item[1]))
                entry += IMAGE.size
            if self._used <= self.size:
                break
            self._make_room(self._used * 3 // 2)
        if spare := batch - len(images):
            self._table[entry : entry + spare * IMAGE.size] = spare * _NO_IMAGE
        TRANSFER.pack_into(self._table, 0, self._pinned_address, self._block.address, self._used // 16)

    def has_arrived(self) -> bool:
        """Whether the device holds the table and the images that were last staged."""
        images = self._pinned[: self._used]
        for sent, block in ((self._pinned_table, self._table_on_device), (images, self._block)):
            arrived = np.empty_like(sent)
            copy_and_wait(arrived.ctypes.data, block.address, sent.nbytes)
            if not np.array_equal(arrived, sent):
                return False
        return True

    def _make_room(self, size: int) -> None:
        self._block, self._pinned = self._allocator.device(size), self._allocator.pinned(size)
        self.size, self._pinned_address, self._used = size, self._pinned.ctypes.data, 0

    def _entry(self, image: Image, at: Placement) -> tuple[int, ...]:
        """The kernel's `Entry`."""
        source, to, weights, counts, vertical_first = at.source, at.destination, 0, (0, 0), False
        if at.filter != "linear":
            (rows, columns), to = spans(at), at.shown
            left, top = source.left, source.top
            source = Window(left + columns.first, top + rows.first, left + columns.last, top + rows.last)
            is_large = image.gpu is None and 3 * source.height * source.width > self._most_bytes
            if is_large or max(rows.step, columns.step) > _MOST_STEP:
                image, source = HostImage(scaled(image.pixels(), at)), Window(0, 0, to.width, to.height)
            else:
                down, across = taps(rows, at.filter), taps(columns, at.filter)
                weights = self._put(np.concatenate([down, across], axis=None).view(np.uint8))
                counts = down.shape[1] - 1, across.shape[1] - 1
                vertical_first = is_vertical_first(rows, columns)
        left, top, right, bottom = to
        area = vertical_first, top, left, bottom - top, right - left, *counts
        if isinstance(image, DeviceImage):
            self._stream.wait_for(image.written)
            origin, *walk = image.view.window(source)
            return image.block.address + origin, weights, *walk, False, *area, *NOT_YUV
        if isinstance(image, YuvImage):
            self._stream.wait_for(image.written)
            addresses, paired = [x.address for x in image.planes], 0
            if not image.gpu:
                is_plain = (
                    not weights and image.format.orientation == 1 and source.height == image.format.height
                )
                addresses, paired = self._put_planes(image, to.height if is_plain else 0)
            (address, *steps), yuv = image.walk(source, addresses)
            return address, weights, *steps, paired, *area, *yuv
        is_bgr = isinstance(image, HostImage) and image.is_bgr
        pixels = image.stored if isinstance(image, HostImage) else image.pixels()
        if source != (0, 0, image.width, image.height):
            pixels = pixels[source.top : source.bottom, source.left : source.right]
        height, width, planes = pixels.shape
        # The linear filter skips rows, and those are not sent.
        picked = paired_rows(height, to.height) if not weights and height > 2 * to.height else None
        address, paired = self._put(pixels, picked), 0 if picked is None else len(picked) // to.height
        steps = [planes * width, planes, -1 if is_bgr else 1]
        return address + 2 * is_bgr, weights, *steps, height, width, paired, *area, *NOT_YUV

    def _put_planes(self, image: YuvImage, scaled_height: int) -> tuple[list[int], int]:
        """Their addresses, and `paired`. With `scaled_height`, rows may be left out. Each then has its own chroma."""
        luma, *chroma = (x.on_host() for x in image.planes)
        picked = paired_rows(image.format.height, scaled_height) if scaled_height else None
        if picked is None or 4 * len(picked) > 3 * len(luma):
            return [self._put(x) for x in (luma, *chroma)], 0
        halved = picked >> image.format.shifts[0]
        return [self._put(luma, picked), *(self._put(x, halved) for x in chroma)], len(
            picked
        ) // scaled_height

    def _put(self, values: NDArray[np.uint8], rows: NDArray[np.intp] | None = None) -> int:
        """Stage them, or only those rows, if there is room. Returns where they will be on the device."""
        shape = values.shape if rows is None else (len(rows), *values.shape[1:])
        start, self._used = self._used, self._used + aligned(math.prod(shape))
        if self._used <= self.size:
            staged = np.ndarray(shape, np.uint8, self._pinned, start)
            if rows is None:
                staged[...] = values
            else:
                values.take(rows, axis=0, out=staged, mode="clip")
        return self._block.address + start
