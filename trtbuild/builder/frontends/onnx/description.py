"""What a model says of itself, or its user says of it: its kind of head, its classes, and how it takes images."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from trtbuild.core.bundle.adapter import Kind

METADATA_KEY = "trtbuild"
"""Under this, an ONNX model that was exported here holds its `Description`, as JSON."""
IMAGENET = {"mean": (0.485, 0.456, 0.406), "deviation": (0.229, 0.224, 0.225)}
USUAL_PREPARATION: dict[str, dict[str, Any]] = {
    "classifier": {"fit": "crop", "zoom": (256 / 224, 256 / 224), **IMAGENET},
    "yolo": {"fit": "pad"},
    "yolov5": {"fit": "pad"},
    "yolox": {"fit": "pad", "channels": "BGR", "divide_by": 1},
    "detr": {"fit": "stretch", **IMAGENET},
    "rtdetr": {"fit": "stretch"},
}


class Description(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: Kind
    preparation: dict[str, Any] | None = None
    """Fields of `Letterbox`, if they are known."""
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
    family: str | None = None
    assumptions: tuple[str, ...] = ()
