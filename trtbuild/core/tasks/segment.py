"""A mask for each box: a weighted sum of the image's prototypes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pydantic

from ..images.runs import Runs, joined
from .detect import Detect, lack_outlines
from .fields import Array, Column
from .task import Outputs

if TYPE_CHECKING:
    from ..bundle.manifest import Manifest
    from ..images.masks import Masks
    from ..images.placement import Placement
    from .matching import Pieces
    from .results import Result


class Mask(pydantic.BaseModel, defer_build=True):
    """COCO's compressed RLE, over the whole upright image."""

    size: tuple[int, int] = pydantic.Field(description="Height, width.")
    counts: str


class MaskColumn(Column):
    """Its value is a `Runs`, not an array."""

    def to_json(self, value: Runs) -> Any:
        return value.encoded()

    def from_json(self, value: Sequence[Mask], height: int, width: int) -> Runs:
        if any(mask.size != (height, width) for mask in value):
            raise ValueError("a mask's size is not the image's")
        return Runs.decoded([mask.counts for mask in value], height, width)

    def merged(self, tiles: Sequence[Runs], pieces: Pieces, objects: Sequence[Sequence[int]]) -> Runs:
        """An object's mask is the union of its pieces'."""
        height, width = tiles[0].height, tiles[0].width
        starts = np.cumsum([0, *(len(tile.switches) for tile in tiles)])

        def moved(piece: int) -> Array:
            tile = int(pieces.owners[piece])
            return tiles[tile].moved(pieces.rows[piece] - starts[tile], pieces.windows[tile], height)

        return Runs([joined([moved(piece) for piece in own]) for own in objects], height, width)


class Segment(Detect):
    name, extra, quick_rows = "segment", "mask_coefficients", 0
    fields = (MaskColumn("_masks", Mask, "`segment` only.", key="mask"),)
    metric, overlap = "mask", "segm"

    def placed(self, own: Outputs, at: Placement) -> dict[str, Any]:
        from ..images.masks import CUTS, Masks, cut_mask

        boxes = own["bboxes"]
        cuts: Any = own.get(CUTS)
        if cuts is None:
            cuts = [
                functools.partial(cut_mask, weights, own["prototypes"], box, at)
                for weights, box in zip(own[self.extra], boxes, strict=True)
            ]
        return {"boxes": at.restore(boxes), "_masks": Masks(cuts, boxes, at)}

    def pruned(self, result: Result, manifest: Manifest) -> Result:
        """Ultralytics drops a detection whose mask is empty."""
        if manifest.head and manifest.head.keeps_empty_masks:
            return result
        kept = cast("Masks", result._masks).have_pixels()
        return result if all(kept) else result[np.array(kept)]

    def backdrop(self, result: Result, image: Array) -> Array:
        from ..images.draw import tint

        assert result._masks is not None
        return tint(image, result._masks, result.labels.tolist())

    def extra_size(self, box: Array, extra: Array) -> Any:
        return np.sqrt(np.mean(extra**2))

    def labels_lack(self, annotations: Sequence[Any]) -> str:
        return lack_outlines(annotations)

    def scored(self, result: Result, overlap: str) -> dict[str, Any]:
        masks = result._masks if overlap == self.overlap else None  # `result.masks` would hold every bitmap
        return {"boxes": result.boxes, "masks": masks and masks.encoded()}
