"""Where an ONNX detector's own outputs keep their boxes and scores, as a bundle's manifest records it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Adapter(BaseModel):
    """The layout that a `DetectorFormat` recognised.

    A row is a box, the objectness if it has one, the classes' scores, and then any extra.
    """

    model_config = ConfigDict(frozen=True)

    output: str
    classes: int
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    """What makes probabilities of the scores. A softmax has a last class that means no object."""
    box_output: str | None = None
    """The boxes, if the rows hold only scores."""
    prototypes: str | None = None
    transposed: bool = False
    """The output is [batch, columns, rows]."""
    corners: bool = False
    """Otherwise a box is its centre, width and height."""
    relative: bool = False
    """Boxes are shares of the input's size, not pixels."""
    strides: tuple[int, ...] = ()
    """YOLOX's levels, if a box is still an offset from its cell and the logarithm of its size, in strides."""
    objectness: bool = False
    ranked: bool = False
    """The model has chosen its best rows, and each has one score and a label in place of the classes' scores."""

    @property
    def score_columns(self) -> int:
        """How many columns lie between a row's box and its extra."""
        return 2 if self.ranked else self.objectness + self.classes + (self.activation == "softmax")
