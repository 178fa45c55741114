"""Video frames as a decoder leaves them, which the preprocessing kernel turns into RGB as it reads them."""

import ctypes
import functools
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.images.image import Image, Pixels, Window
from trtbuild.runtime.device.buffers import BlockPool, aligned
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.images import View, upright_view
from trtbuild.runtime.device.stream import Event, copy_and_wait

BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
"""How much red and blue weigh in luma."""
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


class YuvFormat(NamedTuple):
    """Of 8-bit planes. The size is the stored one."""

    height: int
    width: int
    shifts: tuple[int, int] = (1, 1)
    """How often chroma is halved, down and across."""
    matrix: tuple[float, float] = BT601
    is_full_range: bool = False
    orientation: int = 1
    """As EXIF numbers them."""

    @property
    def chroma_size(self) -> tuple[int, int]:
        return -(-self.height >> self.shifts[0]), -(-self.width >> self.shifts[1])

    def coefficients(self) -> tuple[int, ...]:
        """Black, whether terms are floored, and the gains of luma, red's V, green's U and V and blue's U in 13 bits.

        FFmpeg floors them for subsampled chroma on x86. Doing the same gives the engine the pixels that users get.
        """
        (red, blue), green = self.matrix, 1 - sum(self.matrix)
        black, luma, chroma = (0, 1, 2) if self.is_full_range else (16, 255 / 219, 510 / 224)
        gains = 1 - red, blue * (blue - 1) / green, red * (red - 1) / green, 1 - blue
        scaled = (round(8192 * x) for x in (luma, *(chroma * gain for gain in gains)))
        return black, _IS_X86 and any(self.shifts), *scaled


class Plane(NamedTuple):
    address: int
    pitch: int
    rows: int

    def on_host(self) -> NDArray[np.uint8]:
        """Its bytes, if that is where they are. Whatever owns them must outlive the array."""
        memory = (ctypes.c_uint8 * (self.rows * self.pitch)).from_address(self.address)
        return np.ndarray((self.rows, self.pitch), np.uint8, memoryview(memory))


@dataclass(slots=True)
class YuvImage(Image):
    format: YuvFormat
    planes: tuple[Plane, ...]
    """Y, U and V or, for NV12, Y and the pairs of U and V."""
    owner: Any
    """It keeps the planes from being freed or reused."""
    as_rgb: Callable[[], Pixels]
    """The whole of it, upright."""
    gpu: Gpu | None = None
    """Where the planes are, if not on the host."""
    written: Event | None = None
    part: Window | None = None
    height: int = 0
    width: int = 0
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        stored = self.format[:2]
        whole = stored[::-1] if self.format.orientation > 4 else stored
        self.height, self.width = (self.part.height, self.part.width) if self.part else whole

    def pixels(self) -> Pixels:
        left, top, right, bottom = self._in_whole(Window(0, 0, self.width, self.height))
        return self.as_rgb()[top:bottom, left:right]

    def window(self, part: Window) -> Self:
        View(0, 0, 0, 0, self.height, self.width).window(part)  # refuses one that reaches outside
        return replace(self, part=self._in_whole(part))

    def uploaded(self, gpu: Gpu, blocks: BlockPool) -> Self:
        planes = []
        with gpu.current():
            block = blocks.device(sum(aligned(x.pitch * x.rows) for x in self.planes))
            address = block.address
            for plane in self.planes:
                copy_and_wait(address, plane.address, plane.pitch * plane.rows)
                planes.append(plane._replace(address=address))
                address += aligned(plane.pitch * plane.rows)
        return replace(self, planes=tuple(planes), owner=block, gpu=gpu)

    def walk(self, source: Window, addresses: list[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A `View` of the luma in `source`, and the kernel's `Yuv`, if the planes are at those addresses."""
        luma, first, *second = self.planes
        step = 1 if second else 2
        view, origin, rest = _walk(self.format, luma.pitch, first.pitch, step, self._in_whole(source))
        u, v = addresses[1], addresses[2] if second else addresses[1] + 1
        return (addresses[0] + view.origin, *view[1:]), (u + origin, v + origin, *rest)

    def _in_whole(self, part: Window) -> Window:
        if not self.part:
            return part
        left, top = self.part[:2]
        return Window(left + part.left, top + part.top, left + part.right, top + part.bottom)


@functools.lru_cache(256)
def _walk(format: YuvFormat, pitch: int, chroma_pitch: int, step: int, part: Window) -> tuple[View, int, Any]:
    turn, shifts = format.orientation, format.shifts
    luma = upright_view(format.height, format.width, turn, pitch, 1)
    chroma = upright_view(*format.chroma_size, turn, chroma_pitch, step)
    down, across = shifts[::-1] if turn > 4 else shifts
    # An odd side's last chroma sample covers one pixel, and comes first when the side is mirrored.
    top = part.top + (luma.row_step < 0) * (-luma.height % (1 << down))
    left = part.left + (luma.column_step < 0) * (-luma.width % (1 << across))
    rest = chroma.row_step, chroma.column_step, top, left, down, across, *format.coefficients()
    return luma.window(part), chroma.origin, rest
