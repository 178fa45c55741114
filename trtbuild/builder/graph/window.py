"""The geometry of a window that slides over height and width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trtbuild.builder.graph.types import Shape, require

Pads = Sequence[int] | Literal["same"]
"""Top, left, bottom, right; or TensorFlow's SAME, which follows the input's size."""


@dataclass(frozen=True)
class Window:
    kernel: Sequence[int]
    strides: Sequence[int] = (1, 1)
    pads: Pads = (0, 0, 0, 0)
    dilations: Sequence[int] = (1, 1)
    data_format: str = "NCHW"
    scatters: bool = False
    """Each input pixel writes a window, where a convolution's output pixel reads one."""

    @property
    def axes(self) -> tuple[int, int]:
        """Of the height and the width."""
        return self.data_format.index("H"), self.data_format.index("W")

    @property
    def spans(self) -> Shape:
        return tuple((self.kernel[i] - 1) * self.dilations[i] + 1 for i in range(2))

    def to_nchw(self, shape: Sequence[int]) -> Shape:
        require(len(shape) == 4, f"needs an input with 4 axes, not shape {list(shape)}")
        return tuple(shape[self.data_format.index(letter)] for letter in "NCHW")

    def from_nchw(self, shape: Sequence[int]) -> Shape:
        return tuple(shape["NCHW".index(letter)] for letter in self.data_format)

    def pads_for(self, size: Sequence[int]) -> Sequence[int]:
        """With SAME, an odd pixel goes to the bottom or the right."""
        if self.pads != "same":
            return self.pads
        extra = [max(span - 1 - (size[i] - 1) % self.strides[i], 0) for i, span in enumerate(self.spans)]
        return (*(n // 2 for n in extra), *(n - n // 2 for n in extra))

    def output_size(self, size: Sequence[int]) -> Shape:
        settings = self.kernel, self.strides, self.dilations
        require(all(len(own) == 2 for own in settings), "kernel, strides and dilations need 2 values")
        require(min(map(min, settings)) >= 1, "kernel, strides and dilations must be at least 1")
        pads = self.pads_for(size)
        require(len(pads) == 4 and min(pads) >= 0, "pads needs 4 values, none negative")
        room = [size[i] + pads[i] + pads[2 + i] - span for i, span in enumerate(self.spans)]
        require(min(room) >= 0, f"the window does not fit the {size[0]}x{size[1]} input")
        return tuple(room[i] // self.strides[i] + 1 for i in range(2))
