"""How an image is prepared for a model, as a bundle's manifest records it."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict


class Letterbox(BaseModel):
    """How a picture becomes the input: scale it, centre it, and fill or cut off the rest."""

    model_config = ConfigDict(frozen=True)

    size: tuple[int, int]
    stride: int
    fit: Literal["pad", "crop"] = "pad"
    """`pad` shows the whole picture. `crop` covers the whole input, with antialiasing, as classifiers train."""
    fill: int = 114
    interpolation: Literal["bilinear"] = "bilinear"
    layout: Literal["NCHW", "NHWC"]
    channels: Literal["RGB", "BGR"]
    divide_by: int

    def input_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, 3, *self.size) if self.layout == "NCHW" else (batch, *self.size, 3)

    def plain(self) -> Self:
        """The same, in the form that a source graph takes: RGB NCHW in [0, 1]."""
        return self.model_copy(update={"layout": "NCHW", "channels": "RGB", "divide_by": 255})
