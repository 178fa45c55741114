"""Boxes, masks, poses and captions on an image."""

import colorsys
import io
import itertools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import Pixels
from trtbuild.core.images.runs import Runs

_GOLDEN_RATIO = 0.618034  # steps of it keep neighbouring labels' hues far apart
_COCO_KEYPOINTS = 17
# COCO's skeleton as chains of keypoints: the face, the left side, the right side, and across the trunk.
_LIMBS: tuple[list[tuple[int, ...]], ...] = (
    [(5, 3, 1, 0, 2, 4, 6), (1, 2)],
    [(9, 7, 5, 11, 13, 15)],
    [(10, 8, 6, 12, 14, 16)],
    [(5, 6), (11, 12)],
)


def _colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.65, 1))


def check_size(image: Pixels, height: int, width: int, whose: str) -> None:
    if image.shape[:2] != (height, width):
        raise InputError(
            f"The image is {image.shape[1]}x{image.shape[0]}, and {whose} {width}x{height}. "
            "Give the image that was predicted."
        )


def tint(image: Pixels, masks: Runs, labels: Sequence[int]) -> Pixels:
    """Each masked pixel moves halfway to the mean colour of its masks. It is one pass, however many there are."""
    height, width = masks.height, masks.width
    check_size(image, height, width, "the masks are")
    if not labels:
        return image
    switches = np.concatenate(masks.switches)
    order = switches.argsort(kind="stable")
    paints = np.array([(*_colour(label), 1) for label in labels], np.int32)
    steps = paints.repeat([len(own) for own in masks.switches], axis=0)
    steps[1::2] *= -1
    totals = steps[order].cumsum(axis=0, dtype=np.int32)
    runs = np.zeros((len(totals) + 1, 4), np.uint8)  # RGB, and whether any mask is there
    runs[1:] = totals // totals[:, 3:].clip(1)
    lengths = np.diff(switches[order], prepend=0, append=height * width)
    overlay = cv2.transpose(runs.view(np.uint32).repeat(lengths).view(np.uint8).reshape(width, height, 4))
    blended = cv2.addWeighted(image, 0.5, cv2.cvtColor(overlay, cv2.COLOR_RGBA2RGB), 0.5, 0)
    return np.asarray(cv2.copyTo(blended, cv2.extractChannel(overlay, 3), image.copy()), np.uint8)


def tint_map(image: Pixels, values: NDArray[Any], span: tuple[float, float] | None) -> Pixels:
    """Halfway to each label's colour, or with a `span`, most of the way to a colour from blue at its low end to red."""
    check_size(image, values.shape[0], values.shape[1], "the map is")
    if span:
        levels = np.nan_to_num((values - span[0]) * (255 / (span[1] - span[0] or 1))).clip(0, 255)
        colours, share = cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1], 0.8
    else:
        colours, share = np.array([*map(_colour, range(int(values.max()) + 1))], np.uint8)[values], 0.5
    return np.asarray(cv2.addWeighted(image, 1 - share, colours, share, 0), np.uint8)


class Sketch:
    """A copy of an image, and a pen whose size suits it."""

    def __init__(self, image: Pixels) -> None:
        self._image = Image.fromarray(image)
        self._pen = ImageDraw.Draw(self._image)
        self._thickness = max(2, round(max(self._image.size) / 400))
        self._font = ImageFont.load_default(size=7 * self._thickness)
        self._line_height = 9 * self._thickness

    def image(self) -> Pixels:
        return np.array(self._image)

    def box(self, box: NDArray[Any], caption: str, label: int) -> None:
        left, top, right, bottom = np.sort(box.reshape(2, 2), axis=0).ravel().tolist()
        self._pen.rectangle((left, top, right, bottom), outline=_colour(label), width=self._thickness)
        self._caption(left, top - self._line_height, caption, label)

    def turned_box(self, corners: NDArray[Any], caption: str, label: int) -> None:
        points = corners.tolist()
        self._pen.line(points + points[:2], _colour(label), self._thickness, joint="curve")
        left, top = min(points, key=lambda point: point[1])
        self._caption(left, top - self._line_height, caption, label)

    def pose(self, keypoints: NDArray[Any], is_visible: NDArray[Any]) -> None:
        shown = {index: (x, y) for index, (x, y) in enumerate(keypoints.tolist()) if is_visible[index]}
        for part, chains in enumerate(_LIMBS if len(keypoints) == _COCO_KEYPOINTS else ()):
            for start, end in (bone for chain in chains for bone in itertools.pairwise(chain)):
                if start in shown and end in shown:
                    self._pen.line([shown[start], shown[end]], _colour(part + 1), self._thickness)
        for point in shown.values():
            self._pen.circle(point, 1.5 * self._thickness, "white", "black", self._thickness // 2)

    def legend(self, row: int, caption: str, label: int) -> None:
        self._caption(0, row * self._line_height, caption, label)

    def _caption(self, left: float, top: float, caption: str, label: int) -> None:
        text = " ".join(caption.split())[-80:]
        width = self._pen.textlength(text, self._font) + 2 * self._thickness
        left, top = max(0, min(left, self._image.width - width)), max(0, top)
        self._pen.rectangle((left, top, left + width, top + self._line_height), fill=_colour(label))
        self._pen.text((left + self._thickness, top), text, fill="black", font=self._font)


def encode_jpeg(image: Pixels, comment: str = "") -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=90, comment=comment)
    return encoded.getvalue()
