"""Which of the detections in an image's tiles are one object.

Two tiles show the same object if their boxes agree inside the area that both tiles cover. So a piece that a
border cut matches the whole object, and two neighbours that one tile told apart stay apart.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from trtbuild.core.images.boxes import boxes_around, pairwise_iou
from trtbuild.core.images.image import Window
from trtbuild.core.images.polygons import clipped, convex_overlap
from trtbuild.core.tasks.fields import Array
from trtbuild.core.tasks.results import Result

_SAME = 0.5
_COMPARED = 3
_MARGIN = 0.01  # a box that ends within this share of a tile from its border counts as cut
_OUTWARDS = np.array([-1, -1, 1, 1])


class Pieces:
    """Every tile's detections, tile by tile, in the image's pixels. The first window is the whole image."""

    def __init__(
        self, windows: Sequence[Window], found: Result, owners: Array, rows: Array, kinds: Array
    ) -> None:
        """`owners` index the windows, and `rows` all tiles' rows end to end. Only pieces of one kind can match."""
        self.windows, self.owners, self.rows, self.kinds = windows, owners, rows, kinds
        self._corners = found.corners
        self.boxes = found.boxes if self._corners is None else boxes_around(self._corners)
        edges = np.array(windows, float)
        self._margin = max(_MARGIN * min(windows[1].height, windows[1].width), 1)
        self._grown = edges + self._margin * _OUTWARDS  # so that tiles that only touch share a strip
        is_near = (edges[owners] - self.boxes) * _OUTWARDS < self._margin
        self.cut_sides = is_near & (edges != edges[0])[owners]
        self._reaches = np.where(self.cut_sides, self._grown[owners], self.boxes)

    def objects(self) -> list[list[int]]:
        """The pieces of each object, at most one from each window. The closest matches are joined first."""
        owners = self.owners.tolist()
        groups = [{owner: row} for row, owner in enumerate(owners)]
        for _, a, b in sorted(self._matches(), reverse=True):
            large, small = sorted((groups[a], groups[b]), key=len, reverse=True)
            if large.keys().isdisjoint(small):
                large.update(small)
                for row in small.values():
                    groups[row] = large
        return [sorted(group.values()) for group in {id(x): x for x in groups}.values()]

    def _matches(self) -> Iterator[tuple[float, int, int]]:
        used, starts = np.unique(self.owners, return_index=True)
        rows, grown = np.split(np.arange(len(self.owners)), starts[1:]), self._grown[used]
        for first, window in enumerate(grown):
            shared = np.hstack([np.maximum(window[:2], grown[:, :2]), np.minimum(window[2:], grown[:, 2:])])
            for second in np.flatnonzero((shared[:, :2] < shared[:, 2:]).all(axis=1)):
                if second > first:
                    yield from self._matches_in(shared[second], rows[first], rows[second])

    def _matches_in(self, area: Array, these: Array, those: Array) -> Iterator[tuple[float, int, int]]:
        """For each piece of one window, its best matches in another."""
        (these, a), (those, b) = self._seen_in(area, these), self._seen_in(area, those)
        if not len(these) or not len(those):
            return
        overlaps = pairwise_iou(a, b) * (self.kinds[these, None] == self.kinds[those])
        if self._corners is not None and (area[2:] - area[:2]).min() > 3 * self._margin:
            self._measure_rotated(overlaps, area, self._corners[these], self._corners[those])
        nearest = np.argsort(-overlaps, axis=1)[:, :_COMPARED]
        found = np.take_along_axis(overlaps, nearest, axis=1)
        rows, ranks = np.nonzero(found > _SAME)
        pairs = found[rows, ranks], these[rows], those[nearest[rows, ranks]]
        yield from zip(*(column.tolist() for column in pairs), strict=True)

    def _seen_in(self, area: Array, rows: Array) -> tuple[Array, Array]:
        boxes = self._reaches[rows].clip(area[[0, 1, 0, 1]], area[[2, 3, 2, 3]])
        is_seen = (boxes[:, :2] < boxes[:, 2:]).all(axis=1)
        return rows[is_seen], boxes[is_seen]

    def _measure_rotated(self, overlaps: Array, area: Array, these: Array, those: Array) -> None:
        """The upright boxes around two slanted neighbours overlap, so they only pick a few to compare."""
        outline = (area - self._margin * _OUTWARDS)[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2).tolist()
        for corners, row in zip(these, overlaps, strict=True):
            nearest = [x for x in np.argsort(-row)[:_COMPARED] if row[x] > _SAME / 2]
            row[:] = 0
            for other in nearest:
                row[other] = convex_overlap(*(clipped(x.tolist(), outline) for x in (corners, those[other])))
