"""The detection ops, written the plain way and sharing nothing with their lowering, which they check."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trtbuild.core.images.boxes import gaussian_iou, pairwise_iou

_EFFICIENT_NMS_CANDIDATES = 5000


def _decoded(
    box_logits: Tensor, anchors: Tensor, extras: Sequence[Tensor], extra: str | None, direct: bool
) -> list[Tensor]:
    """Boxes, then the extra if there is one."""
    centres, strides = anchors[:, :2], anchors[:, 2:]
    if box_logits.shape[-1] > 4:
        shares = torch.unflatten(box_logits, -1, (4, -1)).softmax(-1)
        box_logits = shares @ torch.arange(shares.shape[-1], dtype=torch.float32)
    before, after = torch.split(box_logits * strides, 2, -1)
    if extra == "angles":
        angles = extras[0] if direct else (extras[0].sigmoid() - 0.25) * torch.pi
        offsets = torch.view_as_complex(((after - before) / 2).contiguous()) * torch.exp(1j * angles)
        centres, half = centres + torch.view_as_real(offsets), (before + after) / 2
        return [torch.cat([centres - half, centres + half], -1), angles]
    if extra == "keypoints":
        offsets = extras[0][..., :2] if direct else 2 * extras[0][..., :2] - 0.5
        points = centres[:, None] + offsets * strides[:, None]
        extras = [torch.cat([points, extras[0][..., 2:].sigmoid()], -1)]
    return [torch.cat([centres - before, centres + after], -1), *extras]


def decode(*head: Tensor, extra: str | None, direct: bool, end_to_end: bool, decoded: bool) -> list[Tensor]:
    if decoded:
        return list(head)
    box_logits, class_logits, anchors, *extra_logits = head
    boxes, *extras = _decoded(box_logits, anchors, extra_logits, extra, direct)
    return [boxes, class_logits.sigmoid(), *extras]


def _greedy(boxes: Tensor, labels: Tensor, iou: float, max_det: int, agnostic: bool) -> list[int]:
    """Walk the boxes best first, keeping each that no kept box overlaps above `iou`."""
    corners, classes = boxes.numpy(), labels.numpy()
    alive = np.ones(len(corners), bool)
    kept: list[int] = []
    for index in range(len(corners)):
        if alive[index] and len(kept) < max_det:
            kept.append(index)
            overlaps = pairwise_iou(corners[index : index + 1], corners)[0] > iou
            alive &= ~(overlaps & (agnostic | (classes == classes[index])))
    return kept


def _unrivalled(boxes: Tensor, angles: Tensor, labels: Tensor, iou: float, agnostic: bool) -> list[int]:
    """The turned boxes that no better one overlaps above `iou`, kept or not, as Ultralytics has it."""
    beaten = np.zeros(len(boxes), bool)
    groups = np.zeros(len(boxes)) if agnostic else labels.numpy()
    for group in np.unique(groups):
        own = boxes.numpy()[groups == group], angles.numpy()[groups == group]
        beaten[groups == group] = np.triu(gaussian_iou(*own, *own) > iou, 1).any(axis=0)
    return np.flatnonzero(~beaten).tolist()


def _padded_outputs(images: Sequence[Sequence[Tensor]], max_det: int) -> list[Tensor]:
    outputs = [torch.zeros(len(images), max_det, *column.shape[1:]) for column in images[0]]
    for index, columns in enumerate(images):
        for output, column in zip(outputs, columns, strict=True):
            output[index, : len(column)] = column
    return [torch.tensor([[len(columns[0])] for columns in images]), *outputs]


def detect(
    *head: Tensor,
    conf: float,
    iou: float,
    max_det: int,
    max_candidates: int,
    agnostic: bool,
    multi_label: bool,
    extra: str | None = None,
    direct: bool = False,
    decoded: bool = False,
) -> list[Tensor]:
    if decoded:  # corners are distances from an anchor at the origin, with a stride of 1
        origins = torch.tensor([0.0, 0, 1]).expand(head[0].shape[1], 3)
        head = head[0] * torch.tensor([-1, -1, 1, 1]), head[1].logit(), origins
    box_logits, class_logits, anchors, *extra_logits = head
    images = []
    for sides, logits, *extras in zip(box_logits, class_logits, *extra_logits, strict=True):
        (rows,) = torch.where(logits.amax(1).sigmoid() > conf)
        if multi_label:
            picked, labels = torch.where(logits[rows].sigmoid() > conf)
            rows = rows[picked]
        else:
            labels = logits[rows].argmax(1)
        order = logits[rows, labels].argsort(descending=True, stable=True)[:max_candidates]
        rows, labels = rows[order], labels[order]
        boxes, *extras = _decoded(sides[rows], anchors[rows], [x[rows] for x in extras], extra, direct)
        if iou >= 1:
            kept = list(range(len(boxes)))
        elif extra == "angles":
            kept = _unrivalled(boxes, extras[0], labels, iou, agnostic)
        else:
            kept = _greedy(boxes, labels, iou, max_det, agnostic)
        images.append([x[kept[:max_det]] for x in (boxes, logits[rows, labels].sigmoid(), labels, *extras)])
    return _padded_outputs(images, max_det)


def efficient_nms(
    boxes: Tensor, scores: Tensor, *, conf: float, iou: float, max_det: int, agnostic: bool
) -> list[Tensor]:
    """The plugin's documented behaviour."""
    just_below = float(np.nextafter(np.float32(iou), np.float32(-1)))
    images = []
    for corners, table in zip(boxes, scores, strict=True):
        rows, labels = torch.where(table >= conf)
        order = table[rows, labels].argsort(descending=True, stable=True)[:_EFFICIENT_NMS_CANDIDATES]
        rows, labels = rows[order], labels[order]
        kept = _greedy(corners[rows], labels, just_below, max_det, agnostic)
        images.append((corners[rows][kept], table[rows, labels][kept], labels[kept]))
    return _padded_outputs(images, max_det)
