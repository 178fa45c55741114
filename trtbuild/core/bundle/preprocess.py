"""How an image is prepared for a model, as a bundle's manifest records it."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from trtbuild.core.errors import InputError
from trtbuild.core.images.fits import FITS

MAX_ZOOM = 4
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
if TYPE_CHECKING:
    Fit = str
else:
    Fit = Literal[tuple(FITS)]
_Zoom = Annotated[float, Field(ge=1, le=MAX_ZOOM)]
_Spread = Annotated[float, Field(gt=0)]


class Preprocess(BaseModel):
    """How an image becomes the input: fit it, fill the rest, and normalise the values."""

    model_config = ConfigDict(frozen=True)

    size: tuple[int, int]
    stride: int
    fit: Fit = "pad"
    fill: int = Field(default=114, ge=0, le=255)
    interpolation: Interpolation = "bilinear"
    layout: Literal["NCHW", "NHWC"]
    channels: Literal["RGB", "BGR"]
    planes: Literal[1, 3, 4] = 3
    """One is grey, weighed as OpenCV does. A fourth comes last, and is normalised as the third is."""
    divide_by: int = Field(ge=1)
    zoom: tuple[_Zoom, _Zoom] = (1, 1)
    """`crop` and `stretch` fit the image to this many times the input's height and width, and keep the centre."""
    antialias: bool = True
    """The fits that pad never antialias."""
    floor_crop: bool = False
    """An odd margin is halved by rounding down, as transformers does, and not to even, as torchvision does."""
    edges: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """For `proportional`: the shorter side, the most for the longer, and what both are rounded down to."""
    least_scaling: bool = False
    """As DPT does: whichever side is scaled less becomes the first of `edges`, and both are rounded to the nearest."""
    min_size: tuple[int, int] = (1, 1)
    """The smallest input, where each image has one of its own."""
    upsampling: Literal["bilinear", "bicubic", "bilinear_twice", "corners_twice"] = "bilinear"
    """How a map is scaled back to the image. `twice` is by way of the input's size, and `corners` aligns them."""
    mean: tuple[float, float, float] = (0, 0, 0)
    deviation: tuple[_Spread, _Spread, _Spread] = (1, 1, 1)
    """Of red, green and blue. An NCHW input is (pixel / divide_by - mean) / deviation. NHWC has the bytes."""

    @property
    def filter(self) -> str:
        """One of Pillow's, which antialias, or `linear` for OpenCV's."""
        return self.interpolation if self.antialias and self.fit not in ("pad", "top_left") else "linear"

    def by_plane(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation, in the input's order of channels."""
        order = ((2, 1, 0, 0) if self.channels == "BGR" else (0, 1, 2, 2))[: self.planes]
        return tuple(self.mean[i] for i in order), tuple(self.deviation[i] for i in order)

    def input_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, self.planes, *self.size) if self.layout == "NCHW" else (batch, *self.size, self.planes)

    def at(self, size: tuple[int, int]) -> Self:
        return self.model_copy(update={"size": size})

    def plain(self) -> Self:
        """The same, in the form that a source graph takes: NCHW in [0, 1], and RGB unless it has four planes."""
        channels = self.channels if self.planes == 4 else "RGB"
        return self.model_copy(update={"layout": "NCHW", "channels": channels, "divide_by": 255})

    def scaling(self) -> dict[str, Any]:
        """The fields that training fixed, which hold for any size and form of input."""
        return {
            name: getattr(self, name) for name in ("fit", "interpolation", "zoom", "antialias", "upsampling")
        }


def check_multiple(name: str, size: tuple[int, int], stride: int) -> None:
    for axis, side in zip(("height", "width"), size, strict=True):
        if side % stride:
            below = side - side % stride
            nearest = " or ".join(str(n) for n in (below, below + stride) if n)
            raise InputError(
                f"The {axis} {side} in {name} is not a multiple of the model's stride, {stride}. Use {nearest}."
            )
