"""Images in GPU memory."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import Pixels, check_array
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

    def span(self) -> tuple[int, int]:
        """Where the lowest byte lies, and how many there are from it to the highest."""
        reaches = (
            self.row_step * (self.height - 1),
            self.column_step * (self.width - 1),
            self.channel_step * 2,
        )
        return self.origin + sum(min(x, 0) for x in reaches), sum(map(abs, reaches)) + 1


def upright_view(height: int, width: int, orientation: int = 1) -> View:
    """Of packed RGB, stored with an EXIF orientation."""
    down, across, origin = 3 * width, 3, 0
    if orientation in (3, 4, 6, 7):
        origin, down = origin + (height - 1) * down, -down
    if orientation in (2, 3, 7, 8):
        origin, across = origin + (width - 1) * across, -across
    if 5 <= orientation <= 8:
        return View(origin, across, down, 1, width, height)
    return View(origin, down, across, 1, height, width)


@dataclass(frozen=True)
class DeviceImage:
    """Call its methods with the GPU's context current."""

    block: DeviceBlock
    view: View
    written: Event | None = None
    """To wait for, if the pixels may still be on their way."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.view.height, self.view.width, 3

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
        written = when_written(array, label, gpu)
        if copies is None:
            return cls(DeviceBlock(address, array), view, written)
        lowest, size = view.span()
        block = copies.device(size)
        copy_and_wait(block.address, address + lowest, size, written)
        return cls(block, view._replace(origin=-lowest))

    @classmethod
    def uploaded(cls, image: Pixels, blocks: BlockPool) -> Self:
        block, packed = blocks.device(image.nbytes), np.ascontiguousarray(image)
        copy_and_wait(block.address, packed.ctypes.data, packed.nbytes)
        return cls(block, upright_view(image.shape[0], image.shape[1]))

    def window(self, top: int, left: int, height: int, width: int) -> Self:
        """A part of it, as an image of its own. Nothing is copied."""
        view = self.view
        if not (0 <= top < top + height <= view.height and 0 <= left < left + width <= view.width):
            raise InputError(
                f"A window of {width}x{height} at {left}, {top} is not inside a {view.width}x{view.height} image."
            )
        origin = view.origin + top * view.row_step + left * view.column_step
        return replace(self, view=view._replace(origin=origin, height=height, width=width))

    def to_host(self) -> Pixels:
        view, (lowest, size) = self.view, self.view.span()
        flat = np.empty(size, np.uint8)
        copy_and_wait(flat.ctypes.data, self.block.address + lowest, size, self.written)
        steps = view.row_step, view.column_step, view.channel_step
        return np.ascontiguousarray(np.ndarray(self.shape, np.uint8, flat, view.origin - lowest, steps))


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
