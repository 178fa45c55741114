"""What a classifier's own `transforms` do to an image. A step that cannot be followed is refused."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.architectures.module import Step
from trtbuild.core.bundle.notation import parse_size
from trtbuild.core.bundle.preprocess import MAX_ZOOM, Interpolation
from trtbuild.core.errors import InputError

_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers


@dataclass
class Transform:
    size: tuple[int, int] | None = None
    """Of the input that it makes."""
    scaling: dict[str, Any] = field(default_factory=dict)
    """Fields of `Preprocess`."""
    normalisation: tuple[NDArray[np.float32], NDArray[np.float32]] | None = None
    """The mean and the deviation, each [3, 1, 1]."""


def follow(steps: Sequence[Step]) -> Transform:
    """With no steps, or none that scales the image, the defaults apply."""
    reader = _Reader()
    for step in steps:
        try:
            reader.take(step)
        except InputError as error:
            raise _refusal(f"{step.name[:200]}, {error}") from None
    if steps and not reader.in_unit_range:
        raise _refusal("no ToTensor")
    if reader.resized and not reader.transform.size:
        raise _refusal("a Resize of the shorter side with no CenterCrop, so the input has no one shape")
    return reader.transform


def _refusal(what: str) -> InputError:
    return InputError(
        f"The classifier's transforms cannot be followed: they have {what}. Save the checkpoint with "
        "`model.transforms` made of torchvision's Resize, CenterCrop, ToTensor and Normalize."
    )


class _Reader:
    def __init__(self) -> None:
        self.transform = Transform()
        self.resized: tuple[int, int] | None = None
        self.is_tensor = self.in_unit_range = self.is_cropped = False

    def take(self, step: Step) -> None:
        settings = step.settings
        match step.name.partition(".")[0], step.name.rpartition(".")[2]:
            case "torchvision", "Resize" if not self.resized:
                self._resize(settings)
            case "torchvision", "CenterCrop" if self.resized and not self.is_cropped:
                self._crop(self.resized, parse_size(settings.get("size")))
            case "ultralytics", "CenterCrop" if not self.resized:  # before 8.1: cut, then scale with OpenCV
                self.resized = parse_size([settings.get("h"), settings.get("w")])
                self.transform.scaling = {"fit": "crop", "antialias": False}
                self._crop(self.resized, self.resized)
            case ("torchvision" | "ultralytics", "ToTensor") | ("torchvision", "ConvertImageDtype"):
                self.is_tensor = self.in_unit_range = True
            case "torchvision", "ToDtype" if settings.get("scale") or self.in_unit_range:
                self.in_unit_range = True
            case "torchvision", "ToImage" | "PILToTensor":
                self.is_tensor = True
            case "torchvision", "Normalize" if self.in_unit_range and not self.transform.normalisation:
                self._normalise(settings.get("mean"), settings.get("std"))
            case ("torchvision", "RGB" | "ToPureTensor") | ("torch", "Identity"):
                pass
            case "torchvision", "Resize" | "CenterCrop" | "Normalize" | "ToDtype":
                raise InputError("which is repeated or out of order")
            case _:
                raise InputError("which is not supported")

    def _resize(self, settings: dict[str, Any]) -> None:
        size, given = settings.get("size"), settings.get("interpolation", "bilinear")
        method = _PILLOW_FILTERS[given] if isinstance(given, int) and 0 <= given < 6 else str(given).lower()
        method = method.replace("_", "-").replace("nearest-exact", "nearest")  # the same, in Pillow
        if method not in get_args(Interpolation):
            raise InputError(f"with the interpolation {given!r:.80}")
        if settings.get("max_size"):
            raise InputError("with max_size")
        if self.is_tensor and (method != "bilinear" or settings.get("antialias") not in (True,)):
            raise InputError("which scales a tensor, and not by antialiased bilinear filtering")
        self.resized = parse_size(size)
        stretches = isinstance(size, list | tuple) and len(size) == 2
        self.transform.scaling = {"fit": "stretch" if stretches else "crop", "interpolation": method}
        self.transform.size = self.resized if stretches else None

    def _crop(self, resized: tuple[int, int], size: tuple[int, int]) -> None:
        zoom = (resized[0] / size[0], resized[1] / size[1])
        if min(zoom) < 1 or max(zoom) > MAX_ZOOM:
            raise InputError(f"which takes {size[0]}x{size[1]} from {resized[0]}x{resized[1]}")
        if self.transform.scaling["fit"] == "crop" and size[0] != size[1]:
            raise InputError("which is not square and follows no Resize to a height and a width")
        self.transform.size, self.is_cropped = size, True
        self.transform.scaling["zoom"] = zoom

    def _normalise(self, *given: Any) -> None:
        problem = InputError(f"with {given!r:.200}, which is not a mean and a deviation")
        try:
            with np.errstate(over="ignore"):
                mean, deviation = (np.broadcast_to(np.array(x, np.float32), 3)[:, None, None] for x in given)
        except (TypeError, ValueError, OverflowError):
            raise problem from None
        if not (np.isfinite([mean, deviation]).all() and (deviation > 0).all()):
            raise problem
        self.transform.normalisation = mean, deviation
