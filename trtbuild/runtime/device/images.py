"""Images in GPU memory."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import check_array
from trtbuild.core.images.image import Image, Pixels, Window
from trtbuild.runtime.device.buffers import BlockPool, DeviceBlock
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.stream import Event, copy_and_wait, when_written
from trtbuild.runtime.tensors import TensorLike, is_torch

MOST_IDLE_BYTES = 256 << 20


class View(NamedTuple):
    """How to walk stored pixels so that they come out as upright RGB. The origin and the steps are in bytes."""

    origin: int
    row_step: int
    column_step: int
    channel_step: int
    height: int
    width: int

    def window(self, part: Window) -> "View":
        """A kernel would read whatever lies outside the image, so that is refused."""
        if not (0 <= part.top < part.bottom <= self.height and 0 <= part.left < part.right <= self.width):
            raise InputError(f"The window {tuple(part)} is not inside a {self.width}x{self.height} image.")
        origin = self.origin + part.top * self.row_step + part.left * self.column_step
        return View(origin, self.row_step, self.column_step, self.channel_step, part.height, part.width)

    def span(self) -> tuple[int, int]:
        """Where the lowest byte lies, and how many there are from it to the highest."""
        reaches = (
            self.row_step * (self.height - 1),
            self.column_step * (self.width - 1),
            self.channel_step * 2,
        )
        return self.origin + sum(min(x, 0) for x in reaches), sum(map(abs, reaches)) + 1


def upright_view(height: int, width: int, orientation: int = 1, pitch: int = 0, across: int = 3) -> View:
    """Of pixels stored with an EXIF orientation. They are packed RGB, unless the two steps say otherwise."""
    down, origin = pitch or 3 * width, 0
    if orientation in (3, 4, 6, 7):
        origin, down = origin + (height - 1) * down, -down
    if orientation in (2, 3, 7, 8):
        origin, across = origin + (width - 1) * across, -across
    if 5 <= orientation <= 8:
        return View(origin, across, down, 1, width, height)
    return View(origin, down, across, 1, height, width)


class DeviceImage(Image):
    __slots__ = ("block", "gpu", "height", "notes", "view", "width", "written")

    def __init__(
        self,
        gpu: Gpu,
        block: DeviceBlock,
        view: View,
        written: Event | None = None,
        notes: tuple[str, ...] = (),
    ) -> None:
        """`written` is to wait for, if the pixels may still be on their way."""
        self.gpu, self.block, self.view, self.written, self.notes = gpu, block, view, written, notes
        self.height, self.width = view.height, view.width

    @classmethod
    def of(cls, array: TensorLike, label: str, gpu: Gpu, copies: BlockPool | None = None) -> Self:
        """From `__cuda_array_interface__`. With `copies` it takes a copy, so that the array may be reused."""
        interface = array.__cuda_array_interface__
        shape, address = tuple(interface["shape"]), int(interface["data"][0])
        check_array(np.dtype(interface["typestr"]), shape, label)
        steps = interface.get("strides") or _packed_steps(shape)
        view = View(0, steps[0], steps[1], steps[2] if math.prod(shape[2:]) > 1 else 0, *shape[:2])
        if max(map(abs, view)) >= 2**31:
            raise InputError(f"{label} has a stride of 2 GiB or more. Make a contiguous copy first.")
        with gpu.current():
            written = when_written(array, label, gpu)
            if copies is None:
                return cls(gpu, DeviceBlock(address, array), view, written)
            lowest, size = view.span()
            block = copies.device(size)
            copy_and_wait(block.address, address + lowest, size, written)
        return cls(gpu, block, view._replace(origin=-lowest))

    @classmethod
    def uploaded(cls, image: Image, gpu: Gpu, blocks: BlockPool) -> Self:
        packed = np.ascontiguousarray(image.pixels())
        with gpu.current():
            block = blocks.device(packed.nbytes)
            copy_and_wait(block.address, packed.ctypes.data, packed.nbytes)
        return cls(gpu, block, upright_view(image.height, image.width), notes=image.notes)

    def window(self, part: Window) -> Self:
        return type(self)(self.gpu, self.block, self.view.window(part), self.written, self.notes)

    def swapped(self) -> Self:
        """With red and blue exchanged."""
        view = self.view._replace(
            origin=self.view.origin + 2 * self.view.channel_step, channel_step=-self.view.channel_step
        )
        return type(self)(self.gpu, self.block, view, self.written, self.notes)

    def pixels(self) -> Pixels:
        view, (lowest, size) = self.view, self.view.span()
        flat = np.empty(size, np.uint8)
        with self.gpu.current():
            copy_and_wait(flat.ctypes.data, self.block.address + lowest, size, self.written)
        shape, steps = (self.height, self.width, 3), (view.row_step, view.column_step, view.channel_step)
        return np.ascontiguousarray(np.ndarray(shape, np.uint8, flat, view.origin - lowest, steps))


def _packed_steps(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def device_images(array: TensorLike) -> list[Any]:
    """The array itself or, if it has four axes, each of its images."""
    interface = array.__cuda_array_interface__
    if len(shape := tuple(interface["shape"])) != 4:
        return [array]
    if is_torch(array):
        return list(array)
    (address, read_only), (step, *steps) = interface["data"], interface.get("strides") or _packed_steps(shape)
    one = interface | {"shape": shape[1:], "strides": steps}
    return [
        SimpleNamespace(whole=array, __cuda_array_interface__=one | {"data": (address + i * step, read_only)})
        for i in range(shape[0])
    ]
