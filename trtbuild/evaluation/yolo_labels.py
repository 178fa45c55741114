"""A YOLO label file: a line for each object, with a class and then a box, a polygon, or a box and keypoints."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtbuild.core.errors import InputError
from trtbuild.evaluation.dataset import Annotation, read_lines

_OVERHANG = 0.5  # a rotated box may reach well past the image's edge


@dataclass(frozen=True)
class LabelFormat:
    labels: Mapping[int, int]
    """For each of the dataset's classes."""
    rotated: bool
    keypoints: int

    def read(self, path: Path) -> list[Annotation]:
        rows: dict[tuple[float, ...], Annotation] = {}  # a repeated line is one object
        for number, line in read_lines(path):
            try:
                row = tuple(map(_number, line.partition("#")[0].split()))
                rows[row] = self._parse(row[0], row[1:])
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}.") from None
        return list(rows.values())

    def _parse(self, index: float, values: tuple[float, ...]) -> Annotation:
        if index not in self.labels:
            raise InputError(f"the class {index:g} is not a whole number from 0 to {len(self.labels) - 1}")
        if len(values) < 4:
            raise InputError(f"a class needs at least 4 numbers after it, and there are {len(values)}")
        if self.rotated and len(values) == 5:
            raise InputError("a rotated box is a class and four corners (x1 y1 ... x4 y4), with no angle")
        label = self.labels[int(index)]
        if len(values) <= 5:  # a last number that is left over, here and below, is a confidence
            return Annotation(label, _box(values))
        if self.keypoints:
            return Annotation(label, _box(values), keypoints=self._keypoints(values[4:]))
        polygon = np.reshape(_shares(values[: len(values) // 2 * 2]), (-1, 2))
        (left, top), (right, bottom) = polygon.min(axis=0), polygon.max(axis=0)
        return Annotation(label, (left, top, right, bottom), [polygon])

    def _keypoints(self, values: tuple[float, ...]) -> np.ndarray:
        count = self.keypoints
        each = next((each for each in (3, 2) if len(values) - count * each in (0, 1)), None)
        if each is None:
            raise InputError(
                f"{count} keypoints need {2 * count} or {3 * count} numbers after the box, not {len(values)}"
            )
        points = np.reshape(values[: count * each], (count, each))
        if each == 2:  # with no flag, a point that is not labelled is negative or at the origin
            points = np.column_stack([points, (points >= 0).all(axis=1) & points.any(axis=1)])
        _shares(tuple(points[points[:, 2] > 0, :2].ravel()))
        return points


def _number(word: str) -> float:
    try:
        if math.isfinite(value := float(word)):
            return value
    except ValueError:
        pass
    raise InputError(f"{word[:40]!r} is not a number. Write a line as `0 0.5 0.5 0.25 0.25`")


def _box(values: tuple[float, ...]) -> tuple[float, float, float, float]:
    x, y, width, height = _shares(values[:4])
    if min(width, height) < 0:
        raise InputError(f"the box has a negative side, {min(width, height):g}")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _shares(values: tuple[float, ...]) -> tuple[float, ...]:
    for value in values:
        if not -_OVERHANG <= value <= 1 + _OVERHANG:
            raise InputError(
                f"the coordinate {value:g} is outside 0 to 1. Divide pixels by the image's width and height"
            )
    return values
