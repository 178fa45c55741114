"""Merge the results of an image's tiles into one. A piece is what one tile saw of an object."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from trtbuild.core.images.boxes import boxes_around, gaussian_iou, pairwise_overlap
from trtbuild.core.images.image import Window
from trtbuild.core.images.polygons import convex_overlap
from trtbuild.core.images.runs import Runs
from trtbuild.core.images.tiles import Tiling
from trtbuild.core.tasks.fields import Array, Column
from trtbuild.core.tasks.matching import Pieces
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.thresholds import Thresholds

MOST_MERGED = 30_000
_TOO_MANY = f"The tiles gave over {MOST_MERGED:,} detections, and only that many were merged. Raise conf."
_DOUBT = 0.5  # for the score of what ends at a border, where the next tile saw nothing
_SLACK = 0.1  # tiles disagree by up to this share of an object about where it ends
_INSIDE = 0.7  # the share of a cut object that a larger one must cover to stand for it
_BLOCK = 128
_MATCHED_BY = ("boxes", "scores", "labels", "angles")  # every other column merges itself


def without_prototypes(part: Result) -> Result:
    """Trace a tile's masks now: the prototypes of all of an image's tiles would take hundreds of megabytes."""
    masks = part._masks
    return part if masks is None else replace(part, _masks=Runs(masks.switches, masks.height, masks.width))


def merged(parts: Sequence[Result], windows: Sequence[Window], tiling: Tiling, wanted: Thresholds) -> Result:
    """The image's result. The first window is the whole image, and gives the fields that are not per row."""
    if len(parts) == 1:
        return parts[0]
    every, owners, indices = _in_one_result(parts, windows)
    if not len(every):
        return replace(parts[0], notes=every.notes)
    kinds = np.zeros_like(every.labels) if wanted.agnostic else every.labels
    pieces = Pieces(windows, every, owners, indices, kinds)
    is_cut, members = pieces.cut_sides.any(axis=1), pieces.objects()
    scores = every.scores.tolist()
    # An uncut piece gives the shape, from a tile if it can, which is finer. Failing one, all give it together.
    members = [
        sorted(rows, key=lambda row: (is_cut[row], owners[row] == 0, -scores[row])) for rows in members
    ]
    leads = np.array([rows[0] for rows in members])
    best = [max(rows, key=scores.__getitem__) for rows in members]
    found = replace(every[leads], scores=every.scores[best], labels=every.labels[best])
    for index in np.flatnonzero(is_cut[leads]).tolist():
        own = members[index]
        _join(found, index, every[own], pieces.boxes[own], pieces.cut_sides[own])
    order = np.argsort(-found.scores, kind="stable")
    order = order[found.scores[order] > wanted.conf] if wanted.conf else order
    order = order[_distinct(found[order], kinds[leads[order]], is_cut[leads[order]], wanted.iou)]
    order = order[: tiling.max_det]
    objects = [members[index] if is_cut[leads[index]] else members[index][:1] for index in order]
    others = {
        x.name: x.merged([getattr(part, x.name) for part in parts], pieces, objects)
        for x in _other_columns(parts[0])
    }
    return replace(found[order], **others)


def _other_columns(part: Result) -> list[Column]:
    return [x for x in part._columns() if not x.derived and x.name not in _MATCHED_BY]


def _in_one_result(parts: Sequence[Result], windows: Sequence[Window]) -> tuple[Result, Array, Array]:
    """The best rows' boxes in the image's pixels, with each one's tile and its index among all tiles' rows."""
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    fields: dict[str, Any] = {x.name: None for x in _other_columns(parts[0])}
    for name in _MATCHED_BY:
        if getattr(parts[0], name) is not None:
            fields[name] = np.concatenate([getattr(part, name) for part in parts])
    fields["boxes"] += np.tile(np.array(windows, np.float32)[owners, :2], 2)
    notes = [x for part in parts for x in part.notes] + [_TOO_MANY] * (len(owners) > MOST_MERGED)
    kept = np.sort(np.argsort(-fields["scores"], kind="stable")[:MOST_MERGED])
    return replace(parts[0], notes=tuple(dict.fromkeys(notes)), **fields)[kept], owners[kept], kept


def _join(found: Result, row: int, pieces: Result, boxes: Array, cut_sides: Array) -> None:
    """Make one row of `found` span its pieces, whose upright boxes these are."""
    around = np.append(boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0))
    is_outermost = np.abs(boxes - around) <= _SLACK * np.tile(around[2:] - around[:2], 2)
    if not (is_outermost & ~cut_sides).any(axis=0).all():
        found.scores[row] *= _DOUBT
    if len(pieces) == 1:
        return
    if found.angles is None or pieces.corners is None:
        found.boxes[row] = around
    else:
        centre, sides, degrees = cv2.minAreaRect(pieces.corners.reshape(-1, 2))
        found.boxes[row] = np.tile(centre, 2) + np.outer((-0.5, 0.5), sides).ravel()
        found.angles[row] = np.radians(degrees)


def _distinct(found: Result, kinds: Array, is_cut: Array, iou: float) -> Array:
    """Which rows to keep, given best first. NMS runs across the tiles, and a cut piece inside a larger object goes."""
    corners, kept = found.corners, np.ones(len(found), bool)
    boxes = found.boxes if corners is None else boxes_around(corners)
    areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(axis=1)
    worse: dict[int, Array] = {}
    for rows, others in _neighbours(boxes, kinds):
        shared = pairwise_overlap(boxes[rows], boxes[others])
        own = (boxes[rows, 2:] - boxes[rows, :2]).prod(axis=1)[:, None]
        is_inside = (shared > _INSIDE * own) & (areas[rows, None] < areas[others]) & is_cut[rows, None]
        for row, around in zip(rows[is_inside.any(axis=1)], is_inside[is_inside.any(axis=1)], strict=True):
            kept[row] = corners is not None and not any(
                convex_overlap(corners[row].tolist(), corners[other].tolist(), crowd=True) > _INSIDE
                for other in np.sort(others[around])[:3]
            )
        if found.angles is None:
            is_same = shared > iou * (own + areas[others] - shared)
        else:
            a, b = found[rows], found[others]
            is_same = gaussian_iou(a.boxes, found.angles[rows], b.boxes, found.angles[others]) > iou
        is_same &= (rows[:, None] < others) & (iou < 1)
        worse |= {int(rows[i]): others[is_same[i]] for i in np.flatnonzero(is_same.any(axis=1))}
    for row in sorted(worse):
        if kept[row]:
            kept[worse[row]] = False
    return kept


def _neighbours(boxes: Array, kinds: Array) -> Iterator[tuple[Array, Array]]:
    """Yield a few rows at a time, with those of their kind that they could overlap. All pairs would be too many."""
    for kind in np.unique(kinds):
        own = np.flatnonzero(kinds == kind)
        own = own[boxes[own, 0].argsort()]
        for start in range(0, len(own) * (len(own) > 1), _BLOCK):
            rows = own[start : start + _BLOCK]
            yield rows, own[(boxes[own, 0] <= boxes[rows, 2].max()) & (boxes[own, 2] >= boxes[rows[0], 0])]
