"""The base of the tasks that give a label or a value for each pixel, and such a map's JSON."""

from __future__ import annotations

import base64
import io
from typing import TYPE_CHECKING, Any

import numpy as np
import pydantic

from .fields import Array, Field
from .task import Outputs, Task

if TYPE_CHECKING:
    from ..images.placement import Placement
    from .results import Result

_TOP_LEVEL, _NOT_FINITE = 65534, 65535
_ROUNDING = 1e-6


class Map(pydantic.BaseModel, defer_build=True):
    """A label or a value for each pixel of the upright image."""

    png: str = pydantic.Field(
        description="In base64. Labels are grey levels or, if one is over 255, red + 256 * green."
    )
    range: tuple[float, float] | None = pydantic.Field(
        None, description="For values: what the grey levels 0 and 65534 stand for. 65535 is not finite."
    )


class MapField(Field):
    """[height, width]. Labels come back from JSON exactly, and values to 1 part in 65,534 of their range."""

    def to_json(self, value: Array) -> Any:
        from PIL import Image

        record: dict[str, Any] = {}
        if value.dtype.kind == "f":
            low, high = record["range"] = list(finite_range(value))
            scale = np.float32(_TOP_LEVEL / (high - low) if high > low else 0)
            with np.errstate(invalid="ignore"):
                levels = (value - np.float32(low)) * scale + np.float32(0.5)
            pixels = np.where(np.isfinite(levels), levels, _NOT_FINITE).astype(np.uint16)
        elif value.max() > 255:
            pixels = np.dstack([value % 256, value // 256, np.zeros_like(value)]).astype(np.uint8)
        else:
            pixels = value.astype(np.uint8, copy=False)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        return {"png": base64.b64encode(file.getvalue()).decode()} | record

    def from_json(self, value: Map, height: int, width: int) -> Array:
        from PIL.PngImagePlugin import PngImageFile

        try:
            image = PngImageFile(io.BytesIO(base64.b64decode(value.png)))
            if image.size != (width, height):
                raise ValueError(f"the size of `{self.key}` is not the image's")
            pixels = np.array(image)
        except (OSError, SyntaxError):
            raise ValueError(f"`{self.key}` is not a whole PNG") from None
        if value.range:
            values = value.range[0] + pixels * ((value.range[1] - value.range[0]) / _TOP_LEVEL)
            return np.where(pixels == _NOT_FINITE, np.nan, values).astype(np.float32)
        return pixels[..., 0] + pixels[..., 1] * np.uint16(256) if pixels.ndim == 3 else pixels


class MapTask(Task):
    """Its output is [batch, channels, rows, columns], or has no axis for one channel, and covers the input.

    It is scaled to the image, on the GPU if the engine runs there. With `has_classes`, each pixel then becomes its
    best channel, or 1 where the only channel is over 0.
    """

    def width(self, shape: tuple[int, ...]) -> int | None:
        channels = {3: 1, 4: shape[1] if shape[1:] else 0}.get(len(shape))
        return channels if self.has_classes or channels == 1 else None

    def read(self, outputs: Outputs, index: int, at: Placement) -> dict[str, Any]:
        from ..images.upsampling import RESTORED, restored

        if RESTORED in outputs:
            return {self.fields[0].name: outputs[RESTORED][index]}
        return {self.fields[0].name: restored(planes(outputs[self.outputs[0]][index]), at, self.has_classes)}

    def backdrop(self, result: Result, image: Array) -> Array:
        from ..images.draw import tint_map

        own = self.value(result)
        return tint_map(image, own, None if self.has_classes else finite_range(own))


def planes(output: Array) -> Array:
    """One image's output, as [channels, rows, columns]."""
    return output.reshape(-1, *output.shape[-2:])


def finite_range(values: Array) -> tuple[float, float]:
    """It is empty if they differ only by the rounding of scaling, which would be drawn as noise."""
    finite = values if (is_finite := np.isfinite(values)).all() else values[is_finite]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    return low, high if high - low > _ROUNDING * abs(high) else low
