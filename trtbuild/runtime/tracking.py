"""The same id for an object in every frame, by EdgeFirst's ByteTrack."""

import dataclasses
import itertools

import numpy as np

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import InputError
from trtbuild.core.install import require_extra
from trtbuild.core.tasks import task_for
from trtbuild.core.tasks.results import Result

_STARTS_A_TRACK = 0.25
_LEAST_IOU = 0.2
_KALMAN_GAIN = 0.35  # less is slow to follow a turn, and more swaps objects that cross
_FRAMES_REMEMBERED = 30


class Tracker:
    """For one source. Give it the results in order."""

    def __init__(self, manifest: Manifest) -> None:
        if not task_for(manifest).has_boxes:
            raise InputError("Tracking needs boxes, and this model gives none. Turn track off.")
        require_extra("video", "Tracking", "edgefirst")
        from edgefirst.tracker import ByteTrack

        self._tracks = ByteTrack(_STARTS_A_TRACK, _LEAST_IOU, _KALMAN_GAIN, _FRAMES_REMEMBERED + 1)
        self._ids: dict[str, int] = {}
        self._unused_ids, self._clock = itertools.count(1), 0

    def update(self, result: Result) -> Result:
        """The result with `track_ids`. After the first frame, an object gets its id when it is seen again."""
        boxes, corners = result.boxes, result.corners
        if corners is not None:
            boxes = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
        rows = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))  # a flat box has no aspect ratio
        labels = result.labels[rows].astype(np.uintp)
        tracks = self._tracks.update(boxes[rows], result.scores[rows], labels, self._clock)
        ids = np.full(len(result), -1, np.int64)
        for row, track in zip(rows, tracks, strict=True):
            if track is not None and (track.created < self._clock or not self._clock):
                if (key := track.uuid) not in self._ids:
                    self._ids[key] = next(self._unused_ids)
                ids[row] = self._ids[key]
        self._clock += 1
        if self._clock % _FRAMES_REMEMBERED == 0:
            alive = {track.info.uuid for track in self._tracks.get_active_tracks()}
            self._ids = {key: number for key, number in self._ids.items() if key in alive}
        return dataclasses.replace(result, track_ids=ids)
