"""What a model says of itself, or its user says of it: its kind of head, its classes, and how it takes images."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, field_validator

from trtbuild.core.heads import HEAD_FORMATS
from trtbuild.core.heads.format import HeadFormat

METADATA_KEY = "trtbuild"
"""Under this, an ONNX model that was exported here holds its `Description`, as JSON."""


class Description(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: str
    """A key of `HEAD_FORMATS`."""
    preparation: dict[str, Any] | None = None
    """Fields of `Preprocess`, if they are known."""
    names: tuple[str, ...] | None = None
    size: tuple[PositiveInt, PositiveInt] | None = None
    stride: PositiveInt = 1
    extra: Literal["mask_coefficients", "keypoints", "angles"] | None = None
    points: tuple[PositiveInt, ...] = ()
    """The shape of a box's keypoints."""
    corners: bool = False
    """A YOLO head's boxes, which are otherwise centres and sizes."""
    sigmoid: bool = False
    """A classifier's classes do not exclude each other."""
    thresholds: dict[str, Any] = {}
    """Build options, as defaults."""
    rect: bool = False
    """Where its height and width are open, its own tool pads only to the stride."""
    canvas: tuple[PositiveInt, PositiveInt] | None = None
    """It pads its input to this size itself, and so takes none larger."""
    family: str | None = None
    assumptions: tuple[str, ...] = ()

    @field_validator("kind")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if kind not in HEAD_FORMATS:
            raise ValueError(f"{kind!r:.80} is not a head format")
        return kind

    @property
    def format(self) -> HeadFormat:
        return HEAD_FORMATS[self.kind]
