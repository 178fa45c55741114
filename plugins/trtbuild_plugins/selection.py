"""Launches of the selection kernels: threshold, sort, decode and suppress, after an engine that ends in a head."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild_plugins.launch import THREADS, WORKSPACE, Fill, Launch, Step, ceil_div, kernel, vector_width

MOST_CANDIDATES = 30_000
"""Ultralytics' bound. Of more, only the best take part."""
MASK_MARGIN = 2
"""How many cells past its box the masks kernel cuts a mask."""
_KEY_BYTES, _SHAPE_BYTES, _MASK_BLOCKS = 8, 32, 32


@dataclass(frozen=True)
class Head:
    """What the kernels are compiled for. `kernels/suppress.cu` says what each setting means."""

    dtype: str
    classes: int
    bins: int
    logits: bool = True
    extras: int = 0
    point: int = 0
    rotated: bool = False
    direct: bool = False

    @property
    def columns(self) -> int:
        """Of a kept row: x1, y1, x2, y2, score, label, then the extras."""
        return 6 + self.extras

    def thresholds(
        self,
        conf: float,
        iou: float,
        max_det: int,
        *,
        agnostic: bool = False,
        multi_label: bool = False,
        labels: Iterable[int] | None = None,
    ) -> NDArray[Any]:
        """The kernels' `Thresholds`, as 32-bit words. `conf=1` keeps nothing, as a batch's spare rows should."""
        score = conf
        if conf >= 1 or (self.logits and conf <= 0):
            score = math.copysign(math.inf, conf - 1)
        elif self.logits:
            score = math.log(conf / (1 - conf))
        wanted = np.zeros(32 * ceil_div(self.classes, 32), bool)
        wanted[slice(None) if labels is None else list(labels)] = True
        words = np.array([0, 0, max_det, agnostic, multi_label], np.uint32)
        words.view(np.float32)[:2] = score, iou
        return np.concatenate([words, np.packbits(wanted, bitorder="little").view(np.uint32)])


def selection_steps(
    head: Head, batch: int, anchors: int, most_rows: int, most_candidates: int = MOST_CANDIDATES
) -> tuple[list[Step], int]:
    """The steps, and the size of their workspace.

    The buffers are those of the kernels' `Arguments`: boxes, scores, grid, extras, thresholds, summary and rows.
    Only kept rows are written, so the last two can be pinned host memory, and then nothing needs copying back.
    """
    most_candidates = min(most_candidates, anchors * head.classes)
    capacity = 1 << (most_candidates - 1).bit_length()
    most_rivals = most_candidates if head.rotated else most_rows
    keys_at = 16 * ceil_div(batch, 4)
    rivals_at = keys_at + 16 * ceil_div(batch * capacity * _KEY_BYTES, 16)
    numbers = anchors, most_rows, most_candidates, capacity, most_rivals, keys_at, rivals_at
    width = vector_width(head.dtype, head.classes)
    settings = {name.upper(): value for name, value in vars(head).items() if name != "dtype"}

    def launch(name: str, blocks: int, **defines: int) -> Launch:
        variant = replace(kernel(name, head.dtype, width, **defines), headers=("common", "candidates"))
        return Launch(variant, blocks, (*range(7), WORKSPACE), numbers)

    find = launch("candidates", batch * ceil_div(anchors, THREADS), CLASSES=head.classes)
    steps: list[Step] = [Fill(WORKSPACE, 4 * batch, 0), find, launch("suppress", batch, **settings)]
    return steps, rivals_at + batch * most_rivals * _SHAPE_BYTES


def mask_steps(
    dtype: str, prototypes: tuple[int, ...], stride: int, most_rows: int, capacity: int
) -> list[Step]:
    """They follow the selection. `prototypes` is a shape, and each image has room for `capacity` logits.

    The buffers are prototypes, summary, rows, cuts and logits. The workspace has a word for each image.
    """
    batch, count, height, width = prototypes
    variant = kernel("masks", dtype, 1, PROTOTYPES=count, MARGIN=MASK_MARGIN, BLOCKS=_MASK_BLOCKS)
    numbers = height, width, stride, most_rows, capacity
    return [
        Fill(WORKSPACE, 4 * batch, 0),
        Launch(variant, batch * _MASK_BLOCKS, (*range(5), WORKSPACE), numbers),
    ]
