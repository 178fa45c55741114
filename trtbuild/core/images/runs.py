"""Run-length masks: the places where each switches on and off. They cost as their outlines, not their areas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from .image import Window

Switches = NDArray[np.int64]
"""Ascending indices into the pixels, column by column as COCO counts them. Each pair is a run's start and end."""


class Runs:
    """The masks of one image."""

    def __init__(self, switches: list[Switches], height: int, width: int) -> None:
        self._switches, self.height, self.width = switches, height, width

    @property
    def switches(self) -> list[Switches]:
        return self._switches

    def __getitem__(self, rows: NDArray[Any]) -> Runs:
        own = self.switches
        return Runs([own[row] for row in np.arange(len(own))[rows]], self.height, self.width)

    def dense(self) -> NDArray[np.bool_]:
        masks = np.zeros((len(self.switches), self.height, self.width), bool)
        for mask, switches in zip(masks, self.switches, strict=True):
            if len(switches):  # only its own part is written, so the other pages are never touched
                top, left, pixels = self._cropped(switches)
                mask[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
        return masks

    def encoded(self) -> list[dict[str, Any]]:
        """COCO's compressed RLE."""
        from faster_coco_eval.core.mask import frPyObjects  # slow to import, and only masks need it

        size, encoded = [self.height, self.width], []
        for switches in self.switches:
            lengths = np.trim_zeros(np.diff(switches, prepend=0, append=math.prod(size)), "b")
            counts = frPyObjects({"size": size, "counts": lengths.tolist()}, *size)["counts"]
            encoded.append({"size": size.copy(), "counts": counts.decode()})
        return encoded

    @classmethod
    def decoded(cls, texts: Sequence[str], height: int, width: int) -> Self:
        """From the `counts` of `encoded`. Raises `ValueError` for one that does not fill the image."""
        switches = []
        for text in texts:
            lengths = _lengths(text)
            if (lengths < 0).any() or lengths.sum() != height * width:
                raise ValueError(f"a mask's run lengths do not fill {width}x{height} pixels")
            switches.append(joined([lengths.cumsum()[: len(lengths) // 2 * 2]]))
        return cls(switches, height, width)

    def areas(self) -> list[int]:
        return [int((own[1::2] - own[::2]).sum()) for own in self.switches]

    def moved(self, row: int, window: Window, height: int) -> Switches:
        """One mask of a tile, in the pixels of the image that it is a `window` of."""
        starts, ends = self.switches[row].reshape(-1, 2).T
        first, counts = starts // self.height, (ends - 1) // self.height - starts // self.height + 1
        # A run that wraps from one column into the next is now one run in each.
        column = np.arange(counts.sum()) + np.repeat(first - (counts.cumsum() - counts), counts)
        spans = np.stack([starts.repeat(counts), ends.repeat(counts)]) - column * self.height
        return np.asarray(spans.clip(0, self.height) + (column + window.left) * height + window.top).T.ravel()

    def outline(self, row: int) -> NDArray[Any]:
        """[n, 2]: one polygon along the pixels' edges. Cuts of no width join its islands and holes."""
        import cv2  # the client has this module, and no OpenCV

        if not len(self.switches[row]):
            return np.empty((0, 2), int)
        top, left, pixels = self._cropped(self.switches[row])
        # OpenCV follows the pixels' centres. At twice the size, those round to the corners.
        doubled = pixels.repeat(2, axis=0).repeat(2, axis=1).view(np.uint8)
        contours = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        path, *rings = sorted(((x[:, 0] + 1) // 2 for x in contours), key=len, reverse=True)
        for ring in rings:
            out = int(np.abs(path - ring[0]).sum(axis=1).argmin())
            into = int(np.abs(ring - path[out]).sum(axis=1).argmin())
            path = np.vstack([path[: out + 1], ring[into:], ring[: into + 1], path[out:]])
        return np.asarray(path[(path != np.roll(path, 1, axis=0)).any(axis=1)] + (left, top))

    def _cropped(self, switches: Switches) -> tuple[int, int, NDArray[np.bool_]]:
        """The top, the left and the pixels of the box around a mask that is not empty."""
        height = self.height
        left, right = switches[0] // height, -(-switches[-1] // height)
        lengths = np.diff(switches, prepend=left * height, append=right * height)
        columns = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, height)
        rows = np.flatnonzero(columns.any(axis=0))
        return int(rows[0]), int(left), columns[:, rows[0] : rows[-1] + 1].T


def joined(masks: Sequence[Switches]) -> Switches:
    """Their union. Runs may touch or be empty."""
    runs = np.concatenate(masks).reshape(-1, 2)
    runs = runs[runs[:, 0] < runs[:, 1]]
    starts, ends = np.sort(runs, axis=0).T
    is_gap = np.ones(len(runs) + 1, bool)
    is_gap[1:-1] = starts[1:] > ends[:-1]
    return np.stack([starts[is_gap[:-1]], ends[is_gap[1:]]], axis=1).ravel()


def _lengths(text: str) -> NDArray[np.int64]:
    """COCO's own decoders give only bitmaps. Each character has five bits of a number, and one for "more"."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    if not len(codes) or codes[-1] & 32 or (codes >> 6).any():
        raise ValueError("a mask's counts are not COCO's compressed RLE")
    lasts = np.flatnonzero(codes & 32 == 0)
    sizes = np.diff(lasts, prepend=-1)
    firsts = lasts - sizes + 1
    values = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - firsts.repeat(sizes)), firsts)
    values -= (codes[lasts] >> 4 & 1) << 5 * sizes
    # From the fourth on, each is the difference from the one two places before.
    values[1::2], values[2::2] = values[1::2].cumsum(), values[2::2].cumsum()
    return np.asarray(values)
