"""What the selection kernels do, in numpy. Like them, it decodes a chunk at a time and stops at `max_det`."""

from collections.abc import Sequence

import numpy as np

from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.images.boxes import gaussian_iou
from trtbuild.core.tasks.task import Array, Outputs
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.selection.rows import Selected, kernel_thresholds
from trtbuild_plugins.selection import MOST_CANDIDATES, Head

_CHUNK = 256


def select(
    head: Head, outputs: Outputs, thresholds: Sequence[Thresholds], most: int = MOST_CANDIDATES
) -> list[Selected]:
    """For each image of a head plan's `outputs`. A head that gives corners needs no anchors."""
    boxes, scores, grid, extras = map(outputs.get, HEAD_TENSORS)
    assert boxes is not None
    assert scores is not None
    selected = []
    for image, wanted in enumerate(thresholds):
        anchors, labels, found = _candidates(head, scores[image], wanted, most)
        chunks, kept = [np.empty((0, head.columns), np.float32)], 0
        rivals: list[Array] = []
        for first in range(0, len(anchors), _CHUNK):
            own, classes = anchors[first : first + _CHUNK], labels[first : first + _CHUNK]
            rows = np.empty((len(own), head.columns), np.float32)
            rows[:, 4], rows[:, 5] = scores[image, own, classes], classes
            if extras is not None:
                rows[:, 6:] = extras[image, own].reshape(len(own), -1)
            _decode(head, rows, boxes[image, own].astype(np.float32), None if grid is None else grid[own])
            chunks.append(rows if wanted.iou >= 1 else _survivors(head, rows, rivals, wanted))
            if (kept := kept + len(chunks[-1])) >= wanted.max_det:
                break
            # Ultralytics lets a suppressed rotated box suppress others.
            rivals = [*rivals, rows] if head.rotated else [np.concatenate(chunks)]
        others = {name: y[image] for name, y in outputs.items() if name not in HEAD_TENSORS}
        selected.append(Selected(np.concatenate(chunks)[: wanted.max_det], found, others))
    return selected


def decode_all(head: Head, outputs: Outputs) -> tuple[Array, Array, Array]:
    """Every anchor's corners, probabilities and extras, each as [batch, anchors, columns]."""
    boxes, scores, grid, extras = map(outputs.get, HEAD_TENSORS)
    assert boxes is not None
    assert scores is not None
    rows = np.zeros((*scores.shape[:2], head.columns), np.float32)
    if extras is not None:
        rows[..., 6:] = extras.reshape(*scores.shape[:2], -1)
    for own, sides in zip(rows, boxes, strict=True):
        _decode(head, own, sides.astype(np.float32), grid)
    scores = scores.astype(np.float32, copy=False)
    return rows[..., :4], _sigmoid(scores) if head.logits else scores, rows[..., 6:]


def _candidates(head: Head, scores: Array, wanted: Thresholds, most: int) -> tuple[Array, Array, int]:
    """The anchors and labels of the best `most`, in order, and how many there were."""
    scores, threshold = np.asarray(scores, np.float32), kernel_thresholds(head, wanted).view(np.float32)[0]
    entries = np.flatnonzero(scores > threshold)
    if not wanted.multi_label:
        anchors = entries // head.classes
        anchors = anchors[np.diff(anchors, prepend=-1) > 0]
        entries = anchors * head.classes + np.fmax(scores[anchors], -np.inf).argmax(axis=1)  # fmax drops NaN
    if wanted.labels is not None:
        entries = entries[np.isin(entries % head.classes, wanted.labels)]
    found, ranks = len(entries), -scores.reshape(-1)[entries]
    if found > most:
        best = ranks <= np.partition(ranks, most - 1)[most - 1]
        entries, ranks = entries[best], ranks[best]
    anchors, labels = np.divmod(entries[np.argsort(ranks, kind="stable")[:most]], head.classes)
    return anchors, labels, found


def _sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def _decode(head: Head, rows: Array, sides: Array, cells: Array | None) -> None:
    """Fill in the corners of `rows`, and turn their scores and extras from what the head gave."""
    if head.logits:
        rows[:, 4] = _sigmoid(rows[:, 4])
    if head.rotated and not head.direct:
        rows[:, -1] = (_sigmoid(rows[:, -1]) - 0.25) * np.pi
    if not head.bins:
        rows[:, :4] = sides
        return
    assert cells is not None
    centres, strides = cells[:, None, :2], cells[:, None, 2:]
    if head.bins > 1:
        sides = sides.reshape(-1, 4, head.bins)
        shares = np.exp(sides - sides.max(axis=2, keepdims=True))
        sides = (shares * np.arange(head.bins, dtype=np.float32)).sum(axis=2) / shares.sum(axis=2)
    offsets = sides.reshape(-1, 2, 2) * np.array([[-1], [1]], np.float32)
    if head.rotated:  # about the anchor, which also moves the box's centre
        (x, y), cos, sin = offsets.mean(axis=1).T, np.cos(rows[:, -1]), np.sin(rows[:, -1])
        offsets += np.stack([x * cos - y * sin - x, x * sin + y * cos - y], axis=1)[:, None]
    rows[:, :4] = (centres + offsets * strides).reshape(-1, 4)
    if head.point:
        points = rows[:, 6:].reshape(len(rows), -1, head.point)
        places = centres + (points[..., :2] if head.direct else 2 * points[..., :2] - 0.5) * strides
        rows[:, 6:] = np.dstack([places, _sigmoid(points[..., 2:])]).reshape(len(rows), -1)


def _iou(p: Array, q: Array) -> Array:
    """Corners come first, so that numpy works on long rows."""
    width, height = ((np.minimum(p[i + 2], q[i + 2]) - np.maximum(p[i], q[i])).clip(0) for i in (0, 1))
    shared, (p_area, q_area) = width * height, ((x[2] - x[0]) * (x[3] - x[1]) for x in (p, q))
    return np.asarray(shared / np.maximum(p_area + q_area - shared, 1e-12))


def _survivors(head: Head, rows: Array, rivals: Sequence[Array], wanted: Thresholds) -> Array:
    def clashes(these: Array, those: Array) -> Array:
        if head.rotated:
            overlaps = gaussian_iou(these[:, :4], these[:, -1], those[:, :4], those[:, -1])
        else:
            overlaps = _iou(these.T[..., None], np.ascontiguousarray(those[:, :4].T))
        return np.asarray(
            (overlaps > np.float32(wanted.iou)) & (wanted.agnostic | (these[:, 5:6] == those[:, 5]))
        )

    if head.rotated:
        rows = rows[~np.triu(clashes(rows, rows), 1).any(axis=0)]
    for earlier in rivals:
        rows = rows[~clashes(earlier, rows).any(axis=0)]
    if head.rotated:
        return rows
    beats, alive = np.triu(clashes(rows, rows), 1), np.ones(len(rows), bool)
    for row in np.flatnonzero(beats.any(axis=1)):
        if alive[row]:
            alive[beats[row]] = False
    return rows[alive]
