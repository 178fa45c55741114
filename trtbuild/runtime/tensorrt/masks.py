"""Cut masks on the GPU, so that only the cells around each box cross the bus, and not the prototypes."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.images.masks import Cut, margin
from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks.thresholds import MOST_DETECTIONS
from trtbuild.runtime.device.buffers import Allocator
from trtbuild.runtime.tensorrt.slot import Buffer
from trtbuild_plugins.cuda import Program
from trtbuild_plugins.selection import MASK_MARGIN, mask_steps

PROTOTYPES = "prototypes"
_FIELDS = 5  # of the kernel's Cut


class MaskCutter:
    """For one execution slot. The cuts go where the prototypes would be downloaded to."""

    def __init__(self, allocator: Allocator, rows: int) -> None:
        table = allocator.pinned(4 * rows * MOST_DETECTIONS * _FIELDS).view(np.int32)
        self._table = table.reshape(rows, MOST_DETECTIONS, _FIELDS)

    def kernel(
        self, prototypes: Buffer, input_height: int, selected: tuple[int, int], workspace: int, stream: int
    ) -> Callable[[], None]:
        """What enqueues it. `selected` are the addresses of the selection's summary and rows."""
        shape, capacity = prototypes.staged.shape, _room(prototypes).shape[1]
        steps = mask_steps(
            prototypes.staged.dtype.name, shape, input_height // shape[2], MOST_DETECTIONS, capacity
        )
        addresses = [
            prototypes.address,
            *selected,
            self._table.ctypes.data,
            prototypes.pinned_address,
            workspace,
        ]
        return functools.partial(Program(steps).enqueue, addresses, stream)

    def cuts(
        self, prototypes: Buffer, image: int, kept: int, at: Placement
    ) -> list[Callable[[], Cut]] | None:
        """`None` if they would take more room than the prototypes, or the image is too small for their margin."""
        stride, table = at.size[0] // prototypes.staged.shape[2], self._table[image, :kept].tolist()
        if margin(at, stride) > MASK_MARGIN or any(start < 0 for *_, start in table):
            return None
        room = _room(prototypes)[image]
        return [
            functools.partial(
                Cut, left, top, room[start:][: height * width].reshape(height, width).copy(), stride
            )
            for left, top, width, height, start in table
        ]


def _room(prototypes: Buffer) -> NDArray[np.float32]:
    """[batch, capacity]"""
    batch, each = len(prototypes.staged), prototypes.staged[0].nbytes // 4
    return np.ndarray((batch, each), np.float32, prototypes.staged)
