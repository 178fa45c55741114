"""Box arithmetic, on rows of x1, y1, x2, y2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def boxes_around(corners: NDArray[Any]) -> NDArray[Any]:
    """The upright box around each polygon of [n, points, 2]."""
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def pairwise_overlap(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """[len(a), len(b)]: the area that each pair shares."""
    return _overlap(a[:, None], b)


def pairwise_iou(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """[len(a), len(b)]."""
    return paired_iou(a[:, None], b)


def paired_iou(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Of each box with its counterpart, after broadcasting. Two boxes with no area have an IoU of 0."""
    overlap = _overlap(a, b)
    return np.asarray(overlap / np.maximum(_area(a) + _area(b) - overlap, 1e-12))


def gaussian_iou(
    a: NDArray[Any], a_angles: NDArray[Any], b: NDArray[Any], b_angles: NDArray[Any]
) -> NDArray[Any]:
    """[len(a), len(b)] for turned boxes: 1 less the Hellinger distance of their Gaussians (ProbIoU)."""
    return paired_gaussian_iou(a[:, None], a_angles[:, None], b[None], b_angles[None])


def paired_gaussian_iou(
    a: NDArray[Any], a_angles: NDArray[Any], b: NDArray[Any], b_angles: NDArray[Any]
) -> NDArray[Any]:
    """Of each turned box with its counterpart, after broadcasting."""
    (a_centres, a_shapes), (b_centres, b_shapes) = _gaussians(a, a_angles), _gaussians(b, b_angles)
    x, y = a_centres - b_centres
    xx, xy, yy = (a_shapes + b_shapes) / 2
    determinant = np.maximum(xx * yy - xy**2, 1e-12)
    distance = np.maximum(yy * x**2 - 2 * xy * x * y + xx * y**2, 0) / (8 * determinant)
    likeness = np.exp(-distance) * np.sqrt(np.abs(_area(a) / 12 * (_area(b) / 12)) / determinant)
    iou: NDArray[Any] = 1 - np.sqrt(1 - np.minimum(likeness, 1))
    return iou


def _area(boxes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]))


def _overlap(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    across, down = (
        (np.minimum(a[..., axis + 2], b[..., axis + 2]) - np.maximum(a[..., axis], b[..., axis])).clip(0)
        for axis in (0, 1)
    )
    return np.asarray(across * down)


def _gaussians(boxes: NDArray[Any], angles: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The means [2, ...] and covariances (xx, xy, yy) [3, ...] of points spread evenly over each box."""
    low, high = np.split(np.moveaxis(boxes.astype(np.float64), -1, 0), 2)
    along, across = (high - low) ** 2 / 12
    cos, sin = np.cos(angles, dtype=float), np.sin(angles, dtype=float)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return (low + high) / 2, np.array([xx, (along - across) * cos * sin, yy])
