"""Where a large image is cut into overlapping tiles."""

import numbers
from dataclasses import dataclass
from typing import Any, Self

from trtbuild.core.bundle.notation import parse_size
from trtbuild.core.errors import InputError, LimitError
from trtbuild.core.images.image import Window

USUAL_OVERLAP = 0.2
MOST_OVERLAP = 0.9
SMALLEST_TILE = 16
MOST_TILES = 10_000


@dataclass(frozen=True)
class Tiling:
    size: tuple[int, int]
    overlap: float = USUAL_OVERLAP
    max_det: int | None = None
    """For the whole image, if the request set it. The built `max_det` limits only each tile."""

    @classmethod
    def of(cls, tile: Any, overlap: Any = None, max_det: int | None = None) -> Self | None:
        """From a request's keywords. It is `None` without `tile`."""
        if tile is None:
            if overlap is not None:
                raise InputError("overlap is for tiles. Give tile too, such as 640.")
            return None
        try:
            size = parse_size(tile)
        except InputError:
            size = (0, 0)
        if min(size) < SMALLEST_TILE:
            raise InputError(
                f"tile must be {SMALLEST_TILE} pixels or more, as 640 or HEIGHTxWIDTH, not {tile!r:.80}."
            )
        overlap = USUAL_OVERLAP if overlap is None else overlap
        if not (isinstance(overlap, numbers.Real) and 0 <= float(overlap) <= MOST_OVERLAP):
            raise InputError(
                f"overlap must be a share of the tile, from 0 to {MOST_OVERLAP}, not {overlap!r:.80}."
            )
        return cls(size, float(overlap), None if max_det is None else int(max_det))

    def count(self, height: int, width: int) -> int:
        """How many `windows` there are."""
        tiles = len(self._starts(height, self.size[0])) * len(self._starts(width, self.size[1]))
        return tiles + (tiles > 1)

    def windows(self, height: int, width: int) -> list[Window]:
        """The whole image and then, unless one tile holds it, the tiles row by row."""
        if (count := self.count(height, width)) > MOST_TILES:
            raise LimitError(
                f"A {width}x{height} image would be {count:,} tiles, over the limit of {MOST_TILES:,}. "
                "Raise tile, or lower overlap."
            )
        rows, columns = min(self.size[0], height), min(self.size[1], width)
        # The last tile of each row and column moves back inside, so that all have one size and scale.
        tops = [min(top, height - rows) for top in self._starts(height, self.size[0])]
        lefts = [min(left, width - columns) for left in self._starts(width, self.size[1])]
        tiles = [Window(left, top, left + columns, top + rows) for top in tops for left in lefts]
        return tiles if count == 1 else [Window(0, 0, width, height), *tiles]

    def _starts(self, length: int, side: int) -> range:
        step = side - int(self.overlap * side)
        return range(0, max(length - side, 0) + step, step)
