"""Box arithmetic, on rows of x1, y1, x2, y2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def boxes_around(corners: NDArray[Any]) -> NDArray[Any]:
    """The upright box around each polygon of [n, points, 2]."""
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def pairwise_overlap(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """[len(a), len(b)]: the area that each pair shares."""
    across, down = (
        (np.minimum(a[:, None, axis + 2], b[:, axis + 2]) - np.maximum(a[:, None, axis], b[:, axis])).clip(0)
        for axis in (0, 1)
    )
    return np.asarray(across * down)


def pairwise_iou(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """[len(a), len(b)]. Two boxes with no area have an IoU of 0."""
    overlap = pairwise_overlap(a, b)
    union = (a[:, 2:] - a[:, :2]).prod(axis=1)[:, None] + (b[:, 2:] - b[:, :2]).prod(axis=1) - overlap
    iou: NDArray[Any] = overlap / np.maximum(union, 1e-12)
    return iou


def gaussian_iou(
    a: NDArray[Any], a_angles: NDArray[Any], b: NDArray[Any], b_angles: NDArray[Any]
) -> NDArray[Any]:
    """[len(a), len(b)] for turned boxes: 1 less the Hellinger distance of their Gaussians (ProbIoU)."""
    (a_centres, a_shapes), (b_centres, b_shapes) = _gaussians(a, a_angles), _gaussians(b, b_angles)
    x, y = a_centres[..., None] - b_centres[:, None]
    xx, xy, yy = (a_shapes[..., None] + b_shapes[:, None]) / 2
    a_area, b_area = (np.abs((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) / 12 for boxes in (a, b))
    determinant = np.maximum(xx * yy - xy**2, 1e-12)
    distance = np.maximum(yy * x**2 - 2 * xy * x * y + xx * y**2, 0) / (8 * determinant)
    likeness = np.exp(-distance) * np.sqrt(a_area[:, None] * b_area / determinant)
    iou: NDArray[Any] = 1 - np.sqrt(1 - np.minimum(likeness, 1))
    return iou


def _gaussians(boxes: NDArray[Any], angles: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The means [2, n] and covariances (xx, xy, yy) [3, n] of points spread evenly over each box."""
    low, high = boxes.astype(np.float64).T.reshape(2, 2, -1)
    along, across = (high - low) ** 2 / 12
    cos, sin = np.cos(angles, dtype=float), np.sin(angles, dtype=float)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return (low + high) / 2, np.array([xx, (along - across) * cos * sin, yy])
