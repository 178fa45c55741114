"""ByteTrack (Zhang et al., 2022): pair the tracks with the strong detections, and what is left with the weak.

Two things are added. Where pairs compete, a like size, the same class and a confident track count. And what is
still left is paired by enlarged boxes (Yang et al., 2023), for objects that move further than their width.
"""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import InputError
from trtbuild.core.install import require_extra
from trtbuild.core.tasks import task_for
from trtbuild.core.tasks.results import Result
from trtbuild.runtime.request import Request
from trtbuild.runtime.tracking.association import Indices, best_pairs, overlapping
from trtbuild.runtime.tracking.motion import MOTION, advance, aligned, corrected, poses_of, started

_STARTS_A_TRACK = 0.25
_FRAMES_REMEMBERED = 30
# The least IoU of a pair. The first and third are of the IoU times the score.
_STRONG_IOU, _WEAK_IOU, _NEWCOMER_IOU, _ENLARGED_IOU = 0.2, 0.5, 0.3, 0.3
_ENLARGED = np.array([1, 1, 2, 2, 1])
_JUMPED_SIZE = 0.6  # the least likeness in size
_STEADY = 0.15
"""A track that was foreseen to within this share of its size does not jump: that would be another object."""
_OTHER_CLASS = 0.7
_CONFIDENCE_KEPT = 0.9
_TRACK = np.dtype(
    [("id", np.int64), ("missed", int), ("label", int), ("confidence", float), ("motion", MOTION)]
)
"""`missed` counts the frames since it was seen, and `confidence` is a running mean of its scores."""


class Tracker:
    """For one source. Give it the results in order."""

    def __init__(self, manifest: Manifest, untracked_conf: float | None = None) -> None:
        if not task_for(manifest).has_boxes:
            raise InputError("Tracking needs boxes, and this model gives none. Turn track off.")
        require_extra("video", "Tracking", "lap")
        self._untracked_conf = untracked_conf
        self._tracks, self._last_id, self._is_first_frame = np.zeros(0, _TRACK), 0, True

    @classmethod
    def of(cls, manifest: Manifest, request: Request) -> Self | None:
        return cls(manifest, request.untracked_conf) if request.track else None

    def update(self, result: Result) -> Result:
        """The result with `track_ids`. After the first frame, an object gets its id when it is seen again."""
        poses = poses_of(result)
        rows = np.flatnonzero(np.isfinite(poses).all(axis=1) & (poses[:, 2:4] > 0).all(axis=1))
        poses, scores, labels = poses[rows], result.scores[rows].clip(0, 1), result.labels[rows]
        advance(self._tracks["motion"])
        owners, is_sure = _associate(self._tracks, poses, scores, labels, turned=result.angles is not None)

        new = np.flatnonzero((owners < 0) & (scores >= _STARTS_A_TRACK))
        tracks = np.append(self._tracks, np.zeros(len(new), _TRACK))
        old = np.flatnonzero(owners >= 0)
        tracks["motion"][owners[old]] = corrected(tracks["motion"][owners[old]], poses[old])
        owners[new], is_sure[new] = len(self._tracks) + np.arange(len(new)), self._is_first_frame
        for field, values in (("id", -1), ("motion", started(poses[new])), ("confidence", scores[new])):
            tracks[field][owners[new]] = values

        seen = owners >= 0
        _observe(tracks, owners[seen], scores[seen], labels[seen])
        confirmed = owners[is_sure][tracks["id"][owners[is_sure]] < 0]
        tracks["id"][confirmed] = self._last_id + 1 + np.arange(len(confirmed))
        self._last_id, self._is_first_frame = self._last_id + len(confirmed), False
        self._tracks = tracks[tracks["missed"] <= np.where(tracks["id"] > 0, _FRAMES_REMEMBERED, 0)]

        ids = np.full(len(result), -1, np.int64)
        ids[rows[seen]] = tracks["id"][owners[seen]]
        result = dataclasses.replace(result, track_ids=ids)
        if self._untracked_conf is None:
            return result
        return result[(ids > 0) | (result.scores > self._untracked_conf)]


def _associate(
    tracks: NDArray[Any], poses: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any], *, turned: bool
) -> tuple[Indices, NDArray[np.bool_]]:
    """Each detection's track or -1, and whether they are close enough to confirm a newcomer."""
    owners, is_free, expected = np.full(len(poses), -1), np.ones(len(tracks), bool), tracks["motion"]["pose"]

    def pair(own: Indices, rows: Indices, margins: NDArray[Any], least_likeness: float = 0) -> None:
        is_open = (margins > 0) & is_free[own] & (owners[rows] < 0)
        own, rows, margins = own[is_open], rows[is_open], margins[is_open]
        sides = expected[own, 2:4], aligned(poses[rows], expected[own])[:, 2:4]
        width, height = (np.minimum(*sides) / np.maximum(*sides)).T
        likeness = width * height**2  # a stride or a turn changes the width more
        gains = margins * likeness * tracks["confidence"][own]
        gains[tracks["label"][own] != labels[rows]] *= _OTHER_CLASS
        is_like = likeness >= least_likeness
        own, rows = best_pairs(own[is_like], rows[is_like], gains[is_like])
        is_free[own], owners[rows] = False, own

    own, rows, iou = overlapping(expected, poses, turned=turned)
    is_strong, has_id = scores[rows] >= _STARTS_A_TRACK, tracks["id"][own] > 0
    pair(own, rows, (has_id & is_strong) * iou * scores[rows] - _STRONG_IOU)
    pair(own, rows, (has_id & (tracks["missed"][own] == 0)) * iou - _WEAK_IOU)
    pair(own, rows, (~has_id & is_strong) * iou * scores[rows] - _NEWCOMER_IOU)
    is_sure = owners >= 0
    may_jump = is_free & (tracks["missed"] <= 1) & (tracks["motion"]["surprise"] > _STEADY)
    recent, left = np.flatnonzero(may_jump), np.flatnonzero(~is_sure)
    own, rows, iou = overlapping(expected[recent] * _ENLARGED, poses[left] * _ENLARGED, turned=turned)
    pair(recent[own], left[rows], iou - _ENLARGED_IOU, _JUMPED_SIZE)
    return owners, is_sure


def _observe(tracks: NDArray[Any], seen: Indices, scores: NDArray[Any], labels: NDArray[Any]) -> None:
    """A track that is not seen scores 0. Its class changes only with a score as high as it is used to."""
    is_convincing = scores >= tracks["confidence"][seen]
    tracks["label"][seen[is_convincing]] = labels[is_convincing]
    tracks["confidence"] *= _CONFIDENCE_KEPT
    tracks["confidence"][seen] += (1 - _CONFIDENCE_KEPT) * scores
    tracks["missed"] += 1
    tracks["missed"][seen] = 0
