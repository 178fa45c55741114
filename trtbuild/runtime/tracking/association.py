"""Which boxes overlap, and the best way to pair them. No step holds a number for every two boxes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.images.boxes import paired_gaussian_iou, paired_iou

Indices = NDArray[np.intp]
_COMPARED_AT_ONCE = 1 << 20


def overlapping(a: NDArray[Any], b: NDArray[Any], *, turned: bool) -> tuple[Indices, Indices, NDArray[Any]]:
    """The rows of the poses in `a` and in `b` that touch, and each pair's IoU."""
    left, top, right, bottom = _bounds(b).T.copy()
    found, bounds, step = [np.empty(0, np.intp)], _bounds(a), _COMPARED_AT_ONCE // max(len(b), 1) + 1
    for start in range(0, len(a), step):
        x1, y1, x2, y2 = bounds[start : start + step].T[..., None]
        found.append(start * len(b) + np.flatnonzero((x1 < right) & (x2 > left) & (y1 < bottom) & (y2 > top)))
    rows, others = np.divmod(np.concatenate(found), len(b))
    these, those = _boxes(a)[rows], _boxes(b)[others]
    iou = paired_gaussian_iou(these, a[rows, 4], those, b[others, 4]) if turned else paired_iou(these, those)
    return rows, others, iou


def best_pairs(rows: Indices, others: Indices, gains: NDArray[Any]) -> tuple[Indices, Indices]:
    """Of these pairs, those with the most gain in all that use nothing twice. Gains are between 0 and 1."""
    import lap

    (own, rows), (other, others) = (np.unique(x, return_inverse=True) for x in (rows, others))
    if len(own) == len(other) == len(gains):
        return own[rows], other[others]
    # The solver pairs everything, so each side gets stand-ins for the other's members. One that stays alone takes
    # its own stand-in, and the stand-ins of a pair take each other.
    n, m = len(own), len(other)
    sources = np.concatenate([rows, np.arange(n + m), n + others])
    targets = np.concatenate([others, m + np.arange(n), np.arange(m), m + rows])
    costs = np.concatenate([1 - gains, np.ones(n + m + len(gains))])
    order = np.argsort(sources * (n + m) + targets)
    starts = np.searchsorted(sources[order], np.arange(n + m + 1))
    chosen = lap.lapmod(n + m, costs[order], starts, targets[order], return_cost=False)[0][:n]
    return own[chosen < m], other[chosen[chosen < m]]


def _boxes(poses: NDArray[Any]) -> NDArray[Any]:
    return np.hstack([poses[:, :2] - poses[:, 2:4] / 2, poses[:, :2] + poses[:, 2:4] / 2])


def _bounds(poses: NDArray[Any]) -> NDArray[np.float32]:
    """The upright box around each."""
    cos, sin = np.abs(np.cos(poses[:, 4:])), np.abs(np.sin(poses[:, 4:]))
    return _boxes(np.hstack([poses[:, :2], cos * poses[:, 2:4] + sin * poses[:, [3, 2]]])).astype(np.float32)
